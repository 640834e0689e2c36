"""Change the folders 0, 1, 2... at random, and print all that can be seen after each change."""

import contextlib
import glob
import os
import random
import shutil
import sys
from pathlib import Path

NAMES = ["a", "b", "d", "d/a", "d/b", "d/e", "d/e/a", "f", "f/a", "link", "link/a", "d/../b"]


def append(a, b):
    with open(a, "a") as file:
        file.write(b)


def patch(a, b):
    with open(a, "r+") as file:
        file.write("#")


def inside(a, b):
    with contextlib.chdir(a):
        Path("a").write_text(os.path.basename(os.getcwd()))


CHANGES = {
    "write": lambda a, b: Path(a).write_text(b),
    "append": append,
    "patch": patch,
    "inside": inside,
    "create": lambda a, b: Path(a).touch(exist_ok=False),
    "truncate": lambda a, b: os.truncate(a, 1),
    "chmod": lambda a, b: os.path.isfile(a) and os.chmod(a, 0o700),
    "remove": lambda a, b: os.remove(a),
    "rmdir": lambda a, b: os.rmdir(a),
    "rmtree": lambda a, b: shutil.rmtree(a),
    "mkdir": lambda a, b: os.mkdir(a),
    "makedirs": lambda a, b: os.makedirs(a, exist_ok=True),
    "rename": lambda a, b: os.rename(a, b),
    "replace": lambda a, b: Path(a).replace(b),
    "copy": lambda a, b: shutil.copy2(a, b),
    "symlink": lambda a, b: os.symlink(os.path.basename(b), a),
}


def seen():
    found = []
    for folder, folders, files in os.walk("."):
        for path in (Path(folder, name) for name in folders + files):
            facts = [str(path), path.is_symlink() and str(path.readlink()), os.path.isdir(path)]
            if os.path.isfile(path):
                facts += [path.read_text(), oct(path.stat().st_mode)]
            found.append(facts)
    return sorted(found, key=str), sorted(glob.glob("*/*"))


for seed in range(int(sys.argv[1])):
    dice = random.Random(seed)
    with contextlib.chdir(str(seed)):
        for _ in range(25):
            name, a, b = dice.choice(list(CHANGES)), dice.choice(NAMES), dice.choice(NAMES)
            try:
                CHANGES[name](a, b)
                result = "done"
            except OSError:
                result = "failed"
            print(seed, name, a, b, result, seen())
