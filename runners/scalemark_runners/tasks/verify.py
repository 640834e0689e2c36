"""Train a few steps, and hold each against the reference. Extra: `folder` and `rates`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from scalemark_runners import loop
from scalemark_runners.data.sharding import training_picks
from scalemark_runners.interface import Backend, Trainer, open_backend
from scalemark_runners.protocol import Job


def run(job: Job) -> dict[str, Any]:
    backend = open_backend(job)
    job = backend.job
    asynchronous = job.strategy == "dist_async"
    if asynchronous:
        # Then the order in which pushes arrive cannot matter.
        job = replace(job, recipe=replace(job.recipe, momentum=0.0, weight_decay=0.0))
    # Stock transforms draw their own crops, which no reference could follow.
    feed = backend.feed(replace(job, stock=False))
    trainer = backend.trainer(job)
    picks = list(training_picks(job, feed.count, epochs=range(2)))
    result: dict[str, Any] = {
        "rank": job.rank,
        "shards": [[int(i) for p in picks if p.epoch == e for i in p.indices] for e in range(2)],
        "errors": [],
    }
    shapes = [str(weight.shape) for weight in trainer.weights()]
    if shapes != _reference(job, "shapes", 0).tolist():
        return {**result, "same_network": False}

    steps = loop.steps_of(feed.batches(picks), job)
    rates = job.extra["rates"]
    before = _flat(trainer.weights())
    last_update = np.zeros_like(before)
    for step, rate in enumerate(rates[:1] if asynchronous else rates, 1):
        loop.time_window(backend, trainer, steps, 1)
        errors = _output_errors(backend, trainer, job, step)
        if asynchronous:
            # Every push has landed by now. One of zeros changes nothing, and pulls the result.
            trainer.exchange_gradients()
        if job.rank == 0:
            after = _flat(trainer.weights())
            update = after - before
            if (gradients := trainer.gradients()) is not None:
                gradient = _flat(gradients)
            else:
                # Only the store has the mean gradient. Undo its update to see what it applied.
                gradient = (job.recipe.momentum * last_update - update) / rate
                gradient -= job.recipe.weight_decay * before
                gradient /= job.ranks if asynchronous else 1
            errors["gradients"] = _error(gradient, _reference(job, "gradients", step))
            if not asynchronous:
                # Against how far they have moved: against their size, any update would look right.
                expected = _reference(job, "weights", step)
                errors["weights"] = _error(
                    after, expected, expected - _reference(job, "weights", 0)
                )
            before, last_update = after, update
        result["errors"].append(errors)
    digests = trainer.digests()
    backend.barrier()
    return {**result, "same_network": True, "digests": digests, "effective": trainer.effective()}


def _output_errors(backend: Backend, trainer: Trainer, job: Job, step: int) -> dict[str, float]:
    def own_part(name: str) -> np.ndarray:
        return _reference(job, name, step).reshape(job.accumulate, job.ranks, -1)[:, job.rank]

    logits = _flat([backend.to_numpy(logits) for logits, _ in trainer.outputs])
    loss = np.mean([backend.to_numpy(loss).mean() for _, loss in trainer.outputs])
    return {
        "logits": _error(logits, own_part("logits").ravel()),
        "loss": _error(np.array([loss]), np.array([own_part("losses").mean()])),
    }


def _reference(job: Job, name: str, step: int) -> np.ndarray:
    return np.asarray(np.load(Path(job.extra["folder"]) / f"{name}-{step}.npy", mmap_mode="r"))


def _flat(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays])


def _error(found: np.ndarray, expected: np.ndarray, scale: np.ndarray | None = None) -> float:
    size = np.linalg.norm(expected if scale is None else scale)
    return float(np.linalg.norm(found - expected) / size)
