"""Read the GPUs through NVML while a launch runs: from the manager, so off the timed path."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import pynvml

from scalemark.machine.gpus import ask
from scalemark.machine.tenants import nvml_handles

INTERVAL_SECONDS = 0.25
# NVML's bits for a hardware slowdown, thermal limits and the power brake. The ordinary power cap
# is left out, because a busy card is meant to sit at it.
THROTTLE_REASONS = 0x08 | 0x20 | 0x40 | 0x80


@dataclass(frozen=True)
class Reading:
    """One GPU at one moment. None is something that the card does not report."""

    at: float
    gpu: str
    utilisation: float | None
    sm_clock_mhz: float | None
    power_watts: float | None
    memory_mb: float | None
    throttled: bool | None


def read(uuid: str, handle: Any) -> Reading:
    rates = ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = ask(pynvml.nvmlDeviceGetPowerUsage, handle)
    memory = ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    reasons = ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    return Reading(
        time.time(),
        uuid,
        None if rates is None else rates.gpu / 100,
        ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
        None if milliwatts is None else milliwatts / 1000,
        None if memory is None else memory.used / 2**20,
        None if reasons is None else bool(reasons & THROTTLE_REASONS),
    )


@contextmanager
def sampling(uuids: Sequence[str]) -> Iterator[list[Reading]]:
    """A list that fills with readings. It stays empty if NVML cannot give any."""
    readings: list[Reading] = []
    stop = threading.Event()

    def sample() -> None:
        with nvml_handles(uuids) as handles:
            while len(handles) == len(uuids) and not stop.wait(INTERVAL_SECONDS):
                readings.extend(read(uuids[index], handle) for index, handle in handles.items())

    if not uuids:
        yield readings
        return
    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield readings
    finally:
        stop.set()
        thread.join(timeout=5)


def summarise(readings: Sequence[Reading], opened_at: float, seconds: float) -> dict[str, Any]:
    """The timed window only. Power is the sum over the GPUs, and memory the fullest one's."""
    inside = [reading for reading in readings if 0 <= reading.at - opened_at <= seconds]
    if not inside:
        return {}

    def by_gpu(name: str, combine: Callable[[list[float]], float]) -> list[float]:
        """One value for each GPU, or none at all: a total that misses a card would be wrong."""
        values = [
            [
                v
                for reading in inside
                if reading.gpu == gpu and (v := getattr(reading, name)) is not None
            ]
            for gpu in {reading.gpu for reading in readings}
        ]
        return list(map(combine, values)) if all(values) else []

    wanted: dict[str, tuple[list[float], Callable[[list[float]], Any]]] = {
        "gpu_utilisation": (by_gpu("utilisation", fmean), fmean),
        "sm_clock_mhz": (by_gpu("sm_clock_mhz", fmean), fmean),
        "power_watts": (by_gpu("power_watts", fmean), sum),
        "peak_memory_mb": (by_gpu("memory_mb", max), max),
        "throttled": (by_gpu("throttled", max), any),
    }
    return {name: combine(values) for name, (values, combine) in wanted.items() if values}
