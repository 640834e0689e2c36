"""What is drawn for each table: throughput, efficiency, and step times by rank."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from scalemark.analysis.remarks import EFFICIENT, unit_of
from scalemark.analysis.scaling import CELL_FIELDS, outcomes_of
from scalemark.report.chart import STYLES, Chart, Line, Point, as_svg
from scalemark.report.model import Section
from scalemark.report.text import Record, counted
from scalemark.store.records import Launch, Run

FOLDER = "plots"
CPU_WARNING = "CPU run: these are not GPU figures."


@dataclass(frozen=True)
class Plot:
    # Relative to the report's folder.
    path: str
    description: str
    svg: str


def plots_of(charts: Iterable[Chart]) -> list[Plot]:
    plots = []
    for chart in charts:
        # The checksum parts charts whose names differ only in what a file name cannot hold.
        identity = ascii((chart.title, chart.subtitle)).encode()
        words = re.sub(r"[^a-z0-9]+", "-", chart.title.rpartition("/")[2].lower()).strip("-")
        stem = f"{FOLDER}/{words[-70:].lstrip('-')}-{hashlib.sha256(identity).hexdigest()[:8]}"
        for number, page in enumerate(chart.pages(), 1):
            path = f"{stem}.svg" if number == 1 else f"{stem}-{number}.svg"
            plots.append(Plot(path, chart.title, as_svg(page)))
    return plots


def section_plots(run: Run, sections: Sequence[Section]) -> list[list[Plot]]:
    launches = {tuple(vars(o.row.cell).values()): o.launches for o in outcomes_of(run)}
    everywhere = list(dict.fromkeys(label for section in sections for label in _measured(section)))
    plots = []
    for section in sections:
        # A runner keeps its style from table to table, while there are enough to go round.
        labels = everywhere if len(everywhere) <= len(STYLES) else list(_measured(section))
        plots.append(plots_of(_charts(section, labels, launches, run.manifest.imported)))
    return plots


def warning_of(record: Record, imported: bool) -> str:
    warnings = [CPU_WARNING] * (record["device_type"] == "cpu") + ["Imported figures."] * imported
    return " ".join(warnings)


def point_of(x: int, record: Record, column: str, scale: float = 1, apart: bool = False) -> Point:
    low, high = (record[f"{column}_{end}"] for end in ("low", "high"))
    return Point(x, scale * record[column], low and scale * low, high and scale * high, apart)


def interval_key(lines: Sequence[Line]) -> str:
    bars = any(point.low is not None for line in lines for point in line.points)
    return "Bars: 95% intervals." if bars else "One repeat gives no interval."


def _measured(section: Section) -> dict[str, list[Record]]:
    kept = {label: [r for r in rs if r["status"] == "ok"] for label, rs in section.series.items()}
    return {label: records for label, records in kept.items() if records}


def _charts(
    section: Section,
    labels: list[str],
    launches: dict[tuple[object, ...], list[Launch]],
    imported: bool,
) -> list[Chart]:
    series = _measured(section)
    rates, efficiencies, steps = [], [], []
    for label, records in series.items():
        style, rated = labels.index(label), [r for r in records if r["efficiency"] is not None]
        ideal = [Point(r["devices"], r["samples_per_sec"] / r["efficiency"]) for r in rated]
        points = [
            point_of(r["devices"], r, "samples_per_sec", apart=r["oversubscribed"]) for r in records
        ]
        rates.append(Line(label, points, style, ideal))
        if len(rated) > 1:
            points = [point_of(r["devices"], r, "efficiency", 100) for r in rated]
            efficiencies.append(Line(label, points, style))
        largest = records[-1]
        size = counted(largest["devices"], "replica" if largest["oversubscribed"] else "device")
        points = _step_times(launches[tuple(largest[name] for name in CELL_FIELDS)])
        steps.append(Line(f"{label}, {size}", points, style))

    first = next(iter(series.values()))[0]
    shared = any(point.apart for line in rates for point in line.points)
    devices = "replicas" if shared else f"{unit_of(first)}s"
    warning = warning_of(first, imported)

    def chart(
        kind: str, x: str, y: str, lines: list[Line], key: str, rules: tuple[float, ...] = ()
    ) -> Chart:
        title = f"{section.title}: {kind.replace('-', ' ')}"
        return Chart(kind, title, section.conditions, x, y, lines, key, warning, rules)

    rate_key = f"Dashed: ideal. {interval_key(rates)}" + " Hollow: devices were shared." * shared
    efficiency_key = f"Dotted: ideal and {EFFICIENT:.0%}. {interval_key(efficiencies)}"
    rules = (100 * EFFICIENT, 100)
    return [
        chart("throughput", devices, "samples a second", rates, rate_key),
        chart("efficiency", devices, "efficiency, %", efficiencies, efficiency_key, rules),
        chart("step-times", "rank", "ms a step", steps, "Medians. Bars: 5th to 95th percentile."),
    ]


def _step_times(launches: Sequence[Launch]) -> list[Point]:
    seconds: dict[int, list[float]] = defaultdict(list)
    for launch in launches:
        for result in launch.ranks:
            seconds[result.rank] += result.step_seconds
    points = []
    for rank, steps in sorted(seconds.items()):
        if steps:
            low, median, high = (1000 * np.percentile(steps, (5, 50, 95))).tolist()
            points.append(Point(rank, median, low, high))
    return points
