"""One rank's share of an evaluation, as sums and counts, which add up exactly over ranks."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scalemark_runners.protocol import InputError


@dataclass
class Tally:
    loss_sum: float = 0.0
    in_top5: int = 0
    # By class: samples that have the label, that were given it, and both.
    actual: Counter[int] = field(default_factory=Counter)
    predicted: Counter[int] = field(default_factory=Counter)
    correct: Counter[int] = field(default_factory=Counter)

    def add(self, logits: np.ndarray, targets: np.ndarray, loss_sum: float) -> None:
        classes = logits.shape[1]
        if targets.min() < 0 or targets.max() >= classes:
            raise InputError(f"the model has {classes} classes, so labels are 0 to {classes - 1}")
        # Stable, so that a tie goes to the lower class, as with argmax.
        best = np.argsort(-logits, axis=1, kind="stable")[:, :5]
        self.loss_sum += loss_sum
        self.in_top5 += int((best == targets[:, None]).sum())
        self.actual.update(targets.tolist())
        self.predicted.update(best[:, 0].tolist())
        self.correct.update(targets[best[:, 0] == targets].tolist())

    def as_json(self) -> dict[str, Any]:
        return dict(vars(self))
