"""A progress bar with the time left, on standard error."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

console = Console(stderr=True, highlight=False, markup=False, emoji=False)


def say(message: str) -> None:
    console.print(message, soft_wrap=True)


def seconds_left(labels: Sequence[str], taken: dict[str, float]) -> float | None:
    """Each launch to come takes as long as its last repeat did, or else as long as the mean."""
    if not taken:
        return None
    mean = fmean(taken.values())
    return sum(taken.get(label, mean) for label in labels)


def track(labels: Sequence[str]) -> Iterator[int]:
    """Yield each label's index. In a log, which cannot show a bar, print a line for each."""
    columns = (
        BarColumn(20),
        MofNCompleteColumn(),
        TextColumn("{task.description}", markup=False),
    )
    taken: dict[str, float] = {}
    # Redrawn rarely: on a CPU the bar shares its cores with what is being timed.
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=0.5,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=len(labels))
        for index, label in enumerate(labels):
            left = seconds_left(labels[index:], taken)
            line = label if left is None else f"{left // 60:.0f}:{int(left % 60):02} left  {label}"
            bar.update(task, completed=index, description=line, refresh=console.is_terminal)
            if not console.is_terminal:
                say(f"[{index + 1}/{len(labels)}] {line}")
            start = time.monotonic()
            yield index
            taken[label] = time.monotonic() - start
