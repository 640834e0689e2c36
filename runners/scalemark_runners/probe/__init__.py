"""What goes into a user's script. It needs only their framework, and waits until they import it."""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
from pathlib import Path
from types import TracebackType

from scalemark_runners import faults
from scalemark_runners.imports import after_import
from scalemark_runners.probe import lightning
from scalemark_runners.protocol import script_fault_path, script_seen_path
from scalemark_runners.protocol.files import write_json
from scalemark_runners.protocol.scripts import BRIEFING, Briefing

# By purpose: the module that watches a PyTorch script.
WATCHERS = {"measure": "pytorch", "diagnose": "lab", "audit": "audit"}


def install() -> None:
    briefing = Briefing(**json.loads(os.environ[BRIEFING]))
    job_path = Path(briefing.job_path)
    script_seen_path(job_path).touch()

    def watch(name: str) -> None:
        importlib.import_module(f"{__name__}.{name}").watch(briefing)

    after_import("torch", lambda: watch(WATCHERS[briefing.purpose]))
    after_import("mxnet", lambda: watch("gluon"))
    lightning.install()
    usual = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
        faults.runs_users_code = True
        write_json(script_fault_path(job_path, os.getpid()), faults.describe(error, time.time()))
        usual(kind, error, at)

    sys.excepthook = report
