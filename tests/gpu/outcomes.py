"""A pytest plugin that writes down each outcome at once, so that a stopped run loses none."""

import json
import os
from pathlib import Path

FILE_VARIABLE = "GPU_CHECK_OUTCOMES"
PASSED, FAILED, SKIPPED, NOT_REACHED = "passed", "FAILED", "skipped", "not reached"


def pytest_collection_finish(session):
    for item in session.items:
        _write(item.nodeid, NOT_REACHED)


def pytest_runtest_logreport(report):
    if report.failed:
        _write(report.nodeid, FAILED, report.longreprtext)
    elif report.skipped:
        _write(report.nodeid, SKIPPED, report.longrepr[2].removeprefix("Skipped: "))
    elif report.when == "call":
        _write(report.nodeid, PASSED)


def _write(test, status, detail=""):
    with open(os.environ[FILE_VARIABLE], "a", encoding="utf-8") as file:
        print(json.dumps([test.rpartition("::")[2], status, detail]), file=file)


def read(path: Path) -> dict[str, tuple[str, str]]:
    """Each test's last status, and its detail. A last line that was cut short is left out."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return {test: (status, detail) for test, status, detail in map(json.loads, lines)}
