"""Run a command on a machine that forbids some kernel features, as a container's profile does.

python forbid.py namespaces,landlock COMMAND
"""

import ctypes
import errno
import os
import platform
import struct
import sys

CALLS = {
    "namespaces": {"x86_64": 272, "aarch64": 97}[platform.machine()],
    "landlock": 444,
}
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL, ALLOW = 0x50000 | errno.EPERM, 0x7FFF0000
PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP, FILTER = 38, 22, 2


def without(*features):
    """The prefix for a command."""
    return [sys.executable, __file__, ",".join(features)] if features else []


if __name__ == "__main__":
    program = [(LOAD_NUMBER, 0, 0, 0)]
    for feature in sys.argv[1].split(","):
        program += [(JUMP_IF_EQUAL, 0, 1, CALLS[feature]), (RETURN, 0, 0, FAIL)]
    program.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc, word = ctypes.CDLL(None), ctypes.c_ulong
    assert libc.prctl(PR_SET_NO_NEW_PRIVS, word(1), word(0), word(0), word(0)) == 0
    assert libc.prctl(PR_SET_SECCOMP, word(FILTER), header) == 0
    os.execvp(sys.argv[2], sys.argv[2:])
