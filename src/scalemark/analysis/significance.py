"""Which changes between two runs are more than noise. Every figure here is a natural logarithm."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Generic, TypeVar

from scipy.special import digamma, polygamma, stdtrit

from scalemark.analysis.statistics import Estimate

Key = TypeVar("Key", bound=Hashable)

# How the chance of a false alarm is spent. Most goes to throughput, the sharper test of a cell.
THROUGHPUT_SHARE, EFFICIENCY_SHARE, WHOLE_RUN_SHARE = 0.8, 0.1, 0.1
# A machine whose launches differ much also differs much between nights.
DRIFT_PER_SPREAD = 1.5
# Identical launches say that the figures were rounded, not that there is no noise.
LEAST_SPREAD = 0.001
# A test that cannot tell this from no change has not judged its cell.
LARGE_SLOWDOWN = -math.log(0.75)


@dataclass(frozen=True)
class Policy:
    """Fractions of a rate, and the chance of any false alarm in one comparison."""

    threshold: float = 0.05
    # None derives the allowance from the spread between launches.
    drift: float | None = None
    # Under 1 in 20, because real timings have heavier tails than the model's.
    false_alarms: float = 0.035


@dataclass(frozen=True)
class Shift:
    """The change in one figure, and its standard error."""

    change: float
    error: float
    degrees_of_freedom: float

    def margin(self, chance: float) -> float:
        return float(stdtrit(self.degrees_of_freedom, 1 - chance)) * self.error


@dataclass(frozen=True)
class Bounds:
    """A change below `low` is a regression, and one above `high` an improvement."""

    change: float
    low: float
    high: float
    sharp: bool


@dataclass(frozen=True)
class Noise(Generic[Key]):
    shifts: dict[Key, Shift]
    # The typical standard deviation between launches.
    spread: float
    allowance: float
    whole_run: Shift


def noise_of(pairs: Mapping[Key, tuple[Estimate, Estimate]], policy: Policy) -> Noise[Key]:
    """Each pair is one trial before and after, with at least two launches on each side."""
    own = [_variance(*pair) for pair in pairs.values()]
    typical, weight = _prior(own)
    total = sum(freedom for _, freedom in own)
    shifts = {}
    for (key, (old, new)), (value, freedom) in zip(pairs.items(), own, strict=True):
        shared = (weight * typical + freedom * value) / (weight + freedom)
        error = math.sqrt(shared * sum(1 / (side.degrees_of_freedom + 1) for side in (old, new)))
        shifts[key] = Shift(math.log(new.value / old.value), error, min(total, weight + freedom))
    spread = math.sqrt(typical)
    allowance = DRIFT_PER_SPREAD * spread if policy.drift is None else -math.log1p(-policy.drift)
    precision = sum(shift.error**-2 for shift in shifts.values())
    mean = sum(shift.change / shift.error**2 for shift in shifts.values()) / precision
    return Noise(shifts, spread, allowance, Shift(mean, precision**-0.5, total))


def _variance(*sides: Estimate) -> tuple[float, float]:
    freedom = sum(side.degrees_of_freedom for side in sides)
    squares = sum(
        (side.log_error or 0) ** 2 * (side.degrees_of_freedom + 1) * side.degrees_of_freedom
        for side in sides
    )
    return max(squares / freedom, LEAST_SPREAD**2), freedom


def _prior(own: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """The trials' typical variance, and the degrees of freedom that it is worth to each.

    This is empirical Bayes by moments. The more the variances differ beyond what so few
    launches explain, the less each trial borrows.
    """
    total = sum(freedom for _, freedom in own)
    pooled = sum(value * freedom for value, freedom in own) / total
    if len(own) == 1:
        return pooled, 0.0
    logs = [math.log(value * freedom / 2) - float(digamma(freedom / 2)) for value, freedom in own]
    excess = variance(logs) - float(polygamma(1, [freedom / 2 for _, freedom in own]).mean())
    most = total - total / len(own)
    if excess <= 0:
        return pooled, most
    # Solves trigamma(weight / 2) = excess, to the second order.
    weight = (1 + math.sqrt(1 + 2 * excess)) / excess
    typical = math.exp(fmean(logs) + float(digamma(weight / 2)) - math.log(weight / 2))
    return typical, min(weight, most)


def throughput_bounds(noise: Noise[Key], policy: Policy) -> dict[Key, Bounds]:
    """What the other trials share, up to the allowance, is put down to the machine."""
    whole, allowance = noise.whole_run, noise.allowance
    chance = policy.false_alarms * THROUGHPUT_SHARE / len(noise.shifts)
    reach = allowance + whole.margin(policy.false_alarms * WHOLE_RUN_SHARE)
    bounds = {}
    for key, shift in noise.shifts.items():
        if len(noise.shifts) == 1:
            high = allowance + shift.margin(chance)
            low = -high
        else:
            precision = whole.error**-2 - shift.error**-2
            others = (whole.change / whole.error**2 - shift.change / shift.error**2) / precision
            drift = max(-allowance, min(allowance, others))
            error = math.sqrt(shift.error**2 + 1 / precision)
            margin = Shift(shift.change, error, shift.degrees_of_freedom).margin(chance)
            # Merely staying put while the others move is no change.
            alone = shift.margin(0.05)
            # Many trials together can show a shift that none shows by itself.
            low = -alone if whole.change < -reach else min(drift - margin, -alone)
            high = alone if whole.change > reach else max(drift + margin, alone)
        bounds[key] = _sized(shift, low, high, policy)
    return bounds


def efficiency_bounds(cell: Shift, baseline: Shift, tests: int, policy: Policy) -> Bounds:
    """Drift moves a cell and its baseline alike, so it needs no allowance here."""
    error = math.hypot(cell.error, baseline.error)
    inverse = sum((side.error / error) ** 4 / side.degrees_of_freedom for side in (cell, baseline))
    # Welch's figure would count twice the launches from which both sides borrowed.
    freedom = min(1 / inverse, max(cell.degrees_of_freedom, baseline.degrees_of_freedom))
    shift = Shift(cell.change - baseline.change, error, freedom)
    margin = shift.margin(policy.false_alarms * EFFICIENCY_SHARE / tests)
    return _sized(shift, -margin, margin, policy)


def _sized(shift: Shift, low: float, high: float, policy: Policy) -> Bounds:
    return Bounds(
        shift.change,
        min(low, math.log1p(-policy.threshold)),
        max(high, math.log1p(policy.threshold)),
        sharp=shift.margin(0.05) < LARGE_SLOWDOWN,
    )
