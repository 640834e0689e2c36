"""One run held against another: a verdict on each cell's throughput and efficiency."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from scalemark.analysis import comparability, significance
from scalemark.analysis.scaling import Outcome, outcomes_of, series_of
from scalemark.analysis.significance import Bounds, Noise, Policy
from scalemark.analysis.statistics import Estimate
from scalemark.plan.cells import Cell
from scalemark.store.records import Run

# A trial's name in each run. Cells that share their launches share one test.
Trials = tuple[str | None, str | None]
ONE_LAUNCH = "needs at least 2 launches in each run"


class Verdict(StrEnum):
    REGRESSED = "regressed"
    IMPROVED = "improved"
    INCONCLUSIVE = "inconclusive"
    UNCHANGED = "unchanged"
    INCOMPARABLE = "incomparable"


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str = ""
    base: float | None = None
    new: float | None = None
    # The change, as a fraction, below which this figure would have regressed.
    limit: float | None = None
    # A test was made that could have shown a large slowdown.
    judged: bool = False

    @property
    def change(self) -> float | None:
        return self.new / self.base - 1 if self.base and self.new else None


@dataclass(frozen=True)
class Finding:
    cell: Cell
    throughput: Judgement
    # None for a baseline, and for a cell that has no efficiency in one of the runs.
    efficiency: Judgement | None = None

    @property
    def judgements(self) -> dict[str, Judgement]:
        efficiency = {"efficiency": self.efficiency} if self.efficiency else {}
        return {"throughput": self.throughput, **efficiency}

    @property
    def verdict(self) -> Verdict:
        if self.efficiency and self.efficiency.verdict is Verdict.REGRESSED:
            return Verdict.REGRESSED
        return self.throughput.verdict


@dataclass(frozen=True)
class Comparison:
    findings: list[Finding]
    policy: Policy
    # None where no cell could be tested.
    noise: Noise[Trials] | None
    obstacles: list[str]
    version_changes: list[str]
    warnings: list[str]

    @property
    def regressed(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict is Verdict.REGRESSED]

    @property
    def passed(self) -> bool:
        return not self.regressed and any(finding.throughput.judged for finding in self.findings)


@dataclass(frozen=True)
class Pair:
    """A cell that has a rate in both runs."""

    cell: Cell
    trials: Trials
    base: Estimate
    new: Estimate


def compare(base: Run, new: Run, policy: Policy) -> Comparison:
    obstacles = comparability.obstacles(base.manifest, new.manifest)
    matches = _matches(outcomes_of(base), outcomes_of(new))
    settled = [_settle(old, now, obstacles) for old, now in matches]
    pairs = [item for item in settled if isinstance(item, Pair)]
    testable = {
        pair.trials: (pair.base, pair.new)
        for pair in pairs
        if pair.base.log_error is not None and pair.new.log_error is not None
    }
    noise = significance.noise_of(testable, policy) if testable else None
    tested = _test(pairs, noise, policy)
    warnings = []
    if unknown := comparability.unknown_to_both(base.manifest, new.manifest):
        warnings.append(f"Unknown in both runs, and taken to match: {', '.join(unknown)}.")
    if noise and noise.whole_run.change < math.log1p(-policy.threshold):
        fall = -math.expm1(noise.whole_run.change)
        advice = " If this machine does not drift, pass --drift 0." if noise.allowance else ""
        warnings.append(f"The run as a whole is {fall:.0%} slower.{advice}")
    return Comparison(
        [tested[item.cell] if isinstance(item, Pair) else item for item in settled if item],
        policy,
        noise,
        obstacles,
        comparability.version_changes(base.manifest, new.manifest),
        warnings,
    )


def _matches(
    base: Sequence[Outcome], new: Sequence[Outcome]
) -> list[tuple[Outcome | None, Outcome | None]]:
    """Equal cells first. Those left over pair up by name, to say which setting differs."""

    def name(cell: Cell) -> tuple[Any, ...]:
        return cell.workload, cell.runner, cell.scaling, cell.devices

    known = {outcome.row.cell for outcome in base}
    exact = {outcome.row.cell: outcome for outcome in new}
    spare = defaultdict(list)
    for outcome in new:
        if outcome.row.cell not in known:
            spare[name(outcome.row.cell)].append(outcome)
    matches: list[tuple[Outcome | None, Outcome | None]] = []
    for old in base:
        similar = spare[name(old.row.cell)]
        matches.append((old, exact.get(old.row.cell) or (similar.pop(0) if similar else None)))
    return matches + [(None, outcome) for left in spare.values() for outcome in left]


def _settle(
    old: Outcome | None, now: Outcome | None, obstacles: Sequence[str]
) -> Finding | Pair | None:
    """Decide what needs no statistics. A cell that neither run tried gives nothing."""
    tried = [outcome for outcome in (now, old) if outcome and outcome.status != "skipped"]
    if not tried:
        return None
    cell = tried[0].row.cell
    before, after = (side.rate.value if side and side.rate else None for side in (old, now))

    def finding(verdict: Verdict, reason: str) -> Finding:
        return Finding(cell, Judgement(verdict, reason, before, after))

    if old is None or old.rate is None:
        fails = f"; now fails: {now.reason}" if now and now.status == "failed" else ""
        return finding(Verdict.INCOMPARABLE, f"not measured in the base run{fails}")
    if now and now.status == "failed":
        return finding(Verdict.REGRESSED, f"used to run, and now fails: {now.reason}")
    if obstacles:
        return finding(Verdict.INCOMPARABLE, "; ".join(obstacles))
    if now is None or now.rate is None:
        state = f"skipped: {now.reason}" if now else "missing"
        return finding(Verdict.REGRESSED, f"used to run, and is now {state}")
    if old.row.cell != cell:
        differences = comparability.changes(vars(old.row.cell), vars(cell))
        return finding(Verdict.INCOMPARABLE, "; ".join(differences))
    return Pair(cell, (old.row.trial, now.row.trial), old.rate, now.rate)


def _test(pairs: list[Pair], noise: Noise[Trials] | None, policy: Policy) -> dict[Cell, Finding]:
    shifts = noise.shifts if noise else {}
    bounds = significance.throughput_bounds(noise, policy) if noise else {}
    findings = {
        pair.cell: Finding(
            pair.cell, _judge(pair.base.value, pair.new.value, bounds.get(pair.trials), policy)
        )
        for pair in pairs
    }
    scaled = _with_baselines(pairs)
    tests = len({(pair.trials, baseline.trials) for pair, baseline in scaled})
    for pair, baseline in scaled:
        own, under = shifts.get(pair.trials), shifts.get(baseline.trials)
        found = significance.efficiency_bounds(own, under, tests, policy) if own and under else None
        share = baseline.cell.devices / pair.cell.devices
        before = share * pair.base.value / baseline.base.value
        after = share * pair.new.value / baseline.new.value
        judgement = _judge(before, after, found, policy)
        findings[pair.cell] = replace(findings[pair.cell], efficiency=judgement)
    return findings


def _with_baselines(pairs: list[Pair]) -> list[tuple[Pair, Pair]]:
    """The baseline is the smallest count that both runs measured, so both mean the same by it."""
    baselines: dict[tuple[Any, ...], Pair] = {}
    scaled = []
    for pair in sorted(pairs, key=lambda pair: (pair.cell.devices, pair.cell.nodes)):
        if not pair.cell.oversubscribed:
            baseline = baselines.setdefault(series_of(vars(pair.cell)), pair)
            if baseline is not pair:
                scaled.append((pair, baseline))
    return scaled


def _judge(base: float, new: float, bounds: Bounds | None, policy: Policy) -> Judgement:
    if bounds is None:
        return Judgement(Verdict.INCONCLUSIVE, ONE_LAUNCH, base, new)
    if bounds.change < bounds.low:
        verdict, reason = Verdict.REGRESSED, ""
    elif bounds.change > bounds.high:
        verdict, reason = Verdict.IMPROVED, ""
    elif not bounds.sharp:
        verdict, reason = Verdict.INCONCLUSIVE, "too noisy to judge; raise --repeats"
    elif abs(new / base - 1) > policy.threshold:
        verdict, reason = Verdict.INCONCLUSIVE, "within noise and drift"
    else:
        verdict, reason = Verdict.UNCHANGED, ""
    judged = bounds.sharp or verdict is not Verdict.INCONCLUSIVE
    return Judgement(verdict, reason, base, new, math.expm1(bounds.low), judged)
