"""Pin this process's threads, including those that a framework started."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress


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
