"""A CUDA graph: capture changes nothing, and replay runs no Python and reads the same memory."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from standin import cards

aten = torch.ops.aten
capturing = []


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def written_by(operator, args, kwargs):
    if operator is aten.native_batch_norm.default:
        # Its schema does not admit to updating the running statistics.
        return tensors_in(args[3:5])
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    written = (each.name for each in declared if each.alias_info and each.alias_info.is_write)
    return tensors_in([given.get(name) for name in written])


class Recorder(TorchDispatchMode):
    """It has to run the operators to learn their outputs, so it keeps what they overwrite."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is aten._local_scalar_dense.default:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.overwritten += [(t.data, t.data.clone()) for t in written_by(operator, args, kwargs)]
        result = operator(*args, **kwargs)
        if not operator.is_view and operator.namespace != "profiler":
            memory = tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs, result))
            self.calls.append((operator, *memory))
        return result


class Graph:
    calls = ()

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, captured in self.calls:
            result = operator(*args, **kwargs)
            if operator.namespace == "c10d":
                tree_leaves(result)[-1].wait()
                continue
            for place, value in zip(tensors_in(captured), tensors_in(result), strict=True):
                if place.data_ptr() != value.data_ptr():
                    place.copy_(value)


@contextmanager
def capture(graph, stream=None, capture_error_mode="global"):
    with cards.on_stream(stream or cards.Stream()), Recorder() as recorder:
        capturing.append(graph)
        try:
            yield
        finally:
            capturing.pop()
    for tensor, before in reversed(recorder.overwritten):
        tensor.copy_(before)
    graph.calls = recorder.calls


def install():
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, capture
    torch.cuda.is_current_stream_capturing = lambda: bool(capturing)
