"""The one file that `make gpu-check` leaves. It is meant to be sent to strangers."""

import re
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from scalemark.catalog import secrets
from tests.gpu.checks import Check
from tests.gpu.outcomes import FAILED, NOT_REACHED

KEPT_CHARACTERS = 8000


@dataclass(frozen=True)
class Result:
    check: Check
    status: str = NOT_REACHED
    reason: str = ""
    seconds: float = 0.0
    # Each test's status and detail.
    tests: dict[str, tuple[str, str]] = field(default_factory=dict)
    # What it printed, and the workers' logs, by a title.
    logs: dict[str, str] = field(default_factory=dict)

    @property
    def line(self) -> str:
        reason = f": {self.reason}" if self.reason else ""
        return f"{self.status:<12}{self.seconds:4.0f} s  {self.check.name}{reason}"


def tally(results: Sequence[Result]) -> str:
    counts = Counter(result.status for result in results)
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def text_of(facts: dict[str, object], results: Sequence[Result]) -> str:
    lines = [f"scalemark's GPU check: {tally(results)}", ""]
    lines += [f"{name}: {value}" for name, value in facts.items()]
    details = {}
    for result in results:
        lines += ["", result.line]
        for test, (status, detail) in result.tests.items():
            why = f": {detail}" if detail and status != FAILED else ""
            lines.append(f"    {status:<12}{test}{why}")
            if status == FAILED:
                details[test] = detail
        details |= {f"{result.check.name}, {title}": log for title, log in result.logs.items()}
    for title, detail in details.items():
        # Masked first, since half a secret would not be recognised.
        lines += ["", f"==== {title}", _shortened(private(detail))]
    return private("\n".join(lines)) + "\n"


def private(text: str) -> str:
    """Without tokens and passwords, the home folder, or the machine's name."""
    # This makes the environment's secrets known.
    secrets.remember("")
    text = secrets.hidden(text)
    host = socket.gethostname()
    names = {str(Path.home()): "~", host: "HOST", host.partition(".")[0]: "HOST"}
    for name, replacement in names.items():
        if len(name) > 1:
            text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", replacement, text)
    return text


def _shortened(text: str) -> str:
    half = KEPT_CHARACTERS // 2
    return text if len(text) <= KEPT_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
