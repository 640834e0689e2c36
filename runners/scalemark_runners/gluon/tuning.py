"""The choices that depend on device and precision, kept apart so as to be tested without a GPU."""

from __future__ import annotations

import mxnet as mx

from scalemark_runners.protocol import Job


def contexts(job: Job) -> list[mx.Context]:
    make = mx.gpu if job.device_type == "cuda" else mx.cpu
    return [make(index) for index in job.device_ids]


def dtype(job: Job) -> str:
    """Mixed precision keeps float32 weights and inputs."""
    return "float64" if job.precision == "fp64" else "float32"


def first_loss_scale(job: Job) -> float:
    """PyTorch's 2**16 on a mean loss, as a power of two for Gluon's summed one.

    From MXNet's own 2**16, the first steps would overflow and be timed without their update.
    """
    return 2.0 ** (16 - (job.per_device_batch - 1).bit_length())


def update_on_kvstore(job: Job) -> bool | None:
    """None leaves it to Trainer. Loss scaling has to see the gradients before the update."""
    if job.strategy == "single":
        return None
    return False if job.precision == "fp16" else job.update_on_kvstore
