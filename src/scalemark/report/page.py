"""The report as one HTML file, which needs no network and runs no script."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from scalemark.report.context import CPU_NOTICE
from scalemark.report.extras import Extra
from scalemark.report.history import History
from scalemark.report.model import LEFT_ALIGNED, Report
from scalemark.report.plots import Plot
from scalemark.report.templating import render
from scalemark.store.records import Manifest


def as_html(
    report: Report,
    plots: Sequence[Sequence[Plot]],
    manifest: Manifest,
    extras: Sequence[Extra],
    history: History | None,
) -> str:
    """`plots` has those of each section."""
    return render(
        "report.html",
        title=report.title,
        notices=report.notices,
        report=report,
        plots=plots,
        environment=list(_flattened({**manifest.environment, "settings": manifest.settings})),
        extras=extras,
        history=history,
        left=LEFT_ALIGNED,
    )


def extras_as_html(extras: Sequence[Extra]) -> str:
    """For a folder that holds no scaling run."""
    return render(
        "report.html",
        title=", ".join(extra.title for extra in extras),
        notices=[CPU_NOTICE] if all(extra.on_cpu for extra in extras) else [],
        report=None,
        extras=extras,
        history=None,
        left=LEFT_ALIGNED,
    )


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, list[str]]]:
    """Each known value's dotted name, and its lines."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            parts = value if isinstance(value, list | tuple) else [value]
            if text := ", ".join(str(part) for part in parts if part is not None):
                yield f"{prefix}{name}", text.expandtabs().splitlines()
