"""Capture a whole training step as a CUDA graph, and replay it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# DDP rebuilds its buckets and gathers timings during its first ten steps.
EAGER_STEPS = 11


class CapturedStep:
    def __init__(
        self, step: Callable[[Sequence[Any]], None], batches: Sequence[Any], side: torch.cuda.Stream
    ) -> None:
        """`side` must be the stream on which any DDP wrapper was built."""
        self._batches = tree_map_only(torch.Tensor, torch.clone, list(batches))
        self._inputs = _tensors(self._batches)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(EAGER_STEPS):
                step(self._batches)
        torch.cuda.synchronize()
        self._graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog and a loader's pinning thread call CUDA while this thread captures.
        with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
            step(self._batches)

    def __call__(self, batches: Sequence[Any]) -> None:
        for captured, fresh in zip(self._inputs, _tensors(list(batches)), strict=True):
            captured.copy_(fresh, non_blocking=True)
        self._graph.replay()


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
