"""A run's folder: `run.json`, one file a launch in `launches/`, and `logs/`."""

from __future__ import annotations

import errno
import fcntl
import itertools
import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from scalemark.errors import UsageError
from scalemark.plan.cells import Cell, Row
from scalemark.store.records import Launch, Manifest, Run
from scalemark_runners.protocol import FORMAT_VERSION, RankResult, write_json

MANIFEST = "run.json"
LAUNCHES = "launches"


def new_folder(name: str, parent: Path = Path("results")) -> Path:
    """Make a folder that no other run has, even one started in the same second."""
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"
    with _writing(parent):
        parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = parent / (stem if number == 1 else f"{stem}-{number}")
        with _writing(parent), suppress(FileExistsError):
            folder.mkdir()
            return folder
    raise AssertionError("count() has no end")


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot write to {folder}: {error.strerror}. Choose another --out."
        ) from None


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder against other runs. The kernel lets go when this process ends."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / ".lock", os.O_CREAT | os.O_RDWR, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another run is writing to {folder}. Choose another --out.") from None
        except OSError as error:
            # Lustre and NFS are often mounted without locks, and clusters keep results there.
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
        yield
    finally:
        os.close(descriptor)


def save_manifest(folder: Path, manifest: Manifest) -> None:
    write_json(folder / MANIFEST, manifest, indent=1)


def save_launch(folder: Path, launch: Launch) -> None:
    (folder / LAUNCHES).mkdir(exist_ok=True)
    write_json(folder / LAUNCHES / f"{launch.trial}_r{launch.repeat}.json", launch)


def read_run(folder: Path) -> Run:
    if not (folder / MANIFEST).is_file():
        problem = f"has no {MANIFEST}, so it is not a run" if folder.is_dir() else "is not a folder"
        raise UsageError(f"{folder} {problem}. Give the folder that `scalemark run` wrote.")
    with reading(folder / MANIFEST) as raw:
        rows = [Row(**{**row, "cell": Cell(**row["cell"])}) for row in raw["rows"]]
        manifest = Manifest(**{**raw, "rows": rows})
    launches = []
    for path in sorted((folder / LAUNCHES).glob("[!.]*.json")):
        with reading(path) as raw:
            launches.append(_launch(raw))
    return Run(manifest, launches)


def _launch(raw: dict[str, Any]) -> Launch:
    launch = Launch(**{**raw, "ranks": [RankResult(**rank) for rank in raw["ranks"]]})
    figures = [figure for rank in launch.ranks for figure in (rank.samples, rank.seconds)]
    if launch.status == "ok" and not (figures and all(0 < f < math.inf for f in figures)):
        raise ValueError("a launch that succeeded needs samples and seconds above zero")
    return launch


@contextmanager
def reading(path: Path) -> Iterator[dict[str, Any]]:
    """Give a record's JSON, and name the file if that, or what is built from it, is wrong."""
    try:
        raw = json.loads(path.read_bytes())
        if raw["format_version"] > FORMAT_VERSION:
            raise UsageError(
                f"{path} has format version {raw['format_version']}, and this scalemark reads up "
                f"to {FORMAT_VERSION}. Upgrade scalemark."
            )
        yield raw
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged ({type(error).__name__}: {error}).") from None
