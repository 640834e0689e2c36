"""`scalemark verify`: hold every runner's training against one plain reference."""

from __future__ import annotations

import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from scalemark.analysis.equivalence import (
    ASYNC_NOTE,
    KNOWN_DIFFERENCES,
    TOLERANCE,
    Judgement,
    judge,
)
from scalemark.catalog import RUNNERS, runner_named, workload_named
from scalemark.commands import progress
from scalemark.commands.request import Request, Resolved, joined, node_folder, resolve
from scalemark.errors import UsageError
from scalemark.launch.bench import Bench
from scalemark.launch.processes import Outcome
from scalemark.plan import planner
from scalemark.plan.cells import Cell, Row
from scalemark_runners.protocol import FORMAT_VERSION, Job, Recipe, write_json

# MXNet holds hyper-parameters as float32, in which these are exact. The rate changes twice.
RATES = [2**-7, 2**-7, 2**-8, 2**-6]
RECIPE = Recipe(tuple(enumerate(RATES)), momentum=0.875, weight_decay=2**-13, last_scale=0.125)
UPDATES_PER_EPOCH = len(RATES) // 2
IMAGE_SIZES = {"cifar10": 32, "imagenet": 64}
PER_DEVICE_BATCH = 4

KNOB_WORKLOAD = "resnet8-cifar10"
# Settings that should change the speed and nothing else.
KNOBS: list[tuple[str, dict[str, Any]]] = [
    ("torch-ddp", {"accumulate": (2,), "bucket_mb": (0.05,)}),
    ("torch-ddp", {"stock": (True,)}),
    ("mxnet-device", {"accumulate": (2,), "update_on_kvstore": (False,)}),
    ("mxnet-device", {"stock": (True,)}),
    ("mxnet-dist-sync", {"accumulate": (2,), "servers": (2,)}),
    ("mxnet-dist-sync", {"update_on_kvstore": (False,)}),
    ("mxnet-dist-device-sync", {"devices_per_worker": (2,)}),
]


def verify(request: Request, knobs: bool) -> tuple[dict[str, Any], list[str]]:
    """The findings, and why the exit status is 1 if it is."""
    defaults = {
        "runners": list(RUNNERS),
        "devices": 4 if request.flags.get("oversubscribe") else 2,
        "per_device_batch": PER_DEVICE_BATCH,
        "repeats": 1,
    }
    resolved = resolve(replace(request, flags={**defaults, **request.flags, "scaling": "weak"}))
    if "custom" in resolved.data.values():
        raise UsageError("verify needs a network that both frameworks have, not FILE.py:FUNCTION.")
    with joined(request, resolved, command="verify", knobs=knobs) as bench:
        cells = _cells(replace(resolved, machine=bench.machine), knobs)
        reference = replace(cells[0], runner="torch-ddp", devices=1, nodes=1, stock=False)
        out = request.out and node_folder(request, "verify")
        bench.find_frameworks([reference, *cells], request.mxnet_python)
        rows = [_row(cell, bench) for cell in cells]
        judged = _run_trials(bench, rows, resolved, out)
    checks = [_check(row, judged) for row in rows]
    ran_async = any(row.trial and not _is_synchronous(row.cell.trial) for row in rows)
    findings = {
        "format_version": FORMAT_VERSION,
        "device_type": resolved.machine.device_type,
        "checks": checks,
        "notes": [ASYNC_NOTE] * ran_async + list(KNOWN_DIFFERENCES),
    }
    if out:
        out.mkdir(parents=True, exist_ok=True)
        write_json(out / "verify.json", findings, indent=1)
    statuses = [check["status"] for check in checks]
    complaints = [f"{statuses.count('failed')} checks failed."] if "failed" in statuses else []
    if set(statuses) == {"skipped"}:
        complaints.append("Nothing could be checked here, so nothing is proven.")
    return findings, complaints + (resolved.shortfalls(rows) if request.strict else [])


def _cells(resolved: Resolved, knobs: bool) -> list[Cell]:
    settings = resolved.settings
    variants = [settings] + [
        replace(settings, workloads=(KNOB_WORKLOAD,), runners=(runner,), devices=(2,), **values)
        for runner, values in KNOBS
        if knobs and runner in settings.runners
    ]
    data = dict.fromkeys((*settings.workloads, KNOB_WORKLOAD), "synthetic")
    return [
        replace(cell, precision="fp64")
        for variant in variants
        for cell in planner.expand(variant, data, resolved.machine)
    ]


def _row(cell: Cell, bench: Bench) -> Row:
    row = planner.row_for(cell, bench.machine, None)
    pytorch = bench.machine.frameworks.get("pytorch")
    if row.trial and pytorch and pytorch.problem:
        return Row(cell, None, "skipped", f"the reference cannot run: {pytorch.problem}", True)
    if (
        row.trial
        and RUNNERS[cell.runner].framework == "gluon"
        and cell.global_batch.bit_count() > 1
    ):
        reason = (
            f"MXNet holds 1/{cell.global_batch} as float32, so use a power of two for the batch"
        )
        return Row(cell, None, "skipped", reason)
    return row


def _is_synchronous(trial: Cell) -> bool:
    return runner_named(trial.runner).strategy != "dist_async"


def _run_trials(
    bench: Bench, rows: list[Row], resolved: Resolved, out: Path | None
) -> dict[str | None, Judgement]:
    def reference_key(trial: Cell) -> tuple[str, int]:
        return trial.workload, trial.global_batch

    order = [trial for trial, _ in planner.launch_order(rows, resolved.settings.repeats)]
    # Grouped, so that only one reference is on disk at a time. ResNet-50's takes 1.8 GB.
    order.sort(key=reference_key)
    logs = out / "logs" / "verify" if out else Path(tempfile.mkdtemp(prefix="scalemark-verify-"))
    judged: dict[str | None, Judgement] = {}
    case = None
    for index in progress.track([replace(trial, precision="fp32").label for trial in order]):
        trial = order[index]
        if index == 0 or reference_key(trial) != reference_key(order[index - 1]):
            case = _Case(bench, trial, logs, resolved.settings.timeout)
        assert case is not None
        # With repeats, one failure stands: a check that fails only sometimes has found a race.
        if trial.slug not in judged or judged[trial.slug].status == "ok":
            judged[trial.slug] = case.check(trial)
    if not out and all(judgement.status == "ok" for judgement in judged.values()):
        shutil.rmtree(logs)
    return judged


class _Case:
    """Generated data, and the reference's steps on it, for one workload and global batch."""

    def __init__(self, bench: Bench, trial: Cell, logs: Path, timeout: float) -> None:
        self._bench, self._logs, self._timeout = bench, logs, timeout
        family = workload_named(trial.workload).family
        folder = bench.scratch / "case"
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "train").mkdir(parents=True)
        self._samples = UPDATES_PER_EPOCH * trial.global_batch
        size = IMAGE_SIZES[family.name]
        generator = np.random.default_rng(0)
        images = generator.integers(0, 256, (self._samples, size, size, 3), dtype=np.uint8)
        np.save(folder / "train/images.npy", images)
        np.save(folder / "train/labels.npy", generator.integers(0, family.classes, self._samples))
        shards = trial.devices * trial.accumulate
        self._settings: dict[str, Any] = {
            "image_size": size,
            "data_kind": "arrays",
            "data_folder": str(folder),
            "recipe": RECIPE,
            "extra": {"folder": str(folder), "rates": RATES, "shards": shards},
        }
        plain = Cell(
            trial.workload, "torch-baseline", "", "cpu", 1, trial.per_device_batch, 0, "fp64"
        )
        # Every node works out its own, and all must have one before any goes on.
        outcome = bench.launch_here(*self._launch(plain, "reference"))
        self._failure = max(bench.link.gather(_failure_of(outcome)))

    def _launch(self, cell: Cell, task: str) -> tuple[Cell, Job, Path, float]:
        job = replace(self._bench.job(cell, task), **self._settings)
        return cell, job, self._logs / f"{task}_{cell.slug}", self._timeout

    def check(self, trial: Cell) -> Judgement:
        if self._failure:
            return Judgement("failed", f"the reference failed: {self._failure}")
        outcome = self._bench.launch(*self._launch(trial, "verify"))
        if outcome.failure:
            return Judgement("failed", _failure_of(outcome))
        return judge(outcome.results, self._samples, _is_synchronous(trial))


def _failure_of(outcome: Outcome) -> str:
    failure = outcome.failure
    return f"{failure.reason} (log: {failure.log})" if failure else ""


def _check(row: Row, judged: dict[str | None, Judgement]) -> dict[str, Any]:
    cell = row.cell
    return {
        "workload": cell.workload,
        "runner": cell.runner,
        "devices": cell.devices,
        "settings": replace(cell, precision="fp32").knobs,
        "baseline": cell.devices == 1,
        "tolerance": TOLERANCE,
        **asdict(judged.get(row.trial, Judgement(row.status, row.reason))),
    }
