"""Run `diagnose`'s experiments in turn, round after round, in the same processes.

Extra: `baseline_batch`; `rounds` and `steps`, or None to fit the time; `trace`, a folder or None.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from scalemark_runners import loop, pulse, threads
from scalemark_runners.data.sharding import training_picks
from scalemark_runners.interface import Backend, Batch, Clock, Trainer, open_backend
from scalemark_runners.protocol import Job

WINDOW_SECONDS = 0.12
LEAST_ROUNDS, MOST_ROUNDS, BUDGET_SECONDS = 10, 20, 25
CROSS_CHECKS = 3


class Subject:
    """A trainer, and one step's batches already on its devices."""

    def __init__(self, trainer: Trainer, batches: Sequence[Batch]) -> None:
        self.trainer, self.batches = trainer, batches

    @classmethod
    def of(cls, backend: Backend, job: Job) -> Subject:
        kind = "custom" if job.data_kind == "custom" else "synthetic"
        feed = backend.feed(replace(job, data_kind=kind, loader_workers=0))
        subject = cls(backend.trainer(job), next(loop.training_steps(feed, job)))
        subject.trainer.prepare(subject.batches)
        return subject

    @property
    def steps(self) -> loop.Steps:
        return itertools.repeat(self.batches)


class Copies:
    """Replicas that exchange nothing, stepped one after another as one process must."""

    def __init__(self, subjects: list[Subject]) -> None:
        self._subjects = subjects

    def step(self, batches: Sequence[Batch]) -> int:
        return sum(each.trainer.step(each.batches) for each in self._subjects)

    def clock(self) -> Clock:
        return self._subjects[-1].trainer.clock()


class Lab:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        job = self.job = backend.job
        self.found: dict[str, list[Any]] = defaultdict(list)
        self._feed = None if job.data_kind == "synthetic" else backend.feed(job)
        self._epochs = itertools.count()
        self.synced = Subject.of(backend, job)
        self._alone = [self._one_device(job, index) for index in range(len(job.device_ids))]
        self._copies = Subject(cast(Trainer, Copies(self._alone)), [])
        self._baseline: dict[int, Subject] = {}
        # (rank, device in it). With two to choose from, one slow device cannot set the ideal.
        self._soloists = [(0, index) for index in range(len(job.device_ids))]
        if job.ranks > 1:
            self._soloists = [(0, 0), (job.ranks - 1, 0)]
        if job.extra["baseline_batch"] != job.per_device_batch:
            whole = replace(job, per_device_batch=job.extra["baseline_batch"])
            mine = [index for rank, index in self._soloists if rank == job.rank]
            self._baseline = {index: self._one_device(whole, index) for index in mine}
        warmup = loop.warm_up(backend, self.synced.trainer, self.synced.steps, job.timing)
        timing = replace(job.timing, steps=2, min_seconds=WINDOW_SECONDS)
        self.count = job.extra["steps"] or loop.window_steps(backend, warmup, timing)

    def _one_device(self, job: Job, index: int) -> Subject:
        if job.devices == 1:
            return self.synced
        own = replace(job, strategy="single", rank=0, ranks=1, device_ids=(job.device_ids[index],))
        return Subject.of(self.backend, own)

    def experiments(self) -> list[Callable[[], None]]:
        """In the order of the waterfall, so that those compared run next to each other."""
        names = ["small"]
        if self.job.extra["baseline_batch"] != self.job.per_device_batch:
            names.insert(0, "baseline")
        found: list[Callable[[], None]] = [
            partial(self._solo, name, *who) for name in names for who in self._soloists
        ]
        if self.job.devices > 1:
            found += [self._uncoupled, self._coupled]
        return found + [self._loaded] * (self._feed is not None)

    def _time(
        self, trainer: Trainer, steps: loop.Steps, *, alone: bool = False, lead: int = 1
    ) -> loop.Window:
        """`lead` steps go untimed, to warm the caches and to empty a loader's queue."""
        loop.time_window(self.backend, trainer, steps, lead, alone=alone)
        return loop.time_window(self.backend, trainer, steps, self.count, alone=alone)

    def _solo(self, name: str, rank: int, index: int) -> None:
        if rank == self.job.rank:
            subject = (self._baseline if name == "baseline" else self._alone)[index]
            with self._on_one_core(index):
                window = self._time(subject.trainer, subject.steps, alone=True)
            device = rank * len(self.job.device_ids) + index
            self.found[f"{name}:{device}"].append(window.seconds / self.count)

    def _on_one_core(self, index: int) -> AbstractContextManager[None]:
        """One CPU device is one core, even inside a process that has several."""
        cores = self.job.cores
        on_cpu = self.job.device_type == "cpu"
        return threads.all_on(cores[index % len(cores)]) if on_cpu else nullcontext()

    def _uncoupled(self) -> None:
        self.found["copies"].append(
            self._time(self._copies.trainer, self._copies.steps).step_seconds
        )

    def _coupled(self) -> None:
        window = self._time(self.synced.trainer, self.synced.steps)
        self.found["synced"].append(window.seconds / self.count)

    @contextmanager
    def _loader(self) -> Iterator[tuple[loop.Steps, int, int]]:
        """A fresh one each time: left open, it would work ahead during the other experiments.

        Its workers deliver in bursts, so it also gives how many steps to skip and to time.
        """
        assert self._feed is not None
        picks = training_picks(self.job, self._feed.count, self._epochs)
        burst = max(1, self._feed.prefetch)
        with closing(self._feed.batches(picks)) as batches:
            yield (
                loop.steps_of(batches, self.job),
                burst + 1,
                math.ceil(self.count / burst) * burst,
            )

    def _loaded(self) -> None:
        with self._loader() as (steps, lead, count):
            loop.time_window(self.backend, self.synced.trainer, steps, lead)
            window = loop.time_window(self.backend, self.synced.trainer, steps, count)
        self.found["loaded"].append(window.seconds / count)

    def _stopwatch(self, name: str, work: Callable[[], object], count: int) -> None:
        self.backend.drain()
        self.backend.barrier()
        start = time.perf_counter()
        for _ in range(count):
            work()
            pulse.beat()
        self.backend.drain()
        self.found[name].append((time.perf_counter() - start) / count)

    def cross_check(self) -> None:
        if self._feed is not None:
            with self._loader() as (steps, lead, count):
                for _ in range(lead):
                    next(steps)
                self._stopwatch("loader", partial(next, steps), count)
        if self.job.devices > 1:
            self.synced.trainer.exchange_gradients()
            self._stopwatch("exchange", self.synced.trainer.exchange_gradients, 2)
        if len(self.job.device_ids) > 1:
            start = self.backend.host_seconds()
            self.synced.trainer.step(self.synced.batches)
            self.found["dispatch"].append(self.backend.host_seconds() - start)
        self._phases(self._alone[0])

    def _phases(self, subject: Subject) -> None:
        """On a replica that exchanges nothing, where backward includes no waiting for others."""
        seconds: dict[str, float] = defaultdict(float)
        last = 0.0

        def stamp(phase: str) -> None:
            nonlocal last
            self.backend.drain()
            seconds[phase] += time.perf_counter() - last
            last = time.perf_counter()

        subject.trainer.step(subject.batches)
        self.backend.drain()
        self.backend.barrier()
        silent, subject.trainer.on_phase = subject.trainer.on_phase, stamp
        last = time.perf_counter()
        subject.trainer.step(subject.batches)
        subject.trainer.on_phase = silent
        for phase, taken in seconds.items():
            self.found[phase].append(taken)


def run(job: Job) -> dict[str, Any]:
    backend = open_backend(job)
    lab = Lab(backend)
    experiments = lab.experiments()
    start = time.monotonic()
    for done in itertools.count(1):
        # There and back, so that a drift favours neither side of a difference.
        for experiment in experiments if done % 2 else reversed(experiments):
            backend.barrier()
            experiment()
        spent = done >= LEAST_ROUNDS and time.monotonic() - start > BUDGET_SECONDS
        enough = (
            done == job.extra["rounds"] if job.extra["rounds"] else spent or done == MOST_ROUNDS
        )
        backend.barrier()
        if backend.broadcast(enough):
            break
    for _ in range(CROSS_CHECKS):
        lab.cross_check()
    if folder := job.extra["trace"]:
        with backend.tracing(Path(folder) / f"trace-rank{backend.job.rank}.json"):
            loop.time_window(backend, lab.synced.trainer, lab.synced.steps, 3)
    backend.drain()
    backend.barrier()
    return {"rank": backend.job.rank, "steps": lab.count, "seconds": lab.found}
