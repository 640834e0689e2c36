"""Open the data that the manager prepared. Batches are uint8, NHWC and RGB."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Protocol

import numpy as np

from scalemark_runners.data.sharding import Pick
from scalemark_runners.protocol import Job

HostBatch = tuple[np.ndarray, np.ndarray]

# Mean and standard deviation of red, green and blue, on a scale of 0 to 1.
CHANNEL_STATISTICS = {
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}


class Source(Protocol):
    count: int
    prefetch: int

    def batches(self, picks: Iterable[Pick]) -> Generator[HostBatch, None, None]:
        """A batch's memory may be reused as soon as the next is asked for."""

    def sample(self, index: int) -> tuple[np.ndarray, int]:
        """One whole image and its label, for a framework's own per-sample transforms."""


def open_source(job: Job, split: str) -> Source:
    folder = Path(job.data_folder) / split
    if job.data_kind == "arrays":
        from scalemark_runners.data.arrays import ArraySource

        return ArraySource(folder, job.recipe.seed)
    from scalemark_runners.data.files import FileSource

    return FileSource(folder, job)


def synthetic_batch(job: Job) -> HostBatch:
    generator = np.random.default_rng([job.recipe.seed, job.rank])
    size = job.per_device_batch * len(job.device_ids)
    images = generator.integers(0, 256, (size, job.image_size, job.image_size, 3), dtype=np.uint8)
    return images, generator.integers(0, job.classes, size)


def normalisation(job: Job) -> tuple[np.ndarray, np.ndarray]:
    """(scale, shift), such that pixels * scale + shift is normalised.

    Each is a whole image, because broadcasting over three channels does not vectorise.
    """
    mean, deviation = (np.array(values) for values in CHANNEL_STATISTICS[job.family])
    dtype = np.float64 if job.precision == "fp64" else np.float32
    tiles = (1, job.image_size, job.image_size, 1)
    scale, shift = 1 / (255 * deviation), -mean / deviation
    return np.tile(scale, tiles).astype(dtype), np.tile(shift, tiles).astype(dtype)
