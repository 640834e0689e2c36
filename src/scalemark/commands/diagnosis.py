"""`scalemark diagnose`: launch the experiments on one cell, and try the advice if asked."""

from __future__ import annotations

import itertools
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from scalemark.analysis import statistics
from scalemark.analysis.advice import Advice, advise
from scalemark.analysis.verdict import Diagnosis
from scalemark.analysis.verdict import diagnose as analyse
from scalemark.commands import progress
from scalemark.commands.request import Request, Resolved, joined, node_folder, resolve
from scalemark.commands.sweep import measure
from scalemark.errors import ScalemarkError, UsageError
from scalemark.launch.bench import Bench
from scalemark.launch.placement import loader_workers, place
from scalemark.machine.survey import Machine
from scalemark.plan import planner
from scalemark.plan.cells import Cell, Row
from scalemark.store import folder as store
from scalemark_runners.protocol import FORMAT_VERSION, Timing, write_json

CONFIRM_REPEATS = 3
# A diagnosis that is in doubt gets more launches, while it can expect to end within this.
PATIENCE_SECONDS = 150


def series_of(request: Request, resolved: Resolved, machine: Machine) -> list[Cell]:
    """The suite's first series, unless the flags choose another. Its largest cell comes first."""
    several = [key for key, value in request.flags.items() if isinstance(value, list) and value[1:]]
    if several:
        raise UsageError(f"diagnose looks at one cell, so give just one value for {several[0]}.")
    settings = resolved.settings
    if settings.scaling == "both":
        strong = "global_batch" in request.flags and "per_device_batch" not in request.flags
        settings = replace(settings, scaling="strong" if strong else "weak")
    # Device counts vary fastest.
    return planner.expand(settings, resolved.data, machine)[: len(settings.devices)][::-1]


def diagnose(request: Request, confirm: bool, trace: bool) -> tuple[dict[str, Any], list[str]]:
    """The findings, and why the exit status is 1 if it is."""
    resolved = resolve(request)
    with joined(request, resolved, command="diagnose", confirm=confirm, trace=trace) as bench:
        if request.out and (request.out / "diagnose.json").exists():
            raise UsageError(f"{request.out} already holds a diagnosis. Choose another --out.")
        series = series_of(request, resolved, bench.machine)
        bench.prepare_data(series)
        bench.find_frameworks(series, request.mxnet_python)
        rows = [planner.row_for(cell, bench.machine, bench.train_samples(cell)) for cell in series]
        cell, passed_over = largest_runnable(rows)
        notices = resolved.notices + [
            f"Diagnosed {cell.devices} devices, not {row.cell.devices}: {row.reason}."
            for row in passed_over[:1]
        ]
        folder = node_folder(request, "diagnose")
        with store.claimed(folder):
            found, ranks = _experiment(bench, cell, request, resolved, folder, trace)
            advice = advise(found, cell, loader_workers(cell, place(cell, bench.machine).seats[0]))
            findings = {
                "format_version": FORMAT_VERSION,
                **asdict(found),
                "advice": advice.text,
                "cell": asdict(cell),
                "device_type": cell.device_type,
                "notices": notices,
                "environment": bench.environment(),
                "measurements": ranks,
            }
            write_json(folder / "diagnose.json", findings)
            if confirm:
                findings["confirmation"] = _confirm(bench, cell, request, advice, folder)
                write_json(folder / "diagnose.json", findings)
    progress.say(f"Saved in {folder}")
    return findings, resolved.shortfalls(passed_over) if request.strict else []


def largest_runnable(rows: list[Row]) -> tuple[Cell, list[Row]]:
    """The cell, and the larger ones that this machine is too small for."""
    for index, row in enumerate(rows):
        if row.trial:
            return row.cell, rows[:index]
        if not row.shortfall:
            raise UsageError(f"cannot diagnose {row.cell.devices} devices: {row.reason}.")
    raise ScalemarkError(f"cannot diagnose {rows[-1].cell.runner}: {rows[-1].reason}")


def _experiment(
    bench: Bench, cell: Cell, request: Request, resolved: Resolved, folder: Path, trace: bool
) -> tuple[Diagnosis, list[dict[str, Any]]]:
    settings = resolved.settings
    shares = cell.devices if cell.scaling == "strong" else 1
    job = bench.job(cell.trial, "diagnose")
    extra = {
        "baseline_batch": job.per_device_batch * shares,
        "rounds": request.flags.get("repeats"),
        "steps": request.flags.get("steps"),
        "trace": str(folder.resolve()) if trace else None,
    }
    timing = Timing(warmup=settings.warmup, max_warmup=settings.max_warmup)
    progress.say(f"Running the experiments on {cell.label}")
    pooled: list[dict[str, Any]] = []
    rounds_by_launch: list[int] = []
    start = time.monotonic()
    for launches in itertools.count(1):
        job = replace(job, timing=timing, extra=extra)
        outcome = bench.launch(cell.trial, job, folder / "logs" / "diagnose", settings.timeout)
        if failure := outcome.failure:
            raise ScalemarkError(
                f"{failure.reason} (log: {failure.log})\n{failure.traceback}".rstrip()
            )
        pooled = pooled or [{} for _ in outcome.results]
        for result in outcome.results:
            for name, rounds in result["seconds"].items():
                pooled[result["rank"]].setdefault(name, []).extend(rounds)
        expected = (time.monotonic() - start) * (launches + 1) / launches
        rounds_by_launch.append(len(pooled[0]["small:0"]) - sum(rounds_by_launch))
        found = analyse(pooled, cell.devices, rounds_by_launch)
        again = found.wants_another_launch and expected < PATIENCE_SECONDS and not extra["rounds"]
        # Node 0 decides, since the nodes' clocks may not agree.
        if not bench.link.gather(again)[0]:
            break
        progress.say("The answer so far could be noise. Measuring more.")
        extra["steps"] = outcome.results[0]["steps"]
    return found, pooled


def _confirm(
    bench: Bench, cell: Cell, request: Request, advice: Advice, folder: Path
) -> dict[str, Any]:
    """Measure the cell as `run` would, with and without the advice, in turn."""
    if not advice.flags:
        return {"reason": "the advice is not one of scalemark's options"}
    same = {"scaling": cell.scaling, "devices": [cell.devices]}
    request = replace(request, flags={**request.flags, **same, **advice.flags})
    resolved = resolve(request)
    (advised,) = series_of(request, resolved, bench.machine)
    row = planner.row_for(advised, bench.machine, bench.train_samples(advised))
    if not row.trial:
        return {"reason": row.reason}
    order = [cell.trial, advised.trial] * CONFIRM_REPEATS
    windows = []
    for index in progress.track([trial.label for trial in order]):
        launch = measure(bench, resolved.settings, order[index], index // 2, folder)
        if launch.status != "ok":
            return {"reason": f"{launch.reason} (log: {folder / launch.log})"}
        windows.append((launch.samples, launch.seconds))
    before, after = statistics.rate(windows[::2]), statistics.rate(windows[1::2])
    gain = statistics.ratio(after, before)
    return {
        "flags": advice.flags,
        "samples_per_sec_before": before.value,
        "samples_per_sec_after": after.value,
        "gain": gain.value,
        "gain_interval": gain.interval(),
    }
