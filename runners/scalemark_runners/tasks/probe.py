"""Report what a framework's build can do on this machine."""

from __future__ import annotations

import importlib
import platform
from typing import Any

from scalemark_runners.protocol import Job


def run(job: Job) -> dict[str, Any]:
    module = importlib.import_module(f"scalemark_runners.{job.framework}.build")
    facts: dict[str, Any] = module.describe()
    facts["versions"]["python"] = platform.python_version()
    if job.device_type == "cuda":
        try:
            module.try_gpu()
        except Exception as error:  # Drivers and builds fail in every way there is.
            facts["gpu_error"] = module.cause_of(error)
    return facts
