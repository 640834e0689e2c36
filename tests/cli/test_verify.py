import json

import pytest

from scalemark.analysis.equivalence import judge

SMALL = ("--workload", "resnet8-cifar10")


def checks(scalemark, *arguments, status):
    done = scalemark("verify", "--device-type", "cpu", "--json", *arguments, status=status)
    return json.loads(done.stdout)["checks"]


def test_every_runner_does_the_same_training_as_the_reference(scalemark):
    found = checks(scalemark, *SMALL, "--knobs", "--oversubscribe", "--devices", "2", status=0)
    skipped = {check["runner"] for check in found if check["status"] == "skipped"}
    assert skipped == {"torch-dp", "mxnet-nccl"}
    ran = [check for check in found if check["runner"] not in skipped]
    assert len(ran) == 6 * 2 + 7
    assert all(check["status"] == "ok" and check["error"] <= 1e-9 for check in ran)


@pytest.mark.parametrize(
    ("runner", "bug", "named"),
    [
        pytest.param(
            "mxnet-device",
            ("gluon/trainer.py", "job.global_batch // self._pushes", "job.per_device_batch"),
            "gradients",
            id="gradients summed instead of averaged",
        ),
        pytest.param(
            "torch-ddp",
            ("pytorch/trainer.py", "self._forward(inputs)", "self._model(inputs)"),
            "replicas",
            id="DDP wrapper bypassed",
        ),
        pytest.param(
            "torch-ddp",
            ("data/sharding.py", "by_rank[job.rank]", "by_rank[0]"),
            "shards",
            id="every rank on the same shard",
        ),
    ],
)
def test_a_planted_bug_fails_and_is_named(scalemark, runner, bug, named):
    scalemark.plant(*bug)
    (check,) = checks(scalemark, *SMALL, "--runner", runner, "--devices", "2,", status=1)
    assert check["status"] == "failed"
    assert named in check["failed_checks"]
    assert f"{named}: " in check["reason"]


def test_a_rate_change_that_misses_the_parameter_server_fails_at_that_step(scalemark):
    scalemark.plant("gluon/trainer.py", "optimizer.lr_scheduler =", "self._rate, self._count = _ =")
    scalemark.plant("gluon/trainer.py", "per_update=self._pushes)", "per_update=1), 0")
    step = "self._trainer.step(self._update_batch)"
    by_hand = "self._count += 1; self._trainer.set_learning_rate(self._rate(self._count))"
    scalemark.plant("gluon/trainer.py", step, f"{by_hand}; {step}")
    runners = ("--runner", "mxnet-device", "--runner", "mxnet-dist-sync")
    in_process, served = checks(scalemark, *SMALL, *runners, "--devices", "2,", status=1)
    assert in_process["status"] == "ok"
    assert "at step 3" in served["reason"].partition("weights: ")[2]


def test_resnet50_v1_in_place_of_v1b_is_another_network(scalemark):
    scalemark.plant("gluon/models.py", "resnet50_v1b(", "resnet50_v1(")
    arguments = ("--workload", "resnet50-imagenet", "--runner", "mxnet-device", "--devices", "1")
    (check,) = checks(scalemark, *arguments, "--per-device-batch", "2", status=1)
    assert check["failed_checks"] == ["network"]


def test_checking_nothing_is_not_a_pass(scalemark):
    found = checks(scalemark, *SMALL, "--runner", "torch-dp", status=1)
    assert {check["status"] for check in found} == {"skipped"}


def rank(shards, error=0.0):
    errors = [dict.fromkeys(("logits", "loss", "gradients", "weights"), error)]
    return {"same_network": True, "shards": shards, "errors": errors, "digests": ["a"]}


@pytest.mark.parametrize(
    ("ranks", "reason"),
    [
        ([rank([[0], [1]]), rank([[1], [0]])], ""),
        ([rank([[0], [0]]), rank([[1], [1]])], "shards: they are the same in every epoch"),
        ([rank([[0], [1]])], "shards: they do not cover the data"),
        ([rank([[0], [1]]), rank([[1], [0]], float("nan"))], "logits: off by inf at step 1"),
    ],
)
def test_the_judgement_names_the_first_thing_wrong(ranks, reason):
    assert judge(ranks, 2, synchronous=True).reason.split("; ")[0] == reason


@pytest.mark.gpu
def test_gpu_runners_match_the_reference_on_a_shared_card(scalemark):
    runners = ("--runner", "torch-ddp", "--runner", "torch-dp")
    options = ("--device-type", "cuda", "--devices", "2", "--oversubscribe", "--json")
    found = json.loads(scalemark("verify", *SMALL, *runners, *options).stdout)["checks"]
    assert [check["status"] for check in found] == ["ok"] * 4
