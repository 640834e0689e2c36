"""Train for whole epochs, and evaluate and save after each.

`extra` has "schedule" (a `Schedule`'s fields), "folder", "done" (the epochs already saved there)
and "checkpoints". An epoch counts as saved once its record exists, so the record is written last.
"""

from __future__ import annotations

import itertools
import json
import math
import os
import random
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from scalemark_runners import loop, pulse
from scalemark_runners.annealing import Schedule
from scalemark_runners.data.feeds import Feed
from scalemark_runners.data.sharding import evaluation_picks, training_picks
from scalemark_runners.interface import Backend, Trainer, open_backend
from scalemark_runners.metrics import Tally
from scalemark_runners.protocol import FORMAT_VERSION, InputError, Job, write_json
from scalemark_runners.schedule import rate_function

# Losses are added up on the device, in float32, so each sum is kept short.
STEPS_IN_A_SUM = 64


def run(job: Job) -> None:
    backend = open_backend(job)
    job = backend.job
    train, val = backend.feed(job), backend.feed(job, "val")
    assert train.count is not None
    schedule = Schedule(**job.extra["schedule"])
    # Too few samples for one update is for sharding to report.
    steps = max(1, train.count // job.global_batch)
    job = replace(job, recipe=replace(job.recipe, rates=schedule.rates(steps)))
    trainer = _trainer(backend, job, train, steps)
    for epoch in range(job.extra["done"] + 1, schedule.epochs + 1):
        _reseed(backend, job, epoch)
        share = _train(backend, trainer, _steps(train, job, epoch), steps)
        trainer.share_statistics()
        tally = _evaluate(trainer, val, job)
        if not math.isfinite(share["loss_sum"] + tally.loss_sum):
            raise InputError(f"the loss is not finite in epoch {epoch}; try a lower --lr")
        share |= {"val": tally.as_json(), "digests": trainer.digests()}
        facts = {
            "epoch": epoch,
            "updates": steps * (job.ranks if job.strategy == "dist_async" else 1),
            "last_lr": float(rate_function(job.recipe)(epoch * steps - 1)),
        }
        _save(backend, trainer, job, facts, share)
    backend.barrier()


def _steps(feed: Feed, job: Job, epoch: int) -> loop.Steps:
    return loop.steps_of(feed.batches(training_picks(job, feed.count, [epoch - 1])), job)


def _trainer(backend: Backend, job: Job, feed: Feed, steps: int) -> Trainer:
    done = job.extra["done"]
    if not done:
        return backend.trainer(job)
    # One step is thrown away. DDP lays its buckets out anew after its first, and that decides the
    # order in which three or more ranks' gradients are added, and so their rounding.
    trainer = backend.trainer(job, done * steps - 1)
    picks = itertools.islice(training_picks(job, feed.count), job.accumulate)
    trainer.step(list(feed.batches(picks)))
    backend.drain()
    path = _checkpoint(job, done)
    try:
        trainer.load(path)
    except Exception as error:
        raise InputError(f"cannot load {path}; delete its folder to train it afresh") from error
    return trainer


def _reseed(backend: Backend, job: Job, epoch: int) -> None:
    """Dropout and a user's augmentation then draw the same after a stop as without one."""
    seed = int(np.random.SeedSequence([job.recipe.seed, epoch, job.rank]).generate_state(1)[0]) // 2
    random.seed(seed)
    np.random.seed(seed)
    backend.reseed(seed)


def _train(backend: Backend, trainer: Trainer, steps: loop.Steps, count: int) -> dict[str, Any]:
    sums: dict[tuple[int, int], Any] = {}

    def adding_losses() -> Iterator[Any]:
        for number, batches in enumerate(steps):
            yield batches
            for place, (_, loss) in enumerate(trainer.outputs):
                key = number // STEPS_IN_A_SUM, place
                sums[key] = sums.get(key, 0) + loss.mean()

    watched = adding_losses()
    window = loop.time_window(backend, trainer, watched, count)
    next(watched, None)  # Adds the last step's loss, and ends the feed.
    means = sum(float(backend.to_numpy(total).sum()) for total in sums.values())
    # In training every forward pass has the same number of samples.
    loss_sum = means * window.samples / (count * len(trainer.outputs))
    return {"samples": window.samples, "seconds": window.seconds, "loss_sum": loss_sum}


def _evaluate(trainer: Trainer, feed: Feed, job: Job) -> Tally:
    assert feed.count is not None
    tally = Tally()
    for batch in feed.batches(evaluation_picks(job, feed.count)):
        pulse.beat()
        tally.add(*trainer.predict(batch))
    return tally


def _checkpoint(job: Job, epoch: int) -> Path:
    return Path(job.extra["folder"]) / f"epoch-{epoch}.checkpoint"


def _save(
    backend: Backend, trainer: Trainer, job: Job, facts: dict[str, Any], share: dict[str, Any]
) -> None:
    folder, epoch = Path(job.extra["folder"]), facts["epoch"]
    shares = [folder / f".rank-{rank}.json" for rank in range(job.ranks)]
    write_json(shares[job.rank], share)
    backend.barrier()
    # The others wait for this at the start of the next epoch, before its clock starts.
    if job.rank != 0:
        return
    ranks = [json.loads(path.read_bytes()) for path in shares]
    if len({digest for rank in ranks for digest in rank["digests"]}) > 1:
        raise InputError(f"the replicas have different parameters after epoch {epoch}")
    if job.extra["checkpoints"]:
        trainer.save(_checkpoint(job, epoch))
        with _checkpoint(job, epoch).open("rb") as file:
            os.fsync(file.fileno())
    record = {**facts, "ranks": ranks, "effective": trainer.effective()}
    write_json(folder / f"epoch-{epoch}.json", {**record, "format_version": FORMAT_VERSION})
    for path in (*shares, _checkpoint(job, epoch - 1)):
        path.unlink(missing_ok=True)
