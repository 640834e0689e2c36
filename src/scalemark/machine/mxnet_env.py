"""MXNet's own Python environment: it needs an older NumPy, and cannot sit beside PyTorch."""

from __future__ import annotations

import fcntl
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from scalemark.errors import ScalemarkError, UsageError, unknown
from scalemark.machine import pip_settings

REQUIREMENTS = Path(__file__).with_name("requirements")
DOWNLOADS = {"cpu": "0.2 GB", "cuda": "2.5 GB"}
PYTHONS = ("3.11", "3.10")
READY = "ready"
DRIVER_LIBRARY = "libcuda.so.1"
# Compiler run-times that libmxnet expects of the system, and which other wheels carry a copy of.
SPARE_LIBRARIES = {
    "libquadmath.so.0": "numpy==1.23.5",
    "libgomp.so.1": "scikit-learn==1.3.2",
}
OWN_PYTHON = "or set SCALEMARK_MXNET_PYTHON to a Python that has MXNet and GluonCV"


class MxnetUnavailable(ScalemarkError):
    """MXNet cannot be had here. Its cells are skipped with this message as their reason."""


@dataclass(frozen=True)
class Interpreter:
    """A Python, and the environment variables that it must be started with."""

    python: Path
    variables: dict[str, str] = field(default_factory=dict)


def cache_dir() -> Path:
    if named := os.environ.get("SCALEMARK_CACHE"):
        return Path(named).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "scalemark"


def find(device_type: str, python: str | None = None) -> Interpreter | None:
    """The Python that the user named, or else the environment if it is already built."""
    if named := python or os.environ.get("SCALEMARK_MXNET_PYTHON"):
        found = shutil.which(os.path.expanduser(named))
        if found is None:
            raise UsageError(
                f'the Python for MXNet, "{named}", is not a program. Name an interpreter such as '
                "ENV/bin/python, or name none (see SCALEMARK_MXNET_PYTHON) to have one built."
            )
        # Not resolved: a virtual environment's Python is a link that leads out of it.
        return Interpreter(Path(found).absolute())
    folder = _folder(device_type)
    built = os.path.exists(folder / READY) and os.path.exists(folder / "bin/python")
    return _interpreter(folder) if built else None


def ensure(
    device_type: str, python: str | None = None, say: Callable[[str], None] = lambda _: None
) -> Interpreter:
    """Like `find`, but build the environment if there is none."""
    if found := find(device_type, python):
        return found
    if sys.platform != "linux" or (device_type == "cuda" and platform.machine() != "x86_64"):
        raise MxnetUnavailable(
            f"MXNet has no {device_type} wheel for this system. Use x86-64 Linux, {OWN_PYTHON}."
        )
    folder = _folder(device_type)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _locked(folder.with_suffix(".lock"), say):
            return find(device_type) or _build(device_type, folder, say)
    except OSError as error:
        raise MxnetUnavailable(
            f"cannot build MXNet's environment in {folder.parent} ({error.strerror}). "
            "Set SCALEMARK_CACHE to a writable folder with free space."
        ) from error


def missing_libraries(interpreter: Interpreter) -> list[str]:
    """Shared libraries that libmxnet needs and the loader cannot find."""
    locate = "import importlib.util as u; print(u.find_spec('mxnet').origin)"
    located = _run([interpreter.python, "-c", locate], interpreter.variables)
    library = Path(located.stdout.strip()).with_name("libmxnet.so") if located.stdout else None
    if located.returncode or library is None or not shutil.which("ldd"):
        return []
    listing = _run(["ldd", library], interpreter.variables).stdout
    return sorted(set(re.findall(r"(\S+) => not found", listing)))


def base_python() -> str:
    """A Python old enough for MXNet, or else a version for uv to find or download."""
    if "{}.{}".format(*sys.version_info) in PYTHONS:
        return sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    probe = "import ctypes, ssl, sys; print(sys.executable)"
    for version in PYTHONS:
        name = f"python{version}"
        # pyenv puts a shim for each version on PATH, but only the selected version's runs.
        for candidate in (shutil.which(name), *pyenv.glob(f"versions/{version}*/bin/{name}")):
            if candidate and (found := _run([candidate, "-I", "-c", probe]).stdout.strip()):
                return found
    return ">=3.10,<3.12"


def _requirements(device_type: str) -> list[Path]:
    if device_type not in DOWNLOADS:
        raise UsageError(unknown("device type", device_type, DOWNLOADS))
    return [REQUIREMENTS / "common.txt", REQUIREMENTS / f"{device_type}.txt"]


def _folder(device_type: str) -> Path:
    """Named after the pins, so that two versions of scalemark can share one cache."""
    pins = b"".join(path.read_bytes() for path in _requirements(device_type))
    digest = hashlib.sha256(pins + platform.machine().encode()).hexdigest()[:8]
    return cache_dir() / f"mxnet-{device_type}-{digest}"


def _interpreter(folder: Path) -> Interpreter:
    folders = [*sorted(folder.glob("lib/*/site-packages/nvidia/*/lib")), *folder.glob("spare/lib")]
    if not folders:
        return Interpreter(folder / "bin/python")
    # Containers often reach the driver only through the inherited path.
    paths = [*map(str, folders), os.environ.get("LD_LIBRARY_PATH", "")]
    return Interpreter(folder / "bin/python", {"LD_LIBRARY_PATH": ":".join(filter(None, paths))})


@contextmanager
def _locked(path: Path, say: Callable[[str], None]) -> Iterator[None]:
    with path.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("Waiting for another scalemark that is building MXNet's environment.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _build(device_type: str, folder: Path, say: Callable[[str], None]) -> Interpreter:
    say(f"Building MXNet's environment in {folder} (once; about {DOWNLOADS[device_type]}).")
    # Whatever is here was left by an interrupted build. uv's cache keeps its downloads.
    shutil.rmtree(folder, ignore_errors=True)
    folder.with_suffix(".log").write_text("")
    _uv(
        folder,
        ["venv", "--no-project", "--python", base_python(), folder],
        "MXNet needs Python 3.10 or 3.11, and none could be set up",
        "Install one",
    )
    # The lists are complete, and following GluonCV's own would bring the desktop OpenCV.
    lists = [part for path in _requirements(device_type) for part in ("-r", path.name)]
    _install(folder, ["--compile-bytecode", *lists])
    for name in missing_libraries(_interpreter(folder)):
        if name in SPARE_LIBRARIES:
            supply_library(folder, name)
    _check(folder)
    (folder / READY).touch()
    return _interpreter(folder)


def supply_library(folder: Path, name: str) -> None:
    """Stand a wheel's copy in for a system library, since installing one would need root."""
    spare = folder / "spare"
    _install(folder, ["--target", spare / "wheels", SPARE_LIBRARIES[name]])
    if copy := next(spare.glob(f"wheels/*.libs/{name.split('.')[0]}-*"), None):
        (spare / "lib").mkdir(exist_ok=True)
        (spare / "lib" / name).symlink_to(copy)


def _check(folder: Path) -> None:
    interpreter = _interpreter(folder)
    missing = missing_libraries(interpreter)
    if lacking := [name for name in missing if name != DRIVER_LIBRARY]:
        raise MxnetUnavailable(f"MXNet needs {', '.join(lacking)}. Install that, {OWN_PYTHON}.")
    # The CUDA build may be prepared on a node with no driver, where it cannot be imported.
    if not missing:
        command = [str(interpreter.python), "-I", "-c", "import mxnet, gluoncv"]
        done = _run(command, interpreter.variables)
        if done.returncode:
            cause = (done.stderr.strip() or f"exit status {done.returncode}").splitlines()[-1]
            raise MxnetUnavailable(
                f"MXNet was installed but does not import ({cause}). Fix that, {OWN_PYTHON}."
            )


def _install(folder: Path, arguments: list[str | Path]) -> None:
    _uv(
        folder,
        ["pip", "install", "--python", folder / "bin/python", "--no-deps", *arguments],
        "MXNet could not be installed",
        "Check the network, pip's index-url and the free disk space",
    )


def _uv(folder: Path, arguments: list[str | Path], failure: str, remedy: str) -> None:
    # uv splits some paths at spaces, so the lists are named from inside their own folder.
    command = [_uv_program(), "--color", "never", "--directory", REQUIREMENTS, *arguments]
    done = _run(command, {"UV_HTTP_TIMEOUT": "300", **pip_settings.uv_variables()})
    output = re.sub(r"(?<=://)[^/\s]+@", "", done.stderr)
    log = folder.with_suffix(".log")
    with log.open("a", encoding="utf-8") as file:
        file.write(output)
    if done.returncode:
        last = (output.strip() or f"exit status {done.returncode}").splitlines()[-1]
        cause = re.sub(r"^\W*(error:|cause:|Caused by:)?\s*", "", last)[:160]
        raise MxnetUnavailable(f"{failure} ({cause}; see {log}). {remedy}, {OWN_PYTHON}.")


def _uv_program() -> str:
    try:
        from uv import find_uv_bin

        return find_uv_bin()
    except (ImportError, FileNotFoundError):
        if program := shutil.which("uv"):
            return program
    raise MxnetUnavailable(f"MXNet's environment is built with uv. Install uv, {OWN_PYTHON}.")


def _run(
    command: Sequence[str | Path], variables: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    # With DMLC_ROLE set, importing MXNet would start a server and never return.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "PYTHONHOME", "DMLC_ROLE")
    }
    return subprocess.run(
        command,
        env={**inherited, **(variables or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
