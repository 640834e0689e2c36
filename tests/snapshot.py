import os
from pathlib import Path


def snapshot(folder):
    """Each entry's mode, time of change and contents."""
    found = {}
    for path in [Path(folder), *Path(folder).rglob("*")]:
        status = path.lstat()
        contents = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[str(path.relative_to(folder))] = (status.st_mode, status.st_mtime_ns, contents)
    return found
