"""What test_dict_workloads.py does in its processes."""

import itertools

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from scalemark_runners import loop, metrics
from scalemark_runners.data.sharding import evaluation_picks
from scalemark_runners.pytorch.backend import PytorchBackend


def training(job, checkpoint=None):
    """The weights after four updates. With a checkpoint, a new trainer takes the last two."""
    backend = PytorchBackend(job)
    trainer, steps = backend.trainer(job), loop.training_steps(backend.feed(job), job)
    for number, batches in enumerate(itertools.islice(steps, 4)):
        if checkpoint and number == 2:
            trainer.save(checkpoint)
            backend.barrier()
            trainer = backend.trainer(job, number)
            trainer.load(checkpoint)
        trainer.step(batches)
    val = backend.feed(job, "val")
    counts = metrics.count(trainer.predict(val.batches(evaluation_picks(job, val.count))))
    weights = np.concatenate([array.ravel() for array in trainer.weights()])
    return {"weights": weights, "val_loss": counts.loss_sum, **trainer.effective()}


def exchanging(job):
    """The types that a step's collectives carry, and the weights after it."""
    carried = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "c10d":
                carried.update(str(t.dtype) for t in tree_leaves(args) if torch.is_tensor(t))
            return operator(*args, **(kwargs or {}))

    backend = PytorchBackend(job)
    trainer, steps = backend.trainer(job), loop.training_steps(backend.feed(job), job)
    with Watching():
        trainer.step(next(steps))
    return carried, np.concatenate([array.ravel() for array in trainer.weights()])


def capturing(job):
    backend = PytorchBackend(job)
    trainer, steps = backend.trainer(job), loop.training_steps(backend.feed(job), job)
    trainer.prepare(next(steps))
    trainer.step(next(steps))
