"""The report on a terminal, or in a pipe."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

import pandas as pd
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from scalemark.report.model import LEFT_ALIGNED, Report, Table, report_of
from scalemark.report.text import counted, one_line
from scalemark.store.records import Run

# Text and its style.
Line = tuple[str, str]

GUTTER = "  "
# Dropped in this order until a table fits. The files keep them all.
OPTIONAL = ("Samples/J", "Compile s", "Peak MB", "Updates/epoch", "Step ms")


def print_run(run: Run, table: pd.DataFrame, console: Console) -> None:
    output = Text()
    for text, style in lines_of(report_of(run, table), console.width):
        output.append(text.encode(console.encoding, "replace").decode(console.encoding), style)
        output.append("\n")
    # Lines are laid out here: Rich's tables cut figures short to fit, and are slow on a big sweep.
    console.print(output, soft_wrap=True, end="")


def lines_of(report: Report, width: int) -> Iterator[Line]:
    def prose(text: str, style: str = "", lead: str = "") -> Iterator[Line]:
        # Paths and options stay whole, so that they can be copied.
        wrapped = textwrap.wrap(
            one_line(text),
            max(width, len(lead) + 1),
            initial_indent=lead,
            subsequent_indent=" " * len(lead),
            break_long_words=False,
            break_on_hyphens=False,
        )
        return ((line, style) for line in wrapped)

    for notice in report.notices:
        yield from prose(notice, "bold yellow")
    yield from prose(report.title, "bold")
    for name, value in report.facts:
        yield from prose(value, "dim", f"{name}: ")
    for section in report.sections:
        yield "", ""
        yield from prose(section.title, "bold cyan")
        yield from prose(section.conditions)
        yield from fitted(section.detail, width)
        for remark in section.remarks:
            yield from prose(remark, lead="- ")
    yield "", ""
    yield from prose(report.method, "dim")
    for number, note in enumerate(report.notes, 1):
        yield from prose(note, lead=f"[{number}] ")
    for gap in report.gaps:
        yield "", ""
        style = "bold red" if gap.status == "failed" else "yellow"
        yield from prose(f"{counted(gap.count, 'cell')} {gap.status}: {gap.reason}", style)
        for cells in gap.cells:
            yield from prose(cells, lead="  - ")
        for log in gap.logs:
            yield from prose(log, lead="  Log: ")
    yield "", ""
    yield from prose(report.tally, "bold")


def fitted(table: Table, width: int) -> Iterator[Line]:
    """Where the runners' column does not fit, each runner heads its own rows instead."""
    labels = [one_line(row[0]) for row in table.rows]
    inline = width_of(table.without(*OPTIONAL)) <= width
    if not inline:
        table = table.without("Runner")
    for heading in (*OPTIONAL, "95% interval"):
        if width_of(table) > width:
            table = table.without(heading)
    lines = aligned(table)
    yield from ((line, "bold") for line in lines[:2])
    for label, previous, line in zip(labels, [None, *labels], lines[2:], strict=False):
        if not inline and label != previous:
            yield label, "cyan"
        yield line, ""


def columns_of(table: Table) -> Iterator[list[str]]:
    """Headings take two lines, which keeps the columns narrow."""
    for heading, *values in zip(table.headings, *table.rows, strict=True):
        upper, _, lower = heading.rpartition(" ")
        yield [upper, lower, *map(one_line, values)]


def width_of(table: Table) -> int:
    widths = [max(map(cell_len, column)) for column in columns_of(table)]
    return sum(widths) + len(GUTTER) * (len(widths) - 1)


def aligned(table: Table) -> list[str]:
    columns = []
    for heading, texts in zip(table.headings, columns_of(table), strict=True):
        width = max(map(cell_len, texts))
        spaced = ((text, " " * (width - cell_len(text))) for text in texts)
        columns.append([t + gap if heading in LEFT_ALIGNED else gap + t for t, gap in spaced])
    return [GUTTER.join(row).rstrip() for row in zip(*columns, strict=True)]
