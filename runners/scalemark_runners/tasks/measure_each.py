"""Time several networks or batches, one after another, in the same processes."""

from __future__ import annotations

from dataclasses import replace

from scalemark_runners import threads
from scalemark_runners.interface import open_backend
from scalemark_runners.protocol import Job
from scalemark_runners.protocol.tasks import MeasureEach, RankResult
from scalemark_runners.tasks.measure import measure


def run(job: Job, task: MeasureEach) -> list[RankResult]:
    backend = open_backend(job)
    results = []
    for model, batch in task.trials:
        own = replace(backend.job, model=model, per_device_batch=batch)
        backend.reseed(own.recipe.seed)
        results.append(measure(backend, own, task.timing))
        backend.free_memory()
        threads.reset_peak_resident()
    return results
