"""Memory, power and clocks of a cell, over its launches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from scalemark.store.records import Launch


def resources_of(launches: Sequence[Launch]) -> dict[str, Any]:
    """Columns of the scaling table. What was not read is None, never zero."""
    compiles = [
        max(times)
        for launch in launches
        if (times := [r.compile_seconds for r in launch.ranks if r.compile_seconds is not None])
    ]
    throttled = [launch.telemetry.get("throttled") for launch in launches]
    return {
        "peak_memory_mb": peak_memory_mb(launches),
        "compile_seconds": fmean(compiles) if compiles else None,
        "gpu_utilisation": mean_over_time(launches, "gpu_utilisation"),
        "sm_clock_mhz": mean_over_time(launches, "sm_clock_mhz"),
        "power_watts": mean_over_time(launches, "power_watts"),
        "throttled": None if all(value is None for value in throttled) else any(throttled),
        "samples_per_joule": samples_per_joule(launches),
    }


def readings(launches: Sequence[Launch], name: str) -> list[tuple[Launch, float]]:
    values = ((launch, launch.telemetry.get(name)) for launch in launches)
    return [(launch, v) for launch, v in values if isinstance(v, int | float) and math.isfinite(v)]


def mean_over_time(launches: Sequence[Launch], name: str) -> float | None:
    read = readings(launches, name)
    if not read:
        return None
    return fmean([value for _, value in read], [launch.seconds for launch, _ in read])


def samples_per_joule(launches: Sequence[Launch]) -> float | None:
    read = [(launch, watts) for launch, watts in readings(launches, "power_watts") if watts > 0]
    joules = sum(watts * launch.seconds for launch, watts in read)
    return sum(launch.samples for launch, _ in read) / joules if read else None


def peak_memory_mb(launches: Sequence[Launch]) -> float | None:
    # The driver's reading comes first, because it counts both frameworks in the same way.
    peaks = [value for _, value in readings(launches, "peak_memory_mb")] or [
        rank.peak_memory_mb
        for launch in launches
        for rank in launch.ranks
        if rank.peak_memory_mb is not None
    ]
    return max(peaks, default=None)
