"""This process's threads, including those that a framework started, and its memory."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def thread_ids() -> set[int]:
    return {int(name) for name in os.listdir("/proc/self/task")}


def pin(threads: Iterable[int], cores: Iterable[int]) -> None:
    for thread in threads:
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cores)


@contextmanager
def all_on(core: int) -> Iterator[None]:
    """Afterwards each thread has its own cores again, and any new one the main thread's."""
    before = {}
    for thread in thread_ids():
        with suppress(ProcessLookupError):
            before[thread] = os.sched_getaffinity(thread)
    pin(before, [core])
    yield
    for thread in thread_ids():
        pin([thread], before.get(thread, before[os.getpid()]))


def peak_resident_mb() -> float | None:
    """getrusage would include the parent's, from the fork."""
    match = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return round(int(match[1]) / 1024, 1) if match else None


def reset_peak_resident() -> None:
    """Start the peak again, from what is still in use."""
    # Only glibc has the first, and a sandbox may lack the second.
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
