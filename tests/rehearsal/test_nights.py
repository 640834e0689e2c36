"""The workflow's own command, night after night, behind both stand-ins."""

import csv
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from tests import planting
from tests.conftest import ROOT
from tests.rehearsal import cuda_shell
from tests.rehearsal.machines import MACHINES
from tests.rehearsal.workflow import nightly_step

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

SUITE = """
workloads = ["resnet8-cifar10"]
runners = {runners}
scaling = "weak"
per_device_batch = 2
repeats = 2
warmup = 1
steps = 2
"""
# The training is real. Its times are fixed, so that this machine's noise decides nothing.
FIXED_TIMES = """
really_timed = time_window
def time_window(backend, trainer, steps, count, **options):
    window = really_timed(backend, trainer, steps, count, **options)
    return Window(window.samples, 0.1 * count, [0.1] * count, window.opened_at)
"""


def with_cards(machine, count):
    return replace(machine, card_nodes=machine.card_nodes[:count])


class Runner:
    """A self-hosted runner: a home folder that lasts, and a workspace that each job cleans."""

    def __init__(self, folder, runners, **variables):
        self.home, self.workspace = folder / "home", folder / "workspace"
        self.night = self.workspace / "results/night"
        self.variables = {"NIGHTLY_SUITE": "tiny.toml", **variables}
        self.workers = planting.plant(ROOT / "runners", folder / "planted", "loop", FIXED_TIMES)
        command = self.workspace / ".venv/bin/scalemark"
        command.parent.mkdir(parents=True)
        command.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m scalemark "$@"\n')
        command.chmod(0o755)
        shutil.copy(ROOT / "Makefile", self.workspace)
        (self.workspace / "tiny.toml").write_text(SUITE.format(runners=json.dumps(runners)))

    def job(self, machine, event, outcome, **extra):
        """The job's summary."""
        shutil.rmtree(self.workspace / "results", ignore_errors=True)
        command, variables = nightly_step(event, **self.variables)
        variables |= cuda_shell.variables(machine, self.workers) | extra
        # An empty READY keeps make from building a .venv.
        variables |= {"HOME": str(self.home), "MAKEFLAGS": "READY=", "PATH": os.environ["PATH"]}
        done = subprocess.run(
            ["bash", "-e", "-c", command],
            cwd=self.workspace,
            env={"TORCH_STANDIN_QUICK": "1", **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert (done.returncode == 0) == (outcome == "passed"), done.stdout
        summary = (self.night / "summary.md").read_text()
        assert summary.startswith(f"# Nightly {outcome}"), done.stdout
        return summary

    def measured(self):
        with (self.night / "scaling.csv").open() as file:
            rows = [row for row in csv.DictReader(file) if row["status"] == "ok"]
        assert {row["device_type"] for row in rows} == {"cuda"}
        return [(row["runner"], int(row["devices"])) for row in rows]


# torch-dp needs one process for eight cards. MXNet has no stand-in, so only the H100 is given it.
@pytest.mark.parametrize(
    ("name", "cards", "runners", "asked", "counts", "left_out"),
    [
        ("dgx-a100", 1, ["torch-ddp"], "", [1], "needs 2 GPUs; this machine has 1"),
        ("dgx-a100", 4, ["torch-dp"], "", [1, 2, 4], "needs 8 GPUs; this machine has 4"),
        ("dgx-a100", 8, ["torch-dp"], "", [1, 2, 4, 8], None),
        ("dgx-h100", 8, ["torch-ddp", "mxnet-device"], "2", [1, 2], "no code for Stand-in H100"),
    ],
    ids=["one", "four", "eight", "h100"],
)
def test_the_second_night_passes_unless_a_card_or_the_state_is_lost(
    tmp_path, name, cards, runners, asked, counts, left_out
):
    machine = with_cards(MACHINES[name], cards)
    runner = Runner(tmp_path, runners, NIGHTLY_GPUS=asked)
    runner.job(machine, "workflow_dispatch", "passed")

    second = runner.job(machine, "schedule", "passed")
    assert runner.measured() == [(runners[0], count) for count in counts]
    (compared,) = json.loads((runner.night / "compare.json").read_text()).values()
    assert compared["judged"] == len(counts)
    assert left_out in second if left_out else "Left out" not in second

    assert "lost 1 GPU" in runner.job(with_cards(machine, cards - 1), "schedule", "failed")

    shutil.rmtree(runner.home / ".local/state")
    assert "no baseline" in runner.job(machine, "schedule", "failed")


def test_a_card_that_pytorch_cannot_use_fails_even_the_first_night(tmp_path):
    runner, machine = Runner(tmp_path, ["torch-ddp"]), with_cards(MACHINES["dgx-h100"], 1)
    summary = runner.job(machine, "workflow_dispatch", "failed", TORCH_STANDIN_CAPABILITY="8.0")
    assert "PyTorch cannot use the GPUs" in summary
