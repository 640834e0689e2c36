"""mkdir, rm, mv, cp and touch in Python, so that a script's shell commands are redirected too.

    commands.py NAME ARGUMENTS

With an option that is not known here, the machine's own command runs.
"""

from __future__ import annotations

import getopt
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path


def mkdir(options: str, paths: list[str]) -> None:
    for path in paths:
        Path(path).mkdir(parents="p" in options, exist_ok="p" in options)


def rm(options: str, paths: list[str]) -> None:
    for path in map(Path, paths):
        if "r" in options.lower() and path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok="f" in options)


def touch(options: str, paths: list[str]) -> None:
    for path in paths:
        Path(path).touch()


def mv(options: str, paths: list[str]) -> None:
    for source, target in _pairs(paths):
        shutil.move(source, target)


def cp(options: str, paths: list[str]) -> None:
    for source, target in _pairs(paths):
        if os.path.isdir(source) and set(options) & set("rRa"):
            shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
        else:
            shutil.copy2(source, target)


def _pairs(paths: list[str]) -> list[tuple[str, str]]:
    *sources, target = paths
    if len(sources) == 1 and not os.path.isdir(target):
        return [(sources[0], target)]
    return [(path, os.path.join(target, os.path.basename(path.rstrip("/")))) for path in sources]


# By name: the function, and the options that it knows.
COMMANDS: dict[str, tuple[Callable[[str, list[str]], None], str]] = {
    "mkdir": (mkdir, "p"),
    "rm": (rm, "rRf"),
    "touch": (touch, ""),
    "mv": (mv, "f"),
    "cp": (cp, "rRafp"),
}


def main(name: str, arguments: list[str]) -> None:
    function, known = COMMANDS[name]
    try:
        options, paths = getopt.gnu_getopt(arguments, known)
    except getopt.GetoptError:
        options, paths = [], []
    if not paths:
        os.execvpe(name, [name, *arguments], {**os.environ, "PATH": os.defpath})
    try:
        function("".join(option for option, _ in options), paths)
    except OSError as error:
        sys.exit(f"{name}: {error}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
