"""Match each workload with its data, and check the user's files before anything is launched."""

from __future__ import annotations

import os
import symtable
import traceback
from importlib.util import decode_source
from pathlib import Path

from scalemark.catalog import workload_named
from scalemark.data.prepare import family_of
from scalemark.errors import UsageError
from scalemark.plan.suite import Settings, for_workload


def data_by_workload(settings: Settings) -> dict[str, str]:
    """For each workload, "synthetic", "custom" or an absolute path."""
    families = {name: workload_named(name).family.name for name in settings.workloads}
    built_in = set(families.values()) - {"custom"}
    table = dict(settings.data)
    if table.get("*", "synthetic") != "synthetic":
        if not built_in:
            raise UsageError("--data does not apply: a FILE.py:FUNCTION workload brings its own.")
        if len(built_in) > 1:
            # One path cannot be both data sets. The other workload stays synthetic.
            path = table.pop("*")
            table.setdefault(family_of(_existing(path)), path)
    chosen = {}
    for name, family in families.items():
        if family == "custom":
            _check_function(name)
            chosen[name] = "custom"
        else:
            path = for_workload(table, name) or "synthetic"
            chosen[name] = path if path == "synthetic" else str(_existing(path))
    return chosen


def _existing(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    if not os.path.exists(path):
        raise UsageError(f'--data: "{name}" does not exist. Give a folder, a file or "synthetic".')
    return path.resolve()


def _check_function(workload: str) -> None:
    file, _, function = workload.rpartition(":")
    try:
        source = decode_source(Path(file).read_bytes())
        names = symtable.symtable(source, file, "exec").get_identifiers()
    except OSError as error:
        raise UsageError(f"--workload: cannot read {file}: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        details = "".join(traceback.format_exception_only(error)).rstrip()
        raise UsageError(f"--workload: {file} is not valid Python:\n{details}") from None
    if function not in names and "import *" not in source:
        raise UsageError(f'--workload: {file} has no function named "{function}".')
