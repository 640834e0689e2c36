"""What `verify`, `diagnose` and `converge` left in a folder, ready for the page."""

from __future__ import annotations

import base64
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from scalemark.errors import UsageError
from scalemark.report.model import Table
from scalemark.report.waterfall import waterfall_lines
from scalemark.store.folder import reading


@dataclass(frozen=True)
class Extra:
    title: str
    lead: str = ""
    table: Table | None = None
    # Shown in a fixed-width font.
    lines: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    png_base64: str = ""
    on_cpu: bool = False
    # Why the file could not be shown.
    problem: str = ""


def extras_of(folder: Path) -> list[Extra]:
    return [_read(folder, name) for name in READERS if (folder / name).is_file()]


def _read(folder: Path, name: str) -> Extra:
    try:
        with reading(folder / name) as found:
            return replace(READERS[name](found, folder), on_cpu=found["device_type"] == "cpu")
    except (UsageError, ArithmeticError, AttributeError) as error:
        # A side file must not cost a run its tables.
        cause = str(error).replace(str(folder / name), "It")
        return Extra(name, problem=f"{name} is left out. {cause} Make it again, or remove it.")


def _verification(found: dict[str, Any], _folder: Path) -> Extra:
    checks = found["checks"]
    rows = [
        [
            *(str(check[key]) for key in ("workload", "runner", "devices", "status")),
            "" if check["error"] is None else f"{check['error']:.0e}",
            f"{check['tolerance']:g}",
            ", ".join(filter(None, [check["reason"], *check["settings"]])),
        ]
        for check in checks
    ]
    headings = ["Workload", "Runner", "Devices", "Status", "Error", "Tolerance", "Notes"]
    tally = Counter(check["status"] for check in checks)
    summary = f"Checks: {tally['ok']} passed, {tally['skipped']} skipped, {tally['failed']} failed."
    return Extra(
        "Verification",
        "Each runner's largest relative error, against one plain process.",
        Table(headings, rows).without_empty_columns(),
        remarks=[summary, *found["notes"]],
    )


def _diagnosis(found: dict[str, Any], _folder: Path) -> Extra:
    waterfall, _, advice = "\n".join(waterfall_lines(found)).partition("\n\nVerdict: ")
    remarks = f"Verdict: {advice}".splitlines() if advice else []
    return Extra("Diagnosis", lines=waterfall.splitlines(), remarks=remarks)


def _convergence(found: dict[str, Any], folder: Path) -> Extra:
    rows = [
        [
            *(str(arm[key]) for key in ("workload", "runner", "arm", "devices", "global_batch")),
            f"{arm['lr']:g}",
            "" if arm["updates"] is None else f"{arm['updates']:,}",
            "" if arm["accuracy"] is None else f"{arm['accuracy']:.1%}",
            "" if arm["status"] == "ok" else f"{arm['status']}: {arm['reason']}",
        ]
        for arm in found["summary"]
    ]
    headings = ["Workload", "Runner", "Arm", "Devices", "Global batch", "LR", "Updates", "Accuracy"]
    image = folder / "convergence.png"
    return Extra(
        "Convergence",
        " ".join([found["caption"], *found["notices"]]),
        Table([*headings, "Notes"], rows).without_empty_columns(),
        remarks=list(found["conclusion"]),
        png_base64=base64.b64encode(image.read_bytes()).decode() if image.is_file() else "",
    )


READERS: dict[str, Callable[[dict[str, Any], Path], Extra]] = {
    "diagnose.json": _diagnosis,
    "verify.json": _verification,
    "convergence.json": _convergence,
}
