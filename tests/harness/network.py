"""Cuts a test off from every other host."""

import contextlib
import ctypes
import os
import socket
import subprocess
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(status):
    if status != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextlib.contextmanager
def loopback_only():
    """Put this thread, and the processes that it starts, in a new network namespace. Needs root."""
    with Path("/proc/thread-self/ns/net").open("rb") as outside:
        _check(_libc.unshare(_CLONE_NEWNET))
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            assert [name for _, name in socket.if_nameindex()] == ["lo"]
            yield
        finally:
            _check(_libc.setns(outside.fileno(), _CLONE_NEWNET))
