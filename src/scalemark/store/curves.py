"""`converge`'s raw records: `convergence/plan.json`, and a folder of epochs for each training."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scalemark.plan.cells import Cell, Row
from scalemark.store.folder import reading
from scalemark.store.records import Manifest

RECORDS = "convergence"
PLAN = f"{RECORDS}/plan.json"


@dataclass(frozen=True)
class Arm:
    """One way to train a workload on a runner."""

    name: str
    row: Row
    # After any warm-up, and before any decay.
    lr: float

    @property
    def cell(self) -> Cell:
        return self.row.cell

    def training(self, seed: int) -> str:
        """The name of a training's folder. A framework's runners share their single arm."""
        return f"{self.name}_{self.cell.trial.slug}_s{seed}"


@dataclass(frozen=True)
class Epoch:
    epoch: int
    # In this epoch alone.
    updates: int
    last_lr: float
    # Each has "samples", "seconds", "loss_sum", "digests" and "val", its sums and counts.
    ranks: list[dict[str, Any]]
    effective: dict[str, Any]
    format_version: int


@dataclass(frozen=True)
class Study:
    """All that the outputs derive from."""

    manifest: Manifest
    arms: list[Arm]
    target: float | None
    # By training.
    epochs: dict[str, list[Epoch]]
    failures: dict[str, str] = field(default_factory=dict)


def read_plan(folder: Path) -> Manifest:
    with reading(folder / PLAN) as raw:
        rows = [Row(**{**row, "cell": Cell(**row["cell"])}) for row in raw["rows"]]
        return Manifest(**{**raw, "rows": rows})


def read_epochs(training: Path, after: int = 0) -> list[Epoch]:
    paths = (training / f"epoch-{number}.json" for number in itertools.count(after + 1))
    epochs = []
    for path in itertools.takewhile(Path.exists, paths):
        with reading(path) as raw:
            epochs.append(Epoch(**raw))
    return epochs
