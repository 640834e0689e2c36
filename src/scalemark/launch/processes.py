"""Run one launch's processes to their end, and leave none behind."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from scalemark.launch import causes
from scalemark.launch.causes import Ending, Failure
from scalemark_runners import protocol
from scalemark_runners.protocol import Fault, Job

POLL_SECONDS = 0.05
# Time for the process that failed first to finish saying why.
GRACE_SECONDS = 0.5
STOPPED_SECONDS = 10
# A launch hangs if no rank advances for this long, and for several times its longest pause so far.
STALL_SECONDS = 90
STALL_FACTOR = 10


@dataclass(frozen=True)
class Order:
    name: str
    python: Path
    job: Job
    variables: dict[str, str]

    @property
    def gives_result(self) -> bool:
        return self.job.task != "serve"


@dataclass(frozen=True)
class Outcome:
    results: list[Any] = field(default_factory=list)
    failure: Failure | None = None


class Child:
    """A process in a group of its own, which the kernel kills if this process dies."""

    def __init__(self, order: Order, scratch: Path, logs: Path, stack: ExitStack) -> None:
        self.order = order
        self.log = logs / f"{order.name}.log"
        self._job_path = scratch / f"{order.name}.job"
        self._pulse = os.memfd_create("pulse")
        stack.callback(os.close, self._pulse)
        os.ftruncate(self._pulse, 8)
        protocol.write_json(self._job_path, replace(order.job, pulse_fd=self._pulse))
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                [order.python, protocol.WORKER_SCRIPT, self._job_path],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=order.variables,
                pass_fds=[fd for fd in (self._pulse, order.job.store_fd) if fd is not None],
                start_new_session=True,
            )
        stack.callback(self._end)
        self._running_at = time.monotonic()

    def status(self) -> int | None:
        """The exit status, or minus the signal. It is not reaped, so its id stays ours to kill."""
        info = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if info is None:
            return None
        return info.si_status if info.si_code == os.CLD_EXITED else -info.si_status

    def has_failed(self) -> bool:
        status = self.status()
        if status is None:
            return False
        return status != 0 or not protocol.result_path(self._job_path).exists()

    def is_stopped(self) -> bool:
        if psutil.Process(self._process.pid).status() != psutil.STATUS_STOPPED:
            self._running_at = time.monotonic()
        return time.monotonic() - self._running_at > STOPPED_SECONDS

    def beats(self) -> int:
        return int(memoryview(os.pread(self._pulse, 8, 0)).cast("Q")[0])

    def dump_stacks(self) -> None:
        os.kill(self._process.pid, signal.SIGUSR1)

    def result(self) -> Any:
        return json.loads(protocol.result_path(self._job_path).read_bytes())

    def ending(self) -> Ending:
        path = protocol.fault_path(self._job_path)
        fault = Fault(**json.loads(path.read_bytes())) if path.exists() else None
        return Ending(self.order.name, self.status(), fault, self.log)

    def _end(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        assert self._process.stdin
        self._process.stdin.close()


class StallDetector:
    def __init__(self, now: float) -> None:
        self._beats, self._changed_at, self._longest_pause = 0, now, 0.0

    def stalled_for(self, beats: int, now: float) -> float | None:
        pause = now - self._changed_at
        if beats != self._beats:
            self._beats, self._changed_at = beats, now
            self._longest_pause = max(self._longest_pause, pause)
            return None
        return pause if pause > max(STALL_SECONDS, STALL_FACTOR * self._longest_pause) else None


def run_processes(
    orders: Sequence[Order],
    scratch: Path,
    logs: Path,
    timeout: float | None,
    watch: Callable[[bool], Failure | bool] = lambda done: done,
) -> Outcome:
    """`watch` is told at each poll whether the workers are done, and says whether the launch is."""
    logs.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        children = []
        for order in orders:
            try:
                children.append(Child(order, scratch, logs, stack))
            except OSError as error:
                if str(error.filename) != str(order.python):
                    raise
                cause = f"cannot start {order.python}: {error.strerror}"
                return Outcome(failure=Failure(order.name, cause))
        workers = [child for child in children if child.order.gives_result]
        started = time.monotonic()
        stalls = StallDetector(started)
        while True:
            done = all(child.status() == 0 and not child.has_failed() for child in workers)
            if not done and any(child.has_failed() for child in children):
                time.sleep(GRACE_SECONDS)
                endings = [child.ending() for child in children if child.has_failed()]
                return Outcome(failure=causes.first_cause(endings))
            verdict = watch(done)
            if isinstance(verdict, Failure):
                return Outcome(failure=verdict)
            if verdict:
                return Outcome([child.result() for child in workers])
            if not done and (hang := _hang(children, started, timeout, stalls)):
                for child in children:
                    child.dump_stacks()
                time.sleep(GRACE_SECONDS)
                return Outcome(failure=hang)
            time.sleep(POLL_SECONDS)


def _hang(
    children: list[Child], started: float, timeout: float | None, stalls: StallDetector
) -> Failure | None:
    for child in children:
        if child.is_stopped():
            return Failure(child.order.name, "hung: the process was stopped by a signal", child.log)
    workers = [child for child in children if child.order.gives_result]
    now = time.monotonic()
    last = min(workers, key=Child.beats)
    if timeout is not None and now - started > timeout:
        return Failure(
            "", f"timed out after {timeout:g} s; raise --timeout if it was only slow", last.log
        )
    beats = [child.beats() for child in workers]
    pause = stalls.stalled_for(sum(beats), now)
    # Start-up, and the first step with its autotuning or compiling, can rightly take minutes.
    if pause and max(beats) > 1:
        behind = last.order.name if len(set(beats)) > 1 else ""
        return Failure(behind, f"hung: no step finished in {pause:.0f} s", last.log)
    return None
