"""MXNet has an interpreter of its own, so each test sends its code there."""

import json
from dataclasses import replace

import pytest

from scalemark_runners.protocol import Job
from tests.runners.resident import assert_feeds_agree, run_python

CPU = Job("measure", "gluon", depth=8)
PRELUDE = """
import json
from dataclasses import replace
import mxnet as mx, numpy as np
from scalemark_runners.gluon import models, tuning
from scalemark_runners.gluon.backend import Backend
from scalemark_runners.gluon.feed import Mover
from scalemark_runners.protocol import Job
job = Job("measure", "gluon", depth=8)
"""


@pytest.fixture
def answer(mxnet):
    """The value that the code leaves in `answer`."""

    def run(code):
        output = run_python(mxnet, CPU, "-c", f"{PRELUDE}{code}\nprint(json.dumps(answer))")
        return json.loads(output.splitlines()[-1])

    return run


def test_networks_have_the_published_parameter_counts(answer):
    assert answer("""
jobs = replace(job, depth=110), replace(job, family="imagenet", classes=1000, image_size=224)
answer = [sum(p.data().size for p in models.trainable(models.build(j)).values()) for j in jobs]
""") == [1_730_714, 25_557_032]


def test_tuning_follows_device_precision_and_stock(answer):
    assert answer("""
gpus = replace(job, device_type="cuda", device_ids=(2, 3), strategy="device")
half = replace(gpus, precision="fp16")
backend = Backend(job)
answer = {
    "contexts": list(map(str, tuning.contexts(gpus))),
    "weights": [tuning.dtype(j) for j in (half, replace(gpus, precision="fp64"))],
    "on_store": [tuning.update_on_kvstore(j) for j in (gpus, half)],
    "hybridized": [
        backend.trainer(j).effective()["hybridized"] for j in (job, replace(job, stock=True))
    ],
}
""") == {
        "contexts": ["gpu(2)", "gpu(3)"],
        "weights": ["float32", "float64"],
        "on_store": [None, False],
        "hybridized": [True, False],
    }


def test_fp16_casts_the_graph_and_scales_each_sample_as_pytorch_does(answer):
    # A CPU has no float16 convolution, so the graph is only inspected.
    assert answer("""
job = replace(job, precision="fp16", per_device_batch=128)
trainer = Backend(job).trainer(job)
graph = trainer._net(mx.sym.var("data"))
answer = [
    any("amp_cast" in name for name in graph.get_internals().list_outputs()),
    trainer.weights()[0].dtype.name,
    float(trainer._scaled([mx.nd.ones(1)])[0].asscalar()),
]
""") == [True, "float32", 2**16 / 128]


def test_a_pinned_buffer_is_reused_only_once_it_has_been_copied(answer):
    assert answer("""
mover, buffers, copies = Mover(job), [], []
for value in range(5):
    buffers.append(mover._pin(np.full((64, 32, 32, 3), value, np.uint8), mx.cpu()))
    copies.append(buffers[-1].copyto(mx.cpu()))
answer = [len(set(map(id, buffers))), [np.unique(c.asnumpy()).tolist() for c in copies]]
""") == [1, [[0], [1], [2], [3], [4]]]


def test_the_resident_feed_gives_the_host_feeds_batches(mxnet, tmp_path):
    assert_feeds_agree(mxnet, replace(CPU, strategy="device", device_ids=(0, 1)), tmp_path)
