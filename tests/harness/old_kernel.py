"""Becomes its arguments, on what looks to them like a kernel without Landlock and namespaces."""

import ctypes
import os
import platform
import struct
import sys

ON_OLD_KERNEL = [sys.executable, "-I", __file__]
# Landlock stays, as in Docker or for a user of Ubuntu 24.04.
WITHOUT_NAMESPACES = [*ON_OLD_KERNEL, "--landlock"]

_LANDLOCK, _CLONE3 = 444, 435
_UNSHARE, _CLONE = {"x86_64": (272, 56), "aarch64": (97, 220)}[platform.machine()]
_NEW_USER_NAMESPACE = 0x10000000
_LOAD, _IF_EQUAL, _IF_SET, _RETURN = 0x20, 0x15, 0x45, 6
_MISSING, _ALLOWED = 0x50000 | 38, 0x7FFF0000
# A seccomp filter. Each jump has the steps to skip if its test holds, and if not.
_STEPS = [
    (_LOAD, 0, 0, 0),
    (_IF_EQUAL, 5, 0, _LANDLOCK),
    (_IF_EQUAL, 4, 0, _CLONE3),
    (_IF_EQUAL, 3, 0, _UNSHARE),
    (_IF_EQUAL, 0, 3, _CLONE),
    (_LOAD, 0, 0, 16),
    (_IF_SET, 0, 1, _NEW_USER_NAMESPACE),
    (_RETURN, 0, 0, _MISSING),
    (_RETURN, 0, 0, _ALLOWED),
]

if __name__ == "__main__":
    if has_landlock := sys.argv[1] == "--landlock":
        del sys.argv[1], _STEPS[1]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _STEPS))
    program = struct.pack("HP", len(_STEPS), ctypes.addressof(code))
    libc = ctypes.CDLL(None)
    assert libc.prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert libc.prctl(22, ctypes.c_ulong(2), program) == 0
    assert libc.unshare(0) == -1
    assert (libc.syscall(_LANDLOCK, None, 0, 1) > 0) == has_landlock
    os.execv(sys.argv[1], sys.argv[1:])
