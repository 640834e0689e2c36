"""Cells with no figure, grouped by reason so that each reason is read once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from scalemark.analysis.scaling import log_suffix
from scalemark.report.text import Record

# Workload, scaling mode, runner and device count, as a reader sees them.
Place = tuple[str, ...]


@dataclass(frozen=True)
class Gap:
    status: str
    reason: str
    count: int
    # Lines that together name every cell.
    cells: list[str]
    logs: list[str]


def gaps_of(placed: Sequence[tuple[Record, Place]]) -> list[Gap]:
    """Failures come first."""
    groups: dict[tuple[str, str], list[tuple[Record, Place]]] = defaultdict(list)
    for record, place in placed:
        if record["status"] != "ok":
            cause = record["reason"].removesuffix(log_suffix(record["log"]))
            groups[record["status"], cause].append((record, place))
    gaps = [
        Gap(
            status,
            reason,
            len(members),
            describe([place for _, place in members]),
            list(dict.fromkeys(record["log"] for record, _ in members if record["log"])),
        )
        for (status, reason), members in groups.items()
    ]
    return sorted(gaps, key=lambda gap: gap.status != "failed")


def describe(places: list[Place]) -> list[str]:
    """Fold places that differ in one part into one line, a part at a time."""
    for axis in (3, 2, 1, 0):
        folded: dict[Place, dict[str, None]] = defaultdict(dict)
        for place in places:
            folded[place[:axis] + place[axis + 1 :]][place[axis]] = None
        places = [(*rest[:axis], ", ".join(parts), *rest[axis:]) for rest, parts in folded.items()]
    return [
        f"{workloads} ({modes}): {runners} on {counts} device{'' if counts == '1' else 's'}"
        for workloads, modes, runners, counts in places
    ]
