"""A task for either framework's worker: the arrays that are still alive after a trial."""

import gc
import sys

from scalemark_runners.interface import open_backend
from scalemark_runners.protocol.tasks import Timing
from scalemark_runners.tasks.measure import measure


def count_arrays():
    torch, mxnet = sys.modules.get("torch"), sys.modules.get("mxnet")
    array = torch.Tensor if torch else mxnet.nd.NDArray
    return sum(issubclass(type(each), array) for each in gc.get_objects())


def run(job, task):
    backend = open_backend(job)
    before = count_arrays()
    measure(backend, backend.job, Timing(steps=2, warmup=1))
    backend.free_memory()
    return count_arrays() - before
