"""A run's reports, as files and as JSON."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from scalemark.analysis.scaling import scaling_table
from scalemark.errors import UsageError
from scalemark.report.context import notices_of
from scalemark.report.markdown import as_markdown
from scalemark.report.model import Report, report_of
from scalemark.report.spreadsheet import as_csv
from scalemark.report.text import records_of
from scalemark.store.records import Run
from scalemark_runners.protocol import write_atomically

FORMATS: dict[str, Callable[[Report, pd.DataFrame], str]] = {
    "scaling.csv": lambda _, table: as_csv(table),
    "scaling.md": lambda report, _: as_markdown(report),
}


def write_reports(folder: Path, run: Run) -> pd.DataFrame:
    """Write every format into the folder, and give the scaling table."""
    table = scaling_table(run)
    report = report_of(run, table)
    for name, render in FORMATS.items():
        content = render(report, table).encode()
        try:
            write_atomically(folder / name, content)
        except OSError as error:
            raise UsageError(
                f"cannot write {folder / name}: {error.strerror}. "
                f"Put that right, then run `scalemark report {folder}`."
            ) from None
    return table


def as_json(run: Run, table: pd.DataFrame) -> dict[str, Any]:
    """Plain values for `json.dumps`, with null for whatever is missing."""
    manifest = run.manifest
    cells = records_of(table)
    for cell in cells:
        cell["flags"], cell["notes"] = cell["flags"].split(), cell["notes"].splitlines()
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
    }


def finite(value: dict[str, Any]) -> Any:
    """A copy with null for NaN and infinity, which strict JSON lacks."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
