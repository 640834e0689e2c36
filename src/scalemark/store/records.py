"""The raw records of a run. Every table derives from these."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from scalemark.plan.cells import Row
from scalemark_runners.protocol import FORMAT_VERSION, RankResult


@dataclass(frozen=True)
class Launch:
    """One repeat of one trial, in fresh processes."""

    trial: str
    repeat: int
    # "ok" or "failed".
    status: str
    ranks: list[RankResult] = field(default_factory=list)
    reason: str = ""
    # The log that explains a failure, relative to the run's folder.
    log: str = ""
    wall_seconds: float | None = None
    # GPU readings over the timed window; see `machine.telemetry`.
    telemetry: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    format_version: int = FORMAT_VERSION

    @property
    def samples(self) -> int:
        return sum(rank.samples for rank in self.ranks)

    @property
    def seconds(self) -> float:
        return max(rank.seconds for rank in self.ranks)


@dataclass(frozen=True)
class Manifest:
    """What was asked for, and on what."""

    suite: str
    # UTC, in ISO 8601.
    started: str
    device_type: str
    repeats: int
    rows: list[Row]
    # The suite and flags, resolved.
    settings: dict[str, Any]
    # {"hardware": {"cpu", "cores", "memory_gb", "gpus": [names], "topology"},
    #  "versions": {name: version}, "commit", "variables": {name: value}, "nodes"}
    environment: dict[str, Any]
    # What a reader must know before the figures, such as why the devices are CPU cores.
    notices: list[str] = field(default_factory=list)
    # Read from logs or a CSV, not measured here. What they did not say is empty or "unknown".
    imported: bool = False
    format_version: int = FORMAT_VERSION

    def differences(self, other: Manifest) -> list[str]:
        """What would make launches of the two unfit to pool. A time limit changes no figure."""
        ours, theirs = self._facts(), other._facts()
        changes = [
            f"{name} was {ours.get(name)} and is {theirs.get(name)}"
            for name in sorted(ours.keys() | theirs.keys())
            if ours.get(name) != theirs.get(name) and name not in ("timeout", "scalemark")
        ]
        plans = [
            [(row.cell, row.trial, row.train_samples) for row in m.rows] for m in (self, other)
        ]
        if not changes and plans[0] != plans[1]:
            changes.append("the data's size, or the cells that can run, have changed")
        return changes

    def _facts(self) -> dict[str, Any]:
        parts = (self.environment.get(key, {}) for key in ("hardware", "versions", "variables"))
        return {name: value for part in (self.settings, *parts) for name, value in part.items()}


@dataclass(frozen=True)
class Run:
    manifest: Manifest
    launches: list[Launch]
