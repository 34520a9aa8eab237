"""Memory outside Python's heap, which lasts as long as any view of it.

Python's own `mmap` keeps a descriptor for each mapping. With one for each reply, an app would get
descriptors that `select` cannot take.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
from typing import Any

import numpy as np

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_LIBC.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_LIBC.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
# For one page that is read, the kernel may map so much around it.
_NEIGHBOURS_BYTES = 2 << 20
# `mallopt`'s parameters, and the most that the second one takes.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP = -1, -3, 32 << 20
_TUNING_VARIABLES = "GLIBC_TUNABLES", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"
_KEPT_HEAP_BYTES = 512 << 20


def keep_heap() -> None:
    """glibc gives each large tensor back to the kernel, and the first touch of a new page costs
    more than all that a message does with it. A user's own settings stand."""
    is_tuned = any(map(os.environ.get, _TUNING_VARIABLES))
    if not is_tuned and hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, _KEPT_HEAP_BYTES)


def disk_file() -> int:
    """It has no name, so nothing is left of it however this process ends."""
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def reopen(descriptor: int) -> int:
    """Unlike a duplicate, the new descriptor has locks of its own."""
    return os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)


class Region:
    def __init__(self, address: int, size: int, *keeps: object, is_writable: bool = False) -> None:
        """`keeps` are the objects that the memory depends on."""
        self.address, self.size, self._keeps = address, size, keeps
        data = address, not is_writable
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}

    def view(self) -> memoryview:
        return np.asarray(self).data


class Mapping(Region):
    """It keeps its file open, with the locks that the descriptor has."""

    def __init__(
        self, descriptor: int, size: int, *, is_writable: bool = False, is_copy: bool = False
    ) -> None:
        """What is written to a copy does not reach the file."""
        sharing = mmap.MAP_PRIVATE if is_copy else mmap.MAP_SHARED
        access = mmap.PROT_READ | (mmap.PROT_WRITE if is_writable else 0)
        address = _LIBC.mmap(None, size, access, sharing, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        super().__init__(address, size, is_writable=is_writable)

    def __del__(self, unmap: Any = _LIBC.munmap) -> None:
        if hasattr(self, "address"):
            unmap(self.address, self.size)


class DiskMapping(Mapping):
    def drop_pages(self, values: Any) -> None:
        """They count against this process's memory no more, and are read again when needed."""
        start = values.__array_interface__["data"][0]
        first = max(start - start % mmap.PAGESIZE - _NEIGHBOURS_BYTES, self.address)
        _LIBC.madvise(first, start + values.nbytes - first, mmap.MADV_DONTNEED)
