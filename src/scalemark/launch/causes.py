"""Pick the first real cause of a failed launch out of the other processes' echoes of it."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from scalemark_runners.protocol import ECHO, Breakdown, Fault


class Trouble(StrEnum):
    """The kinds of failure that decide what happens next."""

    OTHER = "other"
    # Another process failed first, and this one lost it.
    ECHO = "echo"
    TIMED_OUT = "timed-out"
    STALLED = "stalled"
    NO_CONNECTION = "no-connection"
    OUT_OF_MEMORY = "out-of-memory"


OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate|MemoryError|bad_alloc|Failed to allocate", re.I
)
SHARED_MEMORY = re.compile(r"/dev/shm|shared memory segment|\(shm\)|/torch_\d+_|Bus error", re.I)
MORE_SHARED_MEMORY = "start the container with --shm-size=8g"
LIGHTNING_DEVICES = (
    'the script fixes Lightning\'s `devices`; leave that at "auto", or put {devices} in the '
    "command, as the option that sets it"
)
ADVICE = (
    (SHARED_MEMORY, f"/dev/shm may be too small; {MORE_SHARED_MEMORY}"),
    (OUT_OF_MEMORY, "out of memory; try a smaller batch"),
    (re.compile(r"No space left"), "the disk is full"),
    (re.compile(r"bind failed|Address already in use", re.I), "a port is in use"),
    (re.compile(r"You set `devices=.* in Lightning"), LIGHTNING_DEVICES),
)
LOG_TAIL_BYTES = 16_384


@dataclass(frozen=True)
class Ending:
    name: str
    # The exit status, or minus the signal.
    status: int | None
    fault: Fault | None
    log: Path


@dataclass(frozen=True)
class Failure:
    # Empty where no one process is to blame.
    process: str
    cause: str
    log: Path | None = None
    # Set where the user's own code raised.
    traceback: str = ""
    trouble: Trouble = Trouble.OTHER
    # Set where a script ended early: all the updates that it makes.
    updates: int = 0
    # Set where a script ran with no error, and yet did not train.
    breakdown: Breakdown | None = None

    @property
    def reason(self) -> str:
        return f"{self.process}: {self.cause}" if self.process else self.cause

    def __str__(self) -> str:
        return f"{self.reason} (log: {self.log})" if self.log else self.reason

    @property
    def doubt(self) -> int:
        """How likely it is to be only the result of a failure elsewhere."""
        waited = self.trouble in (Trouble.TIMED_OUT, Trouble.STALLED, Trouble.NO_CONNECTION)
        return 2 if self.trouble is Trouble.ECHO else int(waited)


def first_cause(endings: Sequence[Ending]) -> Failure:
    """A death that left no word beats an exception, an earlier one a later, and any an echo."""
    ranked = [(_failure(ending), ending.fault.at if ending.fault else 0.0) for ending in endings]
    return min(ranked, key=lambda pair: (pair[0].doubt, pair[1]))[0]


def _failure(ending: Ending) -> Failure:
    status = ending.status or 0
    if status == 128 + signal.SIGKILL:
        status = -signal.SIGKILL  # As a wrapper reports it.
    if ending.fault:
        cause = ending.fault.message
    elif status == -signal.SIGKILL:
        cause = "killed by SIGKILL, as happens when the machine runs out of memory"
    elif status == 0:
        cause = f"exited before giving a result. {_last_complaint(ending.log)}".strip()
    else:
        how = f"exited with {status}" if status > 0 else f"died: {signal.strsignal(-status)}"
        cause = f"{how}. {_last_complaint(ending.log)}".strip()
    crashed = not ending.fault and status != -signal.SIGKILL
    if crashed or "nccl" in cause.lower():
        cause = with_nccl_warning(cause, ending.log)
    trouble = Trouble.ECHO if ECHO.search(cause) else Trouble.OTHER
    if status == -signal.SIGKILL:
        trouble = Trouble.OUT_OF_MEMORY
    for pattern, advice in ADVICE:
        if pattern.search(cause) and status != -signal.SIGKILL:
            cause = f"{advice} ({cause})"
            trouble = Trouble.OUT_OF_MEMORY if pattern is OUT_OF_MEMORY else trouble
            break
    fault = ending.fault or Fault("", 0)
    return Failure(
        ending.name, cause, ending.log, fault.traceback, trouble, fault.updates, fault.breakdown
    )


def with_nccl_warning(cause: str, log: Path) -> str:
    """MXNet ignores NCCL's errors, so only NCCL's own line in the log has the reason."""
    found = [line.partition("NCCL WARN")[2].strip() for line in tail(log) if "NCCL WARN" in line]
    warning = next(filter(SHARED_MEMORY.search, found), found[-1] if found else "")[:300]
    return cause if warning[:80] in cause else f"{cause.rstrip('.')}. NCCL said: {warning}"


def _last_complaint(log: Path) -> str:
    pattern = re.compile(r"Error\b|Check failed|what\(\)")
    return next((line.strip()[:300] for line in reversed(tail(log)) if pattern.search(line)), "")


def tail(log: Path) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - LOG_TAIL_BYTES))
        return file.read().decode(errors="replace").splitlines()
