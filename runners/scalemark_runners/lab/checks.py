"""Parts of a step timed by themselves, against which a verdict is held."""

from __future__ import annotations

import math
import time
from collections import defaultdict

from scalemark_runners import loop
from scalemark_runners.interface import Backend
from scalemark_runners.lab.experiments import Lab
from scalemark_runners.lab.subject import Subject
from scalemark_runners.protocol import InputError


def check_finite(lab: Lab) -> None:
    """Training that went wrong has no verdict. Call it between experiments."""
    losses = (lab.backend.to_numpy(loss) for _, loss in lab.synced.trainer.outputs)
    if not all(math.isfinite(loss.mean()) for loss in losses):
        raise InputError("the loss is not finite")


def cross_checks(lab: Lab) -> dict[str, float]:
    backend, synced, seconds = lab.backend, lab.synced, {}
    if lab.loader:
        with lab.loader.opened() as steps:
            loop.stopwatch(backend, steps.__next__, lab.loader.lead)
            count = lab.loader.whole_bursts(lab.count)
            seconds["loader"] = loop.stopwatch(backend, steps.__next__, count)
    if lab.job.devices > 1:
        synced.trainer.exchange_gradients()
        seconds["exchange"] = loop.stopwatch(backend, synced.trainer.exchange_gradients, 2)
    if len(lab.alone) > 1:
        batches, start = next(synced.replay(1)), backend.host_seconds()
        synced.trainer.step(batches)
        seconds["dispatch"] = backend.host_seconds() - start
    with backend.muted():
        return seconds | _phases(backend, lab.alone[0])


def with_fewer_threads(lab: Lab, threads: int) -> float:
    with lab.backend.with_threads(threads):
        return lab.uncoupled().seconds / lab.count


def _phases(backend: Backend, subject: Subject) -> dict[str, float]:
    """On a replica that exchanges nothing, where backward includes no waiting for others."""
    seconds: dict[str, float] = defaultdict(float)
    last = 0.0

    def stamp(phase: str) -> None:
        nonlocal last
        backend.drain()
        seconds[phase] += time.perf_counter() - last
        last = time.perf_counter()

    untimed, timed = next(subject.replay(1)), next(subject.replay(1))
    subject.trainer.step(untimed)
    backend.drain()
    backend.barrier()
    silent, subject.trainer.on_phase = subject.trainer.on_phase, stamp
    last = time.perf_counter()
    subject.trainer.step(timed)
    subject.trainer.on_phase = silent
    return seconds
