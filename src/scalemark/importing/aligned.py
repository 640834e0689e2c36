"""Tables copied from a terminal: columns that are aligned by spaces, or drawn in boxes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from scalemark.errors import UsageError
from scalemark.importing.columns import RATE, SIZES, name_of, plain, words
from scalemark.importing.grids import Grid

UPRIGHT = re.compile("[|\u2502\u2503\u2551]")
RULE = re.compile("(?=.*[-=\u2500-\u257f]{2})[\\s|=+\u2500-\u257f-]+")
# A title or a value may hold single spaces.
FIELD = re.compile(r"\S+(?: \S+)*")
NUMBER = re.compile(r"(?<!\S)\d")
LONGEST_LINE = 1000


def aligned_grids(path: Path, lines: Sequence[str], mapped: Sequence[str]) -> list[Grid]:
    """Those whose titles name a rate, and a size or another rate."""
    texts = [
        UPRIGHT.sub("  ", line).expandtabs() if len(line) < LONGEST_LINE else "" for line in lines
    ]
    told = {words(title) for title in mapped}
    grids: list[Grid] = []
    index, section = 0, ""
    while index < len(texts):
        numbers = _rows_under(texts, index, told) if _are_titles(texts[index], told) else []
        if numbers:
            titles, *rows = _cells([texts[n] for n in (index, *numbers)])
            grid = Grid(path, index + 1, " ", titles, section=section)
            grid.rows.extend((n + 1, row) for n, row in zip(numbers, rows, strict=True))
            _check(grid)
            grids.append(grid)
            index = numbers[-1]
        elif re.search(r"\w", texts[index]):
            section = plain(texts[index].strip("#=-: "))
        index += 1
    return grids


def _are_titles(line: str, told: set[str]) -> bool:
    if re.search(r"[=;]|\w,\w|\w: |(?<!\S)[\d.]+(?:  |$)", line):
        return False
    fields = FIELD.findall(line)
    for titles in fields, line.split():
        names = [RATE if words(title) in told else name_of(title) for title in titles]
        if RATE in names and sum(name in (RATE, *SIZES) for name in names) > 1:
            return True
    return len(fields) > 1 and bool(told & {*map(words, fields)})


def _rows_under(lines: Sequence[str], index: int, told: set[str]) -> list[int]:
    rows: list[int] = []
    for number in range(index + 1, len(lines)):
        line = lines[number]
        if not line.strip() or RULE.fullmatch(line):
            continue
        fields = len(FIELD.findall(line))
        is_row = len(NUMBER.findall(line)) > 1 or (fields > 1 and NUMBER.search(line))
        # Under aligned columns, a sentence with numbers in it is a note.
        is_note = fields == 1 and len(line.split()) != len(lines[index].split())
        if not is_row or is_note or _are_titles(line, told):
            break
        rows.append(number)
    return rows


def _cells(lines: list[str]) -> list[list[str]]:
    for table in [FIELD.findall(line) for line in lines], [line.split() for line in lines]:
        if len({len(row) for row in table}) == 1 and len(table[0]) > 1:
            return table
    spans = _columns(lines)
    return [[" ".join(line[start:end].split()) for start, end in spans] for line in lines]


def _columns(lines: list[str]) -> list[tuple[int, int]]:
    """Between the places that are blank in every line, for tables with empty cells."""
    width = max(map(len, lines))
    padded = [line.ljust(width) for line in lines]
    inked = "".join(" " if set(column) == {" "} else "x" for column in zip(*padded, strict=True))
    spans: list[tuple[int, int]] = []
    for found in re.finditer("x+", inked):
        span = found.span()
        is_near = bool(spans) and span[0] - spans[-1][1] == 1
        if is_near and not (_is_column(padded, span) and _is_column(padded, spans[-1])):
            span = spans.pop()[0], span[1]
        spans.append(span)
    return spans


def _is_column(lines: list[str], span: tuple[int, int]) -> bool:
    title, *values = (line[span[0] : span[1]].strip() for line in lines)
    return bool(title) and any(values)


def _check(grid: Grid) -> None:
    """Two numbers in one cell would be read as one, with a space between its thousands."""
    for line, row in grid.rows:
        for cell in row:
            is_grouped = re.fullmatch(r"\d{1,3}(?: \d{3})+(?:[.,]\d+)?", cell)
            if re.fullmatch(r"[\d.,]+(?: [\d.,]+)+", cell) and not is_grouped:
                raise UsageError(
                    f'{grid.place(line)}: "{cell}" does not line up under one column name. '
                    "Put two or more spaces between the cells, and - in an empty one."
                )
