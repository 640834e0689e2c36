"""Figures and users' words, as every format shows them."""

from __future__ import annotations

import math
import re
from typing import Any

import pandas as pd

Record = dict[str, Any]

# Control characters, line separators and changes of writing direction.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ufffe\uffff]+")


def records_of(table: pd.DataFrame) -> list[Record]:
    """The rows as plain Python values, with None for whatever is missing."""
    columns = {
        name: [None if is_missing(value) else value for value in table[name].tolist()]
        for name in table.columns
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def is_missing(value: object) -> bool:
    return value is pd.NA or (isinstance(value, float) and not math.isfinite(value))


def one_line(text: str) -> str:
    return printable(text).strip()


def printable(text: str) -> str:
    """Text that can neither drive a terminal, break a row, nor fail to encode."""
    return UNPRINTABLE.sub(" ", text).encode(errors="backslashreplace").decode()


def figure(value: float | None) -> str:
    """At least three significant digits, and never an exponent."""
    if value is None:
        return ""
    decimals = max(0, 2 - math.floor(math.log10(float(f"{value:.3g}")))) if value > 0 else 0
    return f"{value:,.{decimals}f}"


def span(low: float | None, high: float | None) -> str:
    return "" if low is None or high is None else f"{figure(low)}-{figure(high)}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
