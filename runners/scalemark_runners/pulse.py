"""A count of progress that the manager watches, to tell a slow worker from a hung one."""

from __future__ import annotations

import mmap

_count = memoryview(bytearray(8)).cast("Q")


def connect(descriptor: int | None) -> None:
    global _count
    if descriptor is not None:
        _count = memoryview(mmap.mmap(descriptor, 8)).cast("Q")


def beat() -> None:
    _count[0] += 1
