"""Pick the first real cause of a failed launch out of the other processes' echoes of it."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from scalemark_runners.protocol import Fault

ECHO = re.compile(
    r"connection (reset|closed|refused)|closed by peer|broken pipe|remote process exited|"
    r"failed to recv|socket (closed|timeout)|communicator was aborted",
    re.IGNORECASE,
)
OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate|MemoryError|bad_alloc|Failed to allocate", re.I
)
ADVICE = (
    (OUT_OF_MEMORY, "out of memory; try a smaller batch"),
    (re.compile(r"No space left"), "the disk is full"),
    (re.compile(r"bind failed|Address already in use", re.I), "a port is in use"),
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

    @property
    def reason(self) -> str:
        return f"{self.process}: {self.cause}" if self.process else self.cause

    @property
    def is_echo(self) -> bool:
        return bool(ECHO.search(self.cause))

    @property
    def is_hang(self) -> bool:
        return self.cause.startswith(("hung: no step", "timed out"))


def first_cause(endings: Sequence[Ending]) -> Failure:
    """A death that left no word beats an exception, an earlier one a later, and any an echo."""
    ranked = [(_failure(ending), ending.fault.at if ending.fault else 0.0) for ending in endings]
    return min(ranked, key=lambda pair: (pair[0].is_echo, pair[1]))[0]


def _failure(ending: Ending) -> Failure:
    status = ending.status or 0
    if ending.fault:
        cause = ending.fault.message
    elif status == -signal.SIGKILL:
        cause = "killed by SIGKILL, as happens when the machine runs out of memory"
    elif status == 0:
        cause = f"exited before giving a result. {_last_complaint(ending.log)}".strip()
    else:
        how = f"exited with {status}" if status > 0 else f"died: {signal.strsignal(-status)}"
        cause = f"{how}. {_last_complaint(ending.log)}".strip()
    for pattern, advice in ADVICE:
        if pattern.search(cause) and status != -signal.SIGKILL:
            cause = f"{advice} ({cause})"
            break
    return Failure(ending.name, cause, ending.log, ending.fault.traceback if ending.fault else "")


def _last_complaint(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - LOG_TAIL_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    pattern = re.compile(r"Error\b|Check failed|what\(\)")
    return next((line.strip()[:300] for line in reversed(lines) if pattern.search(line)), "")
