"""Check that an all-reduce gives the right sum, then time it at each of `extra["sizes"]` bytes.

Each rank writes how far it has got into `extra["folder"]`, so that a hang can be placed. Timing
starts once a file named `quiet` appears there, and stops short of the Unix time `extra["until"]`.
"""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from scalemark_runners.interface import Backend, open_backend
from scalemark_runners.protocol import Job, write_atomically
from scalemark_runners.pytorch import tuning
from scalemark_runners.pytorch.message import Message

CHECK_BYTES = 2**20
SECONDS_A_SIZE = 0.15
MIN_REPEATS, MAX_REPEATS = 3, 200


def run(job: Job) -> dict[str, Any]:
    folder, until = Path(job.extra["folder"]), job.extra["until"]

    def reach(stage: str) -> None:
        write_atomically(folder / f"{job.rank}.stage", stage.encode())

    reach("joining the group")
    backend = open_backend(job)
    reach("in the all-reduce")
    message = Message(job, CHECK_BYTES, job.rank + 1)
    message.all_reduce()
    correct = message.is_all(job.ranks * (job.ranks + 1) // 2)
    timings = []
    if job.extra["sizes"]:
        reach("in the sweep")
        while not (folder / "quiet").exists() and time.time() < until:
            time.sleep(0.05)
    took = 0.0
    for size in job.extra["sizes"]:
        began = time.time()
        # The next message is four times the last, and may take four times as long.
        if backend.broadcast(began + 4 * took > until):
            break
        reach("in the sweep")
        timings.append((size, _mean_seconds(backend, Message(job, size, 0))))
        took = time.time() - began
    reach("waiting for the others")
    # Rank 0 holds the store, so it must not leave first.
    backend.barrier()
    return {"library": tuning.collective_library(job), "correct": correct, "timings": timings}


def _mean_seconds(backend: Backend, message: Message) -> float:
    def timed(repeats: int) -> float:
        backend.drain()
        backend.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            message.all_reduce()
        backend.drain()
        return (time.perf_counter() - start) / repeats

    message.all_reduce()
    repeats = min(MAX_REPEATS, max(MIN_REPEATS, int(SECONDS_A_SIZE / timed(1))))
    return timed(backend.broadcast(repeats))
