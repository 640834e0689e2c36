"""Metrics of a whole validation set, from each rank's sums and counts. Never from their means."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any


def global_metrics(tallies: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Macro means go over the classes that occur or are predicted, and count 0/0 as 0."""
    actual, predicted, correct = (
        sum((Counter(tally[name]) for tally in tallies), Counter())
        for name in ("actual", "predicted", "correct")
    )
    samples, classes = actual.total(), actual | predicted
    return {
        "val_accuracy": correct.total() / samples,
        "val_samples": samples,
        "val_loss": math.fsum(tally["loss_sum"] for tally in tallies) / samples,
        "val_top5": sum(tally["in_top5"] for tally in tallies) / samples,
        "val_precision": fmean(correct[c] / max(1, predicted[c]) for c in classes),
        "val_recall": fmean(correct[c] / max(1, actual[c]) for c in classes),
        "val_f1": fmean(2 * correct[c] / (actual[c] + predicted[c]) for c in classes),
    }
