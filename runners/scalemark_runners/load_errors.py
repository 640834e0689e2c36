"""Stop a user's process that the probe or the file guard cannot enter.

Python only prints an error in `sitecustomize`, and the script would run on unwatched. This file is
valid on Python 3.6, so that it can tell such a Python that it is too old.
"""

import json
import os
import sys
import traceback
from contextlib import contextmanager, suppress
from typing import Iterator, NoReturn  # noqa: UP035

OLDEST_PYTHON = (3, 9)
OUR_FAULT = "This is a fault in scalemark, not in your script"


def report_path(job_path: str) -> str:
    """Holds [message, traceback]. A wrapper may hide the process's output and its status."""
    return job_path + ".unloaded"


def stop(message: str, details: str = "") -> NoReturn:
    with suppress(KeyError, ValueError, OSError):
        path = report_path(json.loads(os.environ["SCALEMARK_PROBE"])["job_path"])
        partial = f"{path}.{os.getpid()}"
        with open(partial, "w") as file:
            json.dump([message, details], file)
        os.replace(partial, path)
    with suppress(OSError):
        os.write(2, f"{details}{message}\n".encode(errors="replace"))
    # The script could catch an exception, and go on.
    os._exit(1)


def check_python() -> None:
    if sys.version_info < OLDEST_PYTHON:
        version = ".".join(map(str, sys.version_info[:2]))
        stop(f"scalemark needs Python 3.9 or later in a script, but {sys.executable} is {version}")


@contextmanager
def stopping_on_error(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        stop(f"scalemark could not load {what}. {OUR_FAULT}: {cause}", traceback.format_exc())
