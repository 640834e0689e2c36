"""One pass over a log, keeping sums and never the readings."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from scalemark.importing.figures import MAX_RATE, MIN_RATE
from scalemark.importing.formats import FORMATS, Format
from scalemark.importing.header import MENTIONS, OPENING, Header, settings_in
from scalemark.importing.numerals import decimal_mark, number

# timm prints step times to the millisecond, and rates to the hundredth.
TIME_ROUNDING, RATE_ROUNDING = 0.0005, 0.005


@dataclass
class Tally:
    """The readings of one launch."""

    form: Format
    # The epoch and step of the first reading. Every rank's reading of it is warm-up.
    first: tuple[str, ...]
    kept: int = 0
    warmup: int = 0
    unusable: int = 0
    # Of seconds, or of seconds a sample: readings cover equal work, so times add and rates do not.
    total: float = 0.0
    # What rate times step time allows the global batch to be.
    least_batch: float = 0.0
    most_batch: float = math.inf

    def add(self, match: re.Match[str]) -> None:
        epoch, step, text = match.group("epoch", "step", "value")
        if (epoch, step) == self.first or (self.form.samples_steps and int(step) <= 1):
            self.warmup += 1
            return
        try:
            value = float(text)
        except ValueError:
            mark = decimal_mark([text])
            value = (mark and number(text, mark)) or math.nan
        if not MIN_RATE < value < MAX_RATE:
            self.unusable += 1
            return
        self.kept += 1
        self.total += 1 / value if self.form.unit.startswith("rate") else value
        if "seconds" in match.re.groupindex:
            seconds = float(match["seconds"])
            low = (seconds - TIME_ROUNDING) * (value - RATE_ROUNDING)
            high = (seconds + TIME_ROUNDING) * (value + RATE_ROUNDING)
            self.least_batch = max(self.least_batch, low)
            self.most_batch = min(self.most_batch, high)

    def implied_batch(self, devices: int) -> int | None:
        """The global batch, if the readings allow exactly one."""
        if self.most_batch == math.inf:
            return None
        least = max(1, math.ceil(self.least_batch / devices))
        return least * devices if least == math.floor(self.most_batch / devices) else None


@dataclass
class Part:
    """A header and the readings under it. A log that was appended to has several."""

    header: Header = field(default_factory=Header)
    tallies: dict[str, Tally] = field(default_factory=dict)

    @property
    def tally(self) -> Tally:
        return next(self.tallies[form.name] for form in FORMATS if form.name in self.tallies)


def parts_of(lines: Iterable[str]) -> Iterator[Part]:
    part, continued = Part(), ""
    for line in lines:
        for form in FORMATS:
            if match := form.reading.search(line):
                if form.name not in part.tallies:
                    part.tallies[form.name] = Tally(form, match.group("epoch", "step"))
                part.tallies[form.name].add(match)
                break
        else:
            if not (continued or MENTIONS.search(line)):
                continue
            line, continued = continued + line.rstrip(), ""
            if line.endswith("\\") and len(line) < 10_000:
                continued = line[:-1] + " "
                continue
            values = settings_in(line)
            if part.tallies and OPENING & values.keys():
                yield part
                part = Part()
            part.header.add(values)
    if part.tallies:
        yield part
