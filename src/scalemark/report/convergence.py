"""Write `convergence.csv`, `.png`, `.md` and `.json`, and show the same in a terminal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from scalemark.analysis.convergence import Summary, curves_table, summarise
from scalemark.data.generated import NAME as GENERATED
from scalemark.report.conclusion import conclude
from scalemark.report.curves import plot
from scalemark.report.markdown import escape
from scalemark.report.spreadsheet import as_csv
from scalemark.report.text import counted, figure, one_line
from scalemark.store.curves import Study
from scalemark_runners.protocol import FORMAT_VERSION, write_atomically, write_json

HEADINGS = ("arm", "batch", "LR", "updates", "accuracy", "range", "to target")


def write_outputs(folder: Path, study: Study) -> dict[str, Any]:
    """Return what `convergence.json` holds."""
    table, series = curves_table(study), _series(study)
    findings = {
        "format_version": FORMAT_VERSION,
        "device_type": study.manifest.device_type,
        "caption": _caption(study),
        "notices": study.manifest.notices,
        "settings": study.manifest.settings,
        "summary": [asdict(arm) for arms in series.values() for arm in arms],
        "conclusion": [f"{title}: {' '.join(conclude(arms))}" for title, arms in series.items()],
    }
    write_atomically(folder / "convergence.csv", as_csv(table).encode())
    write_json(folder / "convergence.json", findings, indent=1)
    write_atomically(folder / "convergence.md", _markdown(study, series).encode())
    caption = f"{_caption(study)} Lines are means over seeds, and bands their range."
    write_atomically(folder / "convergence.png", plot(table, series, caption))
    return findings


def show(study: Study, console: Console) -> None:
    for line in (_caption(study), *study.manifest.notices):
        console.print(one_line(line))
    for title, arms in _series(study).items():
        console.print(f"\n{one_line(title)}", style="bold")
        table = Table(*HEADINGS, box=None)
        for arm in arms:
            table.add_row(*_row(arm))
        console.print(table)
        for line in (*_remarks(arms), *conclude(arms)):
            console.print(one_line(line))


def _series(study: Study) -> dict[str, list[Summary]]:
    series: dict[str, list[Summary]] = {}
    for arm in summarise(study):
        series.setdefault(f"{arm.workload} on {arm.runner}", []).append(arm)
    return series


def _caption(study: Study) -> str:
    manifest = study.manifest
    devices = "CPU cores, not GPUs" if manifest.device_type == "cpu" else "GPUs"
    generated = any(arm.cell.data == GENERATED for arm in study.arms)
    return (
        f"{counted(manifest.settings['epochs'], 'epoch')} and {counted(manifest.repeats, 'seed')} "
        f"on {devices}{', with generated data' if generated else ''}."
    )


def _row(arm: Summary) -> list[str]:
    cells = [arm.arm, f"{arm.devices} x {arm.per_device_batch or '-'}", f"{arm.lr:g}"]
    if arm.accuracy is None or arm.status == "failed":
        return [*cells, "", arm.status, "", ""]
    spread = f"{arm.accuracy_min:.1%}-{arm.accuracy_max:.1%}" if arm.seeds > 1 else ""
    return [*cells, f"{arm.updates:,}", f"{arm.accuracy:.1%}", spread, _to_target(arm)]


def _to_target(arm: Summary) -> str:
    if arm.target is None:
        return ""
    if arm.epochs_to_target is None:
        return f"{arm.seeds_at_target} of {arm.seeds} seeds" if arm.seeds_at_target else "never"
    seconds = "" if arm.seconds_to_target is None else f", {figure(arm.seconds_to_target)} s"
    return f"epoch {round(arm.epochs_to_target, 1):g}{seconds}"


def _remarks(arms: Sequence[Summary]) -> list[str]:
    targets = {arm.target for arm in arms if arm.target is not None}
    return [
        *(f"The target is {target:.1%}." for target in targets),
        *(f"{arm.arm}, {arm.status}: {arm.reason}" for arm in arms if arm.status != "ok"),
    ]


def _markdown(study: Study, series: dict[str, list[Summary]]) -> str:
    blocks = ["## Convergence", f"**{_caption(study)}**"]
    blocks += [f"> {escape(notice)}" for notice in study.manifest.notices]
    for title, arms in series.items():
        rows = [HEADINGS, ["---"] * len(HEADINGS), *map(_row, arms)]
        blocks += [
            f"### {escape(title)}",
            "\n".join(f"| {' | '.join(row)} |" for row in rows),
            "\n".join(f"- {escape(line)}" for line in (*_remarks(arms), *conclude(arms))),
        ]
    blocks.append("![Accuracy against epochs, updates and seconds](convergence.png)")
    return "\n\n".join(blocks) + "\n"
