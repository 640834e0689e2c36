"""Step times, taken without stalling the device."""

from __future__ import annotations

import time
from itertools import pairwise

import mxnet as mx


class EngineClock:
    """Waits for each step only once the next is queued, so the engine never runs dry or away."""

    def __init__(self, first_layer: mx.gluon.Parameter) -> None:
        # Its gradient is the last to be computed, so its update marks the end of a step.
        self._first_layer = first_layer
        self._markers: list[mx.nd.NDArray] = []
        self._stamps = [time.perf_counter()]

    def tick(self) -> None:
        markers = [weight.slice_axis(0, 0, 1) for weight in self._first_layer.list_data()]
        self._await_markers()
        self._markers = markers

    def _await_markers(self) -> None:
        if self._markers:
            for marker in self._markers:
                marker.wait_to_read()
            self._stamps.append(time.perf_counter())
            self._markers = []

    def step_seconds(self) -> list[float]:
        self._await_markers()
        return [end - start for start, end in pairwise(self._stamps)]
