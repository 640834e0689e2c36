"""Move batches to PyTorch's device."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

from scalemark_runners.data import arrays
from scalemark_runners.data.feeds import Feed
from scalemark_runners.data.sharding import Pick
from scalemark_runners.data.sources import CHANNEL_STATISTICS, Source, normalisation
from scalemark_runners.protocol import Job
from scalemark_runners.pytorch import tuning

Batch = tuple[torch.Tensor, torch.Tensor]

# DataLoader's default, for each of its workers.
PREFETCH_FACTOR = 2


class Mover:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._device = tuning.first_device(job)
        self._format = tuning.memory_format(job)
        self._scale, self._shift = (
            torch.from_numpy(array).to(self._device) for array in normalisation(job)
        )
        self._copies = torch.cuda.Stream(self._device) if job.device_type == "cuda" else None

    def _send(self, array: np.ndarray) -> torch.Tensor:
        """From pinned memory on a stream of its own, so the copy overlaps the step before."""
        tensor = torch.from_numpy(array)
        if self._copies is None:
            return tensor
        compute = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._copies):
            tensor = tensor.pin_memory().to(self._device, non_blocking=True)
        compute.wait_stream(self._copies)
        tensor.record_stream(compute)
        return tensor

    def _normalise(self, pixels: torch.Tensor) -> torch.Tensor:
        images = pixels.to(self._scale.dtype)
        torch.addcmul(self._shift, images, self._scale, out=images)
        return images.permute(0, 3, 1, 2).contiguous(memory_format=self._format)

    def upload(self, images: np.ndarray, labels: np.ndarray) -> Batch:
        return self._normalise(self._send(images)), self._send(labels.astype(np.int64))

    def keep(self, pixels: np.ndarray, table: np.ndarray) -> None:
        self._pixels = torch.from_numpy(pixels).to(self._device)
        self._table = torch.from_numpy(table).to(self._device)

    def gather(self, rows: np.ndarray) -> Batch:
        first, variant, labels = self._send(np.ascontiguousarray(rows.T, np.int64))
        return self._normalise(self._pixels[self._table[variant] + first.view(-1, 1, 1)]), labels

    def stock(self, source: Source) -> Feed:
        return loader_feed(_Transformed(source, self._job), source.count, self._job, pinned=False)


class _Transformed(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, source: Source, job: Job) -> None:
        from torchvision import transforms

        self._source = source
        small = job.data_kind == "arrays"
        self._transform = transforms.Compose(
            [
                transforms.ToPILImage(),
                transforms.RandomCrop(job.image_size, arrays.PAD)
                if small
                else transforms.RandomResizedCrop(job.image_size),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(*CHANNEL_STATISTICS[job.family]),
            ]
        )

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image, label = self._source.sample(index)
        return self._transform(image), label


def loader_feed(dataset: Any, count: int, job: Job, *, pinned: bool) -> Feed:
    """An ordinary DataLoader, taking the samples that sharding picks."""
    device = tuning.first_device(job)

    def batches(picks: Iterable[Pick]) -> Generator[Any, None, None]:
        loader = DataLoader(
            dataset,
            batch_sampler=(pick.indices.tolist() for pick in picks),
            num_workers=job.loader_workers,
            pin_memory=pinned,
            multiprocessing_context="fork" if job.loader_workers else None,
        )
        for batch in loader:
            yield tree_map_only(torch.Tensor, lambda t: t.to(device, non_blocking=pinned), batch)

    return Feed(count, PREFETCH_FACTOR * job.loader_workers, batches)
