"""Launch `converge`'s trainings, each from its last saved epoch."""

from __future__ import annotations

import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from scalemark.analysis.metrics import global_metrics
from scalemark.commands import progress
from scalemark.data import generated
from scalemark.launch.bench import Bench
from scalemark.plan.arms import Training, has_checkpoints
from scalemark.store.curves import Arm, read_epochs
from scalemark_runners.protocol import Job, Recipe

POLL_SECONDS = 1.0


def train_all(
    bench: Bench,
    training: Training,
    order: Mapping[str, tuple[Arm, int]],
    records: Path,
    timeout: float | None,
) -> Iterator[tuple[str, str]]:
    """Yield each training that fails, with the reason."""
    saved = {name: len(read_epochs(records / name)) for name in order}
    missing = [name for name in order if saved[name] < training.epochs]
    labels = [f"{order[name][0].name}: {order[name][0].cell.trial.label}" for name in missing]
    for index in progress.track(labels):
        name = missing[index]
        (arm, seed), folder, done = order[name], records / name, saved[name]
        if done and not has_checkpoints(arm.cell):
            progress.say("  Starting again, since a server's momentum cannot be saved.")
            shutil.rmtree(folder)
            done = 0
        elif done:
            progress.say(f"  Resuming after epoch {done}.")
        job = _job(bench, training, arm, seed, folder, done)
        with _reporting_epochs(folder, seed, done):
            failure = bench.launch(arm.cell.trial, job, folder / "logs", timeout).failure
        if failure:
            if failure.traceback:
                progress.say(failure.traceback.rstrip())
            progress.say(f"Failed: {failure.reason} (log: {failure.log or folder / 'logs'})")
            yield name, failure.reason


def _job(bench: Bench, training: Training, arm: Arm, seed: int, folder: Path, done: int) -> Job:
    job = bench.job(arm.cell.trial, "converge")
    if arm.cell.data == generated.NAME:
        job = replace(job, image_size=generated.IMAGE_SIZES[job.family])
    recipe = Recipe(
        momentum=training.momentum,
        weight_decay=training.weight_decay,
        last_scale=training.last_scale,
        initialisation=training.initialisation,
        seed=seed,
    )
    extra = {
        "schedule": training.schedule(arm.lr),
        "folder": str(folder),
        "done": done,
        "checkpoints": has_checkpoints(arm.cell),
    }
    return replace(job, recipe=recipe, extra=extra)


@contextmanager
def _reporting_epochs(folder: Path, seed: int, done: int) -> Iterator[None]:
    """One launch can take days, so its epochs are shown as they are saved."""
    ended = threading.Event()

    def report() -> None:
        seen, last_look = done, False
        while not last_look:
            last_look = ended.wait(POLL_SECONDS)
            for epoch in read_epochs(folder, after=seen):
                accuracy = global_metrics([rank["val"] for rank in epoch.ranks])["val_accuracy"]
                progress.say(f"  seed {seed}, epoch {epoch.epoch}: {accuracy:.1%}")
                seen = epoch.epoch

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        ended.set()
        reporter.join()
