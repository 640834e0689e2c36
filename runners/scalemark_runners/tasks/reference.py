"""Write down the reference's steps for `verify`. Extra: `folder`, `shards` and `rates`."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from scalemark_runners import pulse
from scalemark_runners.protocol import Job
from scalemark_runners.pytorch.reference import train


def run(job: Job) -> None:
    for step, arrays in enumerate(train(job, job.extra["shards"], job.extra["rates"])):
        pulse.beat()
        for name, array in arrays.items():
            np.save(Path(job.extra["folder"]) / f"{name}-{step}.npy", array)
