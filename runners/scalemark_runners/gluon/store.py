"""A worker's link to the parameter servers, for the little that is not a gradient."""

from __future__ import annotations

import itertools

import mxnet as mx

# Trainer numbers its keys from zero, one for each parameter.
FIRST_SPARE_KEY = 100_000
# Freeing a store shuts the servers down, which the manager would take for their death.
_never_freed: list[mx.kv.KVStore] = []


class Servers:
    def __init__(self, kind: str) -> None:
        self.store = mx.kv.create(kind)
        _never_freed.append(self.store)
        self._keys = itertools.count(FIRST_SPARE_KEY)

    def barrier(self) -> None:
        self.store._barrier()

    def broadcast(self, array: mx.nd.NDArray) -> mx.nd.NDArray:
        """Rank 0's array. Each needs a new key, since a second push would go to the optimizer."""
        received = mx.nd.zeros_like(array)
        self.store.broadcast(next(self._keys), array, received)
        received.wait_to_read()
        return received
