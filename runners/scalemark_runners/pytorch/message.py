"""A buffer of float32 on this rank's device, to be summed over the ranks."""

from __future__ import annotations

import torch
import torch.distributed as dist

from scalemark_runners.protocol import Job
from scalemark_runners.pytorch.tuning import first_device


class Message:
    def __init__(self, job: Job, size_bytes: int, value: float) -> None:
        self._values = torch.full(
            (size_bytes // 4,), value, dtype=torch.float32, device=first_device(job)
        )

    def all_reduce(self) -> None:
        dist.all_reduce(self._values)

    def is_all(self, value: float) -> bool:
        return bool((self._values == value).all())
