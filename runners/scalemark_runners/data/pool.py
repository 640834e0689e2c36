"""Decode batches in other processes, straight into shared memory."""

from __future__ import annotations

import math
import mmap
import multiprocessing
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection

import numpy as np

from scalemark_runners.data.sharding import Pick
from scalemark_runners.data.sources import HostBatch
from scalemark_runners.protocol import InputError

PREFETCH = 3

Fill = Callable[[Pick, np.ndarray, np.ndarray], None]


def _shared(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Anonymous memory: /dev/shm's size does not limit it, and no crash can leave it behind."""
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(memory, dtype).reshape(shape)


class DecodePool:
    """Every worker takes a part of every batch, so the queue is short however many there are."""

    def __init__(self, fill: Fill, shape: tuple[int, ...], workers: int) -> None:
        self._images = _shared((PREFETCH + 1, *shape), np.uint8)
        self._labels = _shared((PREFETCH + 1, shape[0]), np.int64)
        self._links: list[Connection] = []
        context = multiprocessing.get_context("fork")
        for _ in range(min(workers, shape[0])):
            ours, theirs = context.Pipe()
            self._links.append(ours)
            context.Process(target=self._serve, args=(fill, theirs), daemon=True).start()
            theirs.close()

    def _serve(self, fill: Fill, link: Connection) -> None:
        for inherited in self._links:
            inherited.close()
        with suppress(EOFError, ConnectionError):
            while True:
                slot, start, pick = link.recv()
                try:
                    fill(pick, self._images[slot, start:], self._labels[slot, start:])
                    link.send(None)
                except InputError as error:
                    link.send(error)

    def batches(self, picks: Iterable[Pick]) -> Generator[HostBatch, None, None]:
        pending: deque[tuple[int, int]] = deque()
        try:
            for number, pick in enumerate(picks):
                slot = number % len(self._images)
                self._submit(slot, pick)
                pending.append((slot, len(pick.indices)))
                if len(pending) > PREFETCH:
                    yield self._collect(*pending.popleft())
            while pending:
                yield self._collect(*pending.popleft())
        except (EOFError, ConnectionError):
            raise RuntimeError("a loader process died, perhaps for lack of memory") from None
        except (GeneratorExit, InputError):
            # Unread replies would be taken for those of the next stream.
            for entry in pending:
                with suppress(InputError, EOFError, ConnectionError):
                    self._collect(*entry)
            raise

    def _submit(self, slot: int, pick: Pick) -> None:
        start = 0
        parts = np.array_split(pick.indices, len(self._links))
        for link, part in zip(self._links, parts, strict=True):
            link.send((slot, start, Pick(part, pick.epoch)))
            start += len(part)

    def _collect(self, slot: int, size: int) -> HostBatch:
        for error in [link.recv() for link in self._links]:
            if error:
                raise error
        return self._images[slot, :size], self._labels[slot, :size]
