"""A view of all files in which every change goes to a throwaway folder: Linux's overlayfs.

    overlay.py make OPTIONS        builds the view, and keeps it until standard input closes
    overlay.py enter PID COMMAND   runs the command in the view that this process keeps

It is run by its path, and imports nothing of scalemark.
"""

from __future__ import annotations

import ctypes
import json
import os
import platform
import re
import shutil
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

CLONE_NEWNS = 0x20000
CLONE_NEWUSER = 0x10000000
MS_RDONLY = 1
MS_REMOUNT = 32
MS_BIND = 1 << 12
MS_REC = 1 << 14
MS_UNBINDABLE = 1 << 17
MS_PRIVATE = 1 << 18
MNT_DETACH = 2
SYS_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41, "ppc64le": 203}
# A user namespace may not clear these, so a remount must repeat them.
LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC
KERNEL_FOLDERS = (Path("/dev"), Path("/proc"), Path("/sys"))
# A folder that the kernel cannot overlay as a whole costs a mount or a copy for each entry.
MAX_ENTRIES = 1000
MAX_COPIED_BYTES = 1 << 20

libc = ctypes.CDLL(None, use_errno=True)


def checked(status: int, action: str) -> None:
    if status != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"cannot {action}: {os.strerror(number)}")


def mount(source: Path | str, target: Path, flags: int, kind: str = "", options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    checked(libc.mount(*names, ctypes.c_ulong(flags), options.encode()), f"mount {source}")


def unshare() -> bool:
    """Get a private mount namespace. Returns whether that took a user namespace."""
    if libc.unshare(CLONE_NEWNS) == 0:
        return False
    user, group = os.geteuid(), os.getegid()
    checked(libc.unshare(CLONE_NEWUSER | CLONE_NEWNS), "make a mount namespace")
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return True


def mount_points() -> set[Path]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    names = (
        re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), line.split(b" ")[4])
        for line in lines
    )
    return {Path(os.fsdecode(name)) for name in names}


def sockets() -> set[Path]:
    """A socket takes no connection through an overlay, and name services and drivers use them."""
    names = re.findall(rb" (/.*)", Path("/proc/net/unix").read_bytes())
    return {Path(os.path.realpath(os.fsdecode(name))) for name in set(names)}


class NewRoot:
    """Mirrors this machine's folders under `folder`/root, which then becomes the root."""

    def __init__(self, folder: Path, likely: list[Path], unprivileged: bool) -> None:
        self._folder, self._likely, self._unprivileged = folder, likely, unprivileged
        self._mounts = mount_points()
        self._root = folder / "root"
        self._root.mkdir()
        # Or a recursive bind of the temporary folder would take in the view itself.
        mount("tmpfs", self._root, 0, "tmpfs")
        mount("", self._root, MS_UNBINDABLE)

    def cover(self, path: Path) -> None:
        """Show the path, and all below it, so that no change reaches the original."""
        if path in KERNEL_FOLDERS:
            self.bind(path)
            return
        if not os.path.exists(path):
            return
        if not path.is_dir():
            self._cover_file(path)
            return
        below = {each for each in self._mounts if path in each.parents}
        if not self._overlay(path):
            if below and self._rebuild(path):
                return
            self._bind_read_only(path)
        for each in below:
            if below.isdisjoint(each.parents):
                self.cover(each)

    def bind(self, path: Path) -> None:
        """Show the original."""
        mount(path, self._inside(path), MS_BIND | MS_REC)

    def mark(self, name: str) -> None:
        """Make a file that exists only in the view."""
        mount("tmpfs", self._inside(self._root), 0, "tmpfs")
        (self._inside(self._root) / name).touch()

    def switch(self) -> None:
        os.chdir(self._root)
        number = SYS_PIVOT_ROOT.get(platform.machine(), -1)
        checked(libc.syscall(number, b".", b"."), "change the root folder")
        checked(libc.umount2(b".", MNT_DETACH), "let go of the old root folder")

    def _inside(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def _new_folder(self, like: Path) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        folder.chmod(like.stat().st_mode | stat.S_IRWXU)
        return folder

    def _overlay(self, path: Path) -> bool:
        if os.statvfs(path).f_flag & os.ST_RDONLY:
            return False
        upper, work = self._new_folder(path), self._new_folder(self._folder)
        # With no `volatile`, ending a launch would wait until the whole disk was synced.
        options = "volatile,redirect_dir=on,metacopy=on"
        if self._unprivileged:
            options = "volatile,userxattr"
            self._make_likely_folders(path, upper)
        # By descriptor, since a name may hold the commas and colons that separate options.
        layers = {"lowerdir": path, "upperdir": upper, "workdir": work}
        opened = {name: os.open(layer, os.O_PATH) for name, layer in layers.items()}
        options += "".join(f",{name}=/proc/self/fd/{number}" for name, number in opened.items())
        try:
            mount("overlay", self._inside(path), 0, "overlay", options)
        except OSError:
            return False
        finally:
            for number in opened.values():
                os.close(number)
        return True

    def _make_likely_folders(self, lower: Path, upper: Path) -> None:
        """In a user namespace, the kernel cannot itself write below another owner's folder."""
        for path in self._likely:
            if lower in path.parents:
                (upper / path.relative_to(lower)).mkdir(parents=True, exist_ok=True)

    def _rebuild(self, path: Path) -> bool:
        """In a user namespace, a folder with a mount below it must be covered entry by entry."""
        try:
            entries = list(path.iterdir())
        except OSError:
            return False
        if len(entries) > MAX_ENTRIES:
            return False
        mount(self._new_folder(path), self._inside(path), MS_BIND)
        for entry in entries:
            if os.path.islink(entry):
                self._inside(entry).symlink_to(entry.readlink())
            elif os.path.isdir(entry):
                self._inside(entry).mkdir()
                self.cover(entry)
            elif _is_small_and_writable(entry):
                shutil.copy2(entry, self._inside(entry))
            else:
                self._inside(entry).touch()
                self.cover(entry)
        return True

    def _cover_file(self, path: Path) -> None:
        if _is_small_and_writable(path):
            copy = shutil.copy2(path, self._new_folder(self._folder))
            mount(copy, self._inside(path), MS_BIND)
        else:
            self._bind_read_only(path)

    def _bind_read_only(self, path: Path) -> None:
        self.bind(path)
        locked = os.statvfs(path).f_flag & LOCKED_FLAGS
        mount(path, self._inside(path), MS_REMOUNT | MS_BIND | MS_RDONLY | locked)


def _is_small_and_writable(path: Path) -> bool:
    is_ours = os.path.isfile(path) and os.access(path, os.R_OK | os.W_OK)
    return is_ours and path.stat().st_size <= MAX_COPIED_BYTES


def make(folder: str, writable: list[str], likely: list[str], mark: str) -> None:
    """`likely` are folders that the command is likely to write in."""
    here = Path.cwd()
    could_write = os.access(here, os.W_OK)
    unprivileged = unshare()
    mount("", Path("/"), MS_REC | MS_PRIVATE)
    if unprivileged:
        # An overlay would mount without them, and then fail when a folder is replaced.
        os.setxattr(folder, "user.scalemark", b"")
    root = NewRoot(Path(folder), list(map(Path, likely)), unprivileged)
    root.cover(Path("/"))
    if any(each in here.parents for each in KERNEL_FOLDERS):
        root.cover(here)
    for path in sockets():
        with suppress(OSError):
            if path.is_socket():
                root.bind(path)
    for name in sorted(writable):
        root.bind(Path(name))
    root.mark(mark)
    root.switch()
    if could_write:
        tempfile.TemporaryFile(dir=here).close()


def enter(pid: str, command: list[str]) -> None:
    here = os.getcwd()
    namespaces = {kind: os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("user", "mnt")}
    for kind, number in namespaces.items():
        if not os.path.samestat(os.fstat(number), os.stat(f"/proc/self/ns/{kind}")):
            checked(libc.setns(number, 0), "enter the view of the files")
    os.chdir(here)
    os.execvp(command[0], command)


if __name__ == "__main__":
    try:
        if sys.argv[1] == "enter":
            enter(sys.argv[2], sys.argv[3:])
        make(**json.loads(sys.argv[2]))
    except OSError as error:
        sys.exit(f"{error.strerror}: {error.filename}" if error.filename else error.strerror)
    print("ready", flush=True)
    sys.stdin.read()
