"""Each cell's figures over several runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scalemark.analysis.remarks import unit_of
from scalemark.analysis.scaling import scaling_table
from scalemark.report.chart import Chart, Line
from scalemark.report.context import facts_of
from scalemark.report.model import Table, conditions_of, grouped, label_of, size_of
from scalemark.report.plots import Plot, interval_key, plots_of, point_of, warning_of
from scalemark.report.text import Record, counted, figure, records_of
from scalemark.store.records import Run

MEASURES = (
    ("throughput", "samples_per_sec", 1, "samples a second"),
    ("efficiency", "efficiency", 100, "efficiency, %"),
)


@dataclass(frozen=True)
class Trend:
    """One runner's cells of one table."""

    title: str
    conditions: str
    # A row for each cell, and a column for each run.
    table: Table
    remark: str
    plots: list[Plot]


@dataclass(frozen=True)
class History:
    runs: Table
    notices: list[str]
    trends: list[Trend]
    # For --json: every run's cells, each with the number of its run.
    records: list[Record]


def history_of(runs: Sequence[tuple[Path, Run]]) -> History:
    """`runs` has the oldest first."""
    machines = [_machine(run) for _, run in runs]
    unlike = [number for number, machine in enumerate(machines, 1) if machine != machines[-1]]
    records = [
        {
            "run": number,
            "same_hardware": number not in unlike,
            "imported": run.manifest.imported,
            **record,
        }
        for number, (_, run) in enumerate(runs, 1)
        for record in records_of(scaling_table(run))
    ]
    series = grouped(
        records, lambda r: (r["workload"], r["scaling"], label_of(r), conditions_of(r))
    )
    notice = (
        f"The hardware of run {', '.join(map(str, unlike))} is not that of the newest run, "
        "so those figures do not compare with it."
    )
    return History(
        runs=_runs_table(runs),
        notices=[notice] if unlike else [],
        trends=[
            _trend(f"{workload}, {scaling} scaling, {label}", conditions, members, len(runs))
            for (workload, scaling, label, conditions), members in series.items()
            if any(record["status"] == "ok" for record in members)
        ],
        records=records,
    )


def _machine(run: Run) -> tuple[Any, ...]:
    hardware = run.manifest.environment.get("hardware") or {}
    return run.manifest.device_type, *(hardware.get(key) for key in ("cpu", "cores", "gpus"))


def _runs_table(runs: Sequence[tuple[Path, Run]]) -> Table:
    names = ["Started", "Imported", "Commit", "GPUs", "Host", "Versions"]
    rows = []
    for number, (folder, run) in enumerate(runs, 1):
        facts = dict(facts_of(run.manifest))
        rows.append([str(number), folder.resolve().name, *(facts.get(name, "") for name in names)])
    return Table(["Run", "Folder", *names], rows).without_empty_columns()


def _trend(title: str, conditions: str, records: list[Record], runs: int) -> Trend:
    sizes = grouped(sorted(records, key=size_of), _size)
    cells = {size: rows for size, rows in sizes.items() if any(r["status"] == "ok" for r in rows)}
    numbers = range(1, runs + 1)
    rows = []
    for size, members in sizes.items():
        shown = {r["run"]: figure(r["samples_per_sec"]) or r["status"] for r in members}
        rows.append([size, *(shown.get(number, "-") for number in numbers)])
    charts = []
    for kind, column, scale, unit in MEASURES:
        lines = [
            Line(
                size,
                [
                    point_of(r["run"], r, column, scale, not r["same_hardware"])
                    for r in members
                    if r[column] is not None and not (r["baseline"] and column == "efficiency")
                ],
                style,
            )
            for style, (size, members) in enumerate(cells.items())
        ]
        apart = any(point.apart for line in lines for point in line.points)
        key = interval_key(lines) + " Hollow: other hardware." * apart
        name, warning = (
            f"{title}: {kind} history",
            warning_of(records[0], any(r["imported"] for r in records)),
        )
        charts.append(Chart("history", name, conditions, "run", unit, lines, key, warning))
    table = Table(["Samples/s on", *(f"Run {number}" for number in numbers)], rows)
    return Trend(title, conditions, table, _remark(cells), plots_of(charts))


def _size(record: Record) -> str:
    size = counted(record["devices"], "replica" if record["oversubscribed"] else unit_of(record))
    return f"{size} on {record['nodes']} nodes" if record["nodes"] > 1 else size


def _remark(cells: dict[str, list[Record]]) -> str:
    changes = []
    for size, members in cells.items():
        alike = [r for r in members if r["status"] == "ok" and r["same_hardware"]]
        if len(alike) > 1:
            first, last = alike[0], alike[-1]
            change = last["samples_per_sec"] / first["samples_per_sec"] - 1
            changes.append((change, f"on {size} from run {first['run']} to run {last['run']}"))
    if not changes:
        return "No cell was measured twice on the newest run's hardware."
    change, where = max(changes, key=lambda pair: abs(pair[0]))
    return f"The largest change is {change:+.1%}, {where}; scalemark compare tests it for noise."
