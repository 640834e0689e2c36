"""Be MXNet's scheduler or one of its parameter servers, as DMLC_ROLE says."""

from __future__ import annotations

import importlib

from scalemark_runners.protocol import Job


def run(job: Job) -> None:
    # Both roles run inside the import, until the manager ends them.
    importlib.import_module("mxnet")
