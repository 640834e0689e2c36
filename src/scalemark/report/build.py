"""A run's reports, as files and as JSON."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from scalemark.analysis.scaling import scaling_table
from scalemark.errors import UsageError
from scalemark.report.context import notices_of
from scalemark.report.extras import Extra, extras_of
from scalemark.report.history import History
from scalemark.report.markdown import as_markdown
from scalemark.report.model import report_of
from scalemark.report.page import as_html, extras_as_html
from scalemark.report.plots import section_plots
from scalemark.report.spreadsheet import as_csv
from scalemark.report.text import Record, records_of
from scalemark.store.records import Run
from scalemark_runners.protocol import write_atomically

PAGE = "report.html"


def write_reports(
    folder: Path, run: Run, extras: Sequence[Extra] | None = None, history: History | None = None
) -> pd.DataFrame:
    """Write every format into the folder, and give the scaling table.

    The extras are the folder's own, unless others are given.
    """
    table = scaling_table(run)
    # First, so that the figures are saved whatever becomes of the drawing.
    _save(folder, "scaling.csv", as_csv(table))
    report = report_of(run, table)
    plots = section_plots(run, report.sections)
    trends = [trend.plots for trend in history.trends] if history else []
    for plot in itertools.chain(*plots, *trends):
        _save(folder, plot.path, plot.svg)
    _save(folder, "scaling.md", as_markdown(report, plots, history))
    extras = extras_of(folder) if extras is None else extras
    _save(folder, PAGE, as_html(report, plots, run.manifest, extras, history))
    return table


def write_extras(folder: Path, extras: Sequence[Extra]) -> None:
    """The page alone, for a folder that holds no scaling run."""
    _save(folder, PAGE, extras_as_html(extras))


def _save(folder: Path, name: str, text: str) -> None:
    path = folder / name
    try:
        if path.parent != folder:
            path.parent.mkdir(exist_ok=True)
            # Waiting for the disk after each of hundreds of plots takes longer than drawing them.
            path.write_bytes(text.encode())
        else:
            write_atomically(path, text.encode())
    except OSError as error:
        raise UsageError(
            f"cannot write {path}: {error.strerror}. "
            "Put that right, or give `scalemark report` another folder with --out."
        ) from None


def as_json(run: Run, table: pd.DataFrame, history: History | None = None) -> dict[str, Any]:
    """Plain values for `json.dumps`, with null for whatever is missing."""
    manifest = run.manifest
    cells = list(map(_with_lists, records_of(table)))
    statuses = Counter(cell["status"] for cell in cells)
    return {
        "device_type": manifest.device_type,
        "notices": notices_of(manifest),
        "format_version": manifest.format_version,
        "suite": manifest.suite,
        "started": manifest.started,
        "repeats": manifest.repeats,
        "settings": finite(manifest.settings),
        "environment": finite(manifest.environment),
        "counts": {status: statuses[status] for status in ("ok", "skipped", "failed")},
        "cells": cells,
        "remarks": [
            {"table": section.title, "conditions": section.conditions, "text": remark}
            for section in report_of(run, table).sections
            for remark in section.remarks
        ],
        **({"history": list(map(_with_lists, history.records))} if history else {}),
    }


def _with_lists(cell: Record) -> Record:
    return {**cell, "flags": cell["flags"].split(), "notes": cell["notes"].splitlines()}


def finite(value: dict[str, Any]) -> Any:
    """A copy with null for NaN and infinity, which strict JSON lacks."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
