"""`scalemark run`: launch every trial, saving each result as it comes."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from scalemark.catalog import runner_named
from scalemark.commands import progress
from scalemark.commands.request import Request, Resolved, joined, node_folder, resolve
from scalemark.errors import UsageError
from scalemark.launch.bench import Bench, open_bench
from scalemark.launch.causes import Failure
from scalemark.launch.link import NodeLost
from scalemark.launch.placement import place
from scalemark.machine import telemetry
from scalemark.machine.tenants import rivals
from scalemark.plan import planner
from scalemark.plan.cells import Cell, Row
from scalemark.plan.suite import Settings
from scalemark.store import folder as store
from scalemark.store.records import Launch, Manifest, Run
from scalemark_runners.protocol import RankResult, Timing


@dataclass(frozen=True)
class Sweep:
    folder: Path
    # None on the nodes that do not keep the results.
    run: Run | None
    interrupted: bool
    # Why the exit status is 1, if it is.
    complaints: list[str]


def plan_only(request: Request) -> tuple[Resolved, list[Row]]:
    """The plan, without starting or installing either framework, or waiting for other nodes."""
    resolved = resolve(request)
    machine = replace(resolved.machine, nodes=request.nodes.count)
    cells = planner.expand(resolved.settings, resolved.data, machine)
    with open_bench(machine, progress.say) as bench:
        bench.prepare_data(cells)
        return resolved, _rows(bench, cells)


def sweep(request: Request) -> Sweep:
    resolved = resolve(request)
    settings = resolved.settings
    with joined(request, resolved, command="run") as bench:
        cells = planner.expand(settings, resolved.data, bench.machine)
        if bench.leads and (request.out or request.resume):
            _check_folder(request, request.out)
        bench.prepare_data(cells)
        for notice in resolved.notices:
            progress.say(notice)
        bench.find_frameworks(cells, request.mxnet_python)
        manifest = Manifest(
            suite=resolved.suite.name,
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            device_type=settings.device_type,
            repeats=settings.repeats,
            rows=_rows(bench, cells),
            settings=json.loads(json.dumps(asdict(replace(settings, data=resolved.data)))),
            environment=bench.environment(),
            notices=resolved.notices,
        )
        folder = node_folder(request, resolved.suite.name)
        order = planner.launch_order(manifest.rows, settings.repeats)
        if not bench.leads:
            _launch_all(bench, settings, folder, [order[i] for i in bench.link.gather()[0]])
            return Sweep(folder, None, False, bench.link.gather()[0])
        with store.claimed(folder):
            _check_folder(request, folder)
            done = _begin(folder, manifest)
            missing = [i for i, (trial, n) in enumerate(order) if (trial.slug, n) not in done]
            interrupted = False
            try:
                bench.link.gather(missing)
                _launch_all(bench, settings, folder, [order[i] for i in missing])
            except KeyboardInterrupt:
                interrupted = True
            run = store.read_run(folder)
        complaints = _complaints(run, resolved, request.strict)
        if not interrupted:
            with suppress(NodeLost):
                bench.link.gather(complaints)
    return Sweep(folder, run, interrupted, complaints)


def _rows(bench: Bench, cells: list[Cell]) -> list[Row]:
    return [planner.row_for(cell, bench.machine, bench.train_samples(cell)) for cell in cells]


def _check_folder(request: Request, folder: Path | None) -> None:
    if folder is None:
        raise UsageError("--resume needs --out, the folder of the run to continue.")
    taken = any((folder / name).exists() for name in (store.MANIFEST, "scaling.csv"))
    if taken and not (request.resume and (folder / store.MANIFEST).exists()):
        raise UsageError(f"{folder} already holds a run. Pass --resume, or choose another --out.")


def _begin(folder: Path, manifest: Manifest) -> set[tuple[str, int]]:
    """Start a run or take one up again. Return the launches that it already has."""
    if not (folder / store.MANIFEST).exists():
        store.save_manifest(folder, manifest)
        return set()
    earlier = store.read_run(folder)
    if changes := earlier.manifest.differences(manifest):
        raise UsageError(
            f"cannot resume {folder}, because this is not the same run: {'; '.join(changes)}."
        )
    return {(launch.trial, launch.repeat) for launch in earlier.launches if launch.status == "ok"}


def _launch_all(
    bench: Bench, settings: Settings, folder: Path, missing: list[tuple[Cell, int]]
) -> None:
    failed: set[Cell] = set()
    for index in progress.track([trial.label for trial, _ in missing]):
        trial, repeat = missing[index]
        # One failure has decided the cell. Its other repeats would only spend their time limit.
        if trial in failed:
            continue
        launch = measure(bench, settings, trial, repeat, folder)
        if bench.leads:
            store.save_launch(folder, launch)
        if launch.status != "ok":
            failed.add(trial)
            progress.say(f"Failed: {launch.reason} (log: {folder / launch.log})")


def measure(bench: Bench, settings: Settings, trial: Cell, repeat: int, folder: Path) -> Launch:
    timing = Timing(settings.steps, settings.min_seconds, settings.warmup, settings.max_warmup)
    job = replace(bench.job(trial, "measure"), timing=timing)
    logs = folder / "logs" / f"{trial.slug}_r{repeat}"
    warnings = rivals(bench.machine, trial.devices // trial.nodes)
    for warning in warnings:
        progress.say(f"Warning: {warning}")
    # This node's GPUs alone would give a wrong total for a cell that spans several.
    watched = place(trial, bench.machine).gpu_uuids if trial.nodes == 1 else []
    start = time.monotonic()
    with telemetry.sampling(watched) as readings:
        outcome = bench.launch(trial, job, logs, settings.timeout)
    ranks = sorted((RankResult(**result) for result in outcome.results), key=lambda r: r.rank)
    seconds = round(time.monotonic() - start, 3)
    launch = Launch(trial.slug, repeat, "ok", ranks, wall_seconds=seconds, warnings=warnings)
    failure = outcome.failure or unsound(trial, ranks)
    if failure is None:
        window = ranks[0].opened_at or 0, launch.seconds
        return replace(launch, telemetry=telemetry.summarise(readings, *window))
    if failure.traceback:
        progress.say(failure.traceback.rstrip())
    log = str((failure.log or logs).relative_to(folder))
    return replace(launch, status="failed", reason=failure.reason, log=log)


def unsound(trial: Cell, ranks: list[RankResult]) -> Failure | None:
    """Training that went wrong has no speed worth printing."""
    for rank in ranks:
        if rank.loss is None:
            return Failure(f"rank-{rank.rank}", "the loss is not finite")
    synchronous = runner_named(trial.runner).strategy != "dist_async"
    if synchronous and len({digest for rank in ranks for digest in rank.digests}) > 1:
        return Failure("", "the replicas ended with different parameters")
    return None


def _complaints(run: Run, resolved: Resolved, strict: bool) -> list[str]:
    rows = run.manifest.rows
    failed_trials = {launch.trial for launch in run.launches if launch.status != "ok"}
    failed = sum(row.status == "failed" or row.trial in failed_trials for row in rows)
    complaints = [f"{failed} of {len(rows)} cells failed."] if failed else []
    return complaints + (resolved.shortfalls(rows) if strict else [])
