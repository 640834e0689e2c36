"""Run a command that the kernel forbids to write anywhere but below some paths: Linux's Landlock.

    landlock.py PATHS COMMAND

It is run by its path, and imports nothing of scalemark.
"""

from __future__ import annotations

import ctypes
import errno
import json
import os
import platform
import struct
import sys

# The same on every architecture.
SYS_CREATE_RULESET = 444
SYS_ADD_RULE = 445
SYS_RESTRICT_SELF = 446
ASK_VERSION = 1
RULE_PATH_BENEATH = 1
PR_SET_NO_NEW_PRIVS = 38
PR_SET_SECCOMP = 22
SECCOMP_MODE_FILTER = 2
SYS_TRUNCATE = {"x86_64": 76, "aarch64": 45, "ppc64le": 92}

WRITE_FILE = 1 << 1
# Bits 4 to 12: remove a folder or a file, and make each of the seven kinds of entry.
REMOVE_AND_MAKE = 0b1_1111_1111_0000
MOVE_BETWEEN_FOLDERS = 1 << 13
TRUNCATE = 1 << 14
# By the version of Landlock that first had them.
RIGHTS = {1: WRITE_FILE | REMOVE_AND_MAKE, 2: MOVE_BETWEEN_FOLDERS, 3: TRUNCATE}

libc = ctypes.CDLL(None, use_errno=True)


def call(number: int, *arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = libc.syscall(number, *words)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"cannot use Landlock: {os.strerror(ctypes.get_errno())}")
    return result


def restrict(writable: list[str], version: int) -> None:
    rights = sum(bits for since, bits in RIGHTS.items() if since <= version)
    ruleset = call(SYS_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for path in writable:
        allowed = rights if os.path.isdir(path) else rights & (WRITE_FILE | TRUNCATE)
        rule = struct.pack("=Qi", allowed, os.open(path, os.O_PATH))
        call(SYS_ADD_RULE, ruleset, RULE_PATH_BENEATH, rule, 0)
    libc.prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    call(SYS_RESTRICT_SELF, ruleset, 0)
    if not rights & TRUNCATE:
        refuse_truncate()


def refuse_truncate() -> None:
    """By a seccomp filter. Before Linux 6.2, Landlock lets this call empty any file."""
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    refuse, allow = 0x50000 | errno.EACCES, 0x7FFF0000
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, SYS_TRUNCATE[platform.machine()]),
        (give, 0, 0, refuse),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    if libc.prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), program):
        raise OSError(ctypes.get_errno(), "this Landlock cannot stop a file from being emptied")


if __name__ == "__main__":
    try:
        restrict(json.loads(sys.argv[1]), call(SYS_CREATE_RULESET, None, 0, ASK_VERSION))
        os.execvp(sys.argv[2], sys.argv[2:])
    except OSError as error:
        sys.exit(f"{error.strerror}: {error.filename}" if error.filename else error.strerror)
