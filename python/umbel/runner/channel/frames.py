"""Frames to and from Umbel. `crates/common/host/src/channel.rs` describes them."""

from __future__ import annotations

import ctypes
import json
import os
import socket
from typing import BinaryIO

from .fields import Received, Span

LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1
_MOST_FILES = 8
_PACKET_BYTES = 32 << 10
# Stands in the packet for JSON that is in the first file.
_IN_FILE = b"."
# Linux reads less than 2 GiB in one call.
_MOST_READ_BYTES = 1 << 30


def memory_file() -> BinaryIO:
    # Builds of Python for old systems, such as conda's, lack `os.memfd_create`.
    descriptor = LIBC.memfd_create(b"umbel", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "wb")


class PayloadWriter:
    """Gathers the large parts of a frame in a file."""

    def __init__(self) -> None:
        self.file = memory_file()
        self._size = 0
        # Keeping each object keeps its id from being used again.
        self._written: dict[int, tuple[bytes, Span]] = {}

    def add(self, data: bytes) -> Span:
        """An object is written only once, however many messages have it."""
        if id(data) not in self._written:
            self._written[id(data)] = data, (self._size, self.file.write(data))
            self._size += len(data)
        return self._written[id(data)][1]

    def __enter__(self) -> PayloadWriter:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()


class PayloadReader:
    """Closes its file when it is left."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.size = os.fstat(descriptor).st_size

    def read(self, *spans: Span) -> bytes:
        pieces = [
            os.pread(self._descriptor, min(_MOST_READ_BYTES, size - done), offset + done)
            for offset, size in spans
            for done in range(0, size, _MOST_READ_BYTES)
        ]
        return b"".join(pieces)

    def __enter__(self) -> PayloadReader:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)


class Channel:
    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        # The app may have set a default timeout for all sockets.
        self.socket.settimeout(None)

    @classmethod
    def from_input(cls) -> Channel:
        """Umbel passes the first channel as standard input, which the app must not see."""
        channel = cls(os.dup(0))
        with open(os.devnull) as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), 0)
        return channel

    def send(self, kind: str, fields: object, *files: BinaryIO | socket.socket) -> None:
        # Text that UTF-8 cannot hold raises here, in the app's own call.
        text = json.dumps({kind: fields}, ensure_ascii=False, allow_nan=False).encode()
        if len(text) > _PACKET_BYTES:
            with memory_file() as overflow:
                overflow.write(text)
                self._send(_IN_FILE, overflow, *files)
        else:
            self._send(text, *files)

    def _send(self, packet: bytes, *files: BinaryIO | socket.socket) -> None:
        for file in files:
            if not isinstance(file, socket.socket):
                file.flush()
        socket.send_fds(self.socket, [packet], [file.fileno() for file in files])

    def receive(self) -> Received:
        """Return a frame's kind, fields and files. Raise `EOFError` if Umbel has closed its end."""
        try:
            packet, descriptors, _, _ = socket.recv_fds(self.socket, _PACKET_BYTES, _MOST_FILES)
        except ConnectionResetError:
            packet = b""
        if not packet:
            raise EOFError("the connection to Umbel has closed")
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if packet == _IN_FILE:
            with PayloadReader(descriptors.pop(0)) as overflow:
                packet = overflow.read((0, overflow.size))
        ((kind, fields),) = json.loads(packet).items()
        return kind, fields, descriptors

    def close(self) -> None:
        self.socket.close()
