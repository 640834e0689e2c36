"""Step times, taken without stalling the device."""

from __future__ import annotations

import time
from itertools import pairwise

import torch

# Enough queued work to keep a GPU busy, and little enough to bound the memory that it pins.
STEPS_AHEAD = 2


class HostClock:
    """On a CPU, a step is over when it returns."""

    def __init__(self) -> None:
        self._stamps = [time.perf_counter()]

    def tick(self) -> None:
        self._stamps.append(time.perf_counter())

    def step_seconds(self) -> list[float]:
        return [end - start for start, end in pairwise(self._stamps)]


class EventClock:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)
        self._events: list[torch.cuda.Event] = []
        self.tick()

    def tick(self) -> None:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        self._events.append(event)
        if len(self._events) > STEPS_AHEAD:
            self._events[-1 - STEPS_AHEAD].synchronize()

    def step_seconds(self) -> list[float]:
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(self._events)]
