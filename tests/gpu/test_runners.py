"""Every CUDA path that one card can run, in real workers."""

import functools
import math
from dataclasses import replace

import pytest

from scalemark.commands.sweep import unsound
from scalemark.launch.bench import open_bench
from scalemark.machine import frameworks, mxnet_env
from scalemark.machine.survey import survey
from scalemark.plan.cells import Cell
from scalemark.plan.support import obstacle
from scalemark_runners.protocol import Job, RankResult, Recipe, Timing
from tests.runners.resident import assert_feeds_agree

pytestmark = pytest.mark.gpu

BATCH, STEPS = 32, 30
# Synthetic data is one batch, over and over, so a working step drives the loss down.
RECIPE = Recipe(rates=((0, 0.05),))
GUESSING = math.log(10)
# Before it is timed, a captured step has run 11 times eagerly and twice as a graph.
CAPTURE_STEPS = 13


@pytest.fixture(scope="module")
def bench():
    machine = survey("cuda")
    cards = machine.gpus.gpus[:1]
    # Never built here: that is a download of gigabytes, and a GPU node may have no network.
    mxnet = mxnet_env.find("cuda")
    absent = "MXNet's CUDA build is not set up. Run `scalemark setup-mxnet --device-type cuda`."
    located = {
        "pytorch": frameworks.locate("pytorch", "cuda", None, print),
        "gluon": frameworks.Framework(mxnet, problem="" if mxnet else absent),
    }
    found = {name: frameworks.probe(name, each, "cuda", cards) for name, each in located.items()}
    assert not found["pytorch"].problem
    machine = replace(machine, gpus=replace(machine.gpus, gpus=cards), frameworks=found)
    with open_bench(machine, print) as opened:
        yield opened


@pytest.fixture(scope="module")
def train(bench, tmp_path_factory):
    """Launch a runner on the one card. Unless `bare`, even one device gets its wrapper or store."""

    @functools.cache
    def launch(runner, devices=1, *, bare=False, **knobs):
        if "dist" in runner:
            knobs |= {"servers": 1, "devices_per_worker": 1}
        cell = Cell("resnet8-cifar10", runner, "weak", "cuda", devices, BATCH, BATCH * devices)
        cell = replace(cell, oversubscribed=devices > 1, **knobs)
        if blocked := obstacle(cell, bench.machine):
            pytest.skip(blocked.reason)
        cell = cell.trial if bare else cell
        timing = Timing(STEPS, warmup=2 + (0 if cell.cuda_graphs else CAPTURE_STEPS))
        job = replace(bench.job(cell, "measure"), timing=timing, recipe=RECIPE)
        outcome = bench.launch(cell, job, tmp_path_factory.mktemp("logs"), 120)
        assert outcome.failure is None
        ranks = [RankResult(**result) for result in outcome.results]
        assert unsound(cell, ranks) is None
        assert sum(rank.samples for rank in ranks) == STEPS * BATCH * devices
        for rank in ranks:
            assert rank.loss < 0.98 * GUESSING
            assert len(rank.step_seconds) == STEPS
            assert 0 < sum(rank.step_seconds) <= 1.05 * rank.seconds
        return ranks

    return launch


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
def test_pytorch_trains_in_each_precision(train, precision):
    (rank,) = train("torch-ddp", bare=True, precision=precision)
    mode = "tf32" if precision == "tf32" else "ieee"
    assert rank.effective["convolution_precision"] == rank.effective["matmul_precision"] == mode
    assert rank.effective["channels_last"] == (precision != "fp32")
    assert rank.effective["fused_sgd"] and rank.effective["cudnn_autotune"]
    assert rank.peak_memory_mb > 0


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_captured_step_trains_as_far_as_an_eager_one(train, precision):
    (eager,) = train("torch-ddp", bare=True, precision=precision)
    (captured,) = train("torch-ddp", bare=True, precision=precision, cuda_graphs=True)
    assert captured.compile_seconds > 0
    assert captured.loss == pytest.approx(eager.loss, rel=0.05)


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_ddp_over_nccl_trains_as_the_bare_model_does(train, cuda_graphs):
    (bare,) = train("torch-ddp", bare=True, precision="fp32")
    (rank,) = train("torch-ddp", cuda_graphs=cuda_graphs)
    assert rank.effective["wrapper"] == "DistributedDataParallel"
    assert rank.effective["collectives"] == "nccl"
    assert rank.loss == pytest.approx(bare.loss, rel=0.05)


def test_two_ddp_ranks_share_a_card_over_gloo(train):
    ranks = train("torch-ddp", 2, precision="fp16")
    assert [rank.effective["collectives"] for rank in ranks] == ["gloo", "gloo"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_two_data_parallel_replicas_share_a_card(train, precision):
    (rank,) = train("torch-dp", 2, precision=precision)
    assert rank.effective["wrapper"] == "DataParallel"


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_mxnet_trains_in_each_precision(train, precision):
    (rank,) = train("mxnet-device", bare=True, precision=precision)
    assert rank.effective["contexts"] == ["gpu(0)"]
    assert rank.effective["hybridized"]


def test_two_mxnet_workers_share_a_card(train):
    ranks = train("mxnet-dist-sync", 2)
    assert [rank.effective["workers"] for rank in ranks] == [2, 2]


@pytest.mark.parametrize("name", ["pytorch", "gluon"])
def test_the_resident_feed_gives_the_host_feeds_batches(bench, tmp_path, name):
    framework = bench.machine.frameworks[name]
    if framework.problem:
        pytest.skip(framework.problem)
    job = Job("measure", name, device_type="cuda")
    assert_feeds_agree(framework.interpreter, job, tmp_path, [bench.machine.gpus.gpus[0].uuid])
