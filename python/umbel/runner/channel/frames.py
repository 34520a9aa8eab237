"""Frames to and from Umbel. `crates/common/host/src/channel.rs` describes them."""

from __future__ import annotations

import ctypes
import json
import os
import socket
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from .fields import Received, Span

# A process whose NumPy is broken must still be able to say so.
if TYPE_CHECKING:
    from ..compat.shortcuts.npy import Buffer

LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1
_MOST_FILES = 32
_PACKET_BYTES = 32 << 10
# Stands in the packet for JSON that is in the first file.
_IN_FILE = b"."
# Linux reads less than 2 GiB in one call.
_MOST_READ_BYTES = 1 << 30
# NumPy reads values more slowly unless they start at such a multiple.
ALIGNMENT = 64
_to_json = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, check_circular=False, separators=(",", ":")
).encode


def encodable(text: str) -> str:
    """Puts `?` for what UTF-8 cannot hold, such as the stray bytes in a file's name."""
    return text.encode(errors="replace").decode()


def memory_file(name: bytes = b"umbel") -> int:
    # Builds of Python for old systems, such as conda's, lack `os.memfd_create`.
    descriptor: int = LIBC.memfd_create(name, _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class PayloadWriter:
    """Gathers the large parts of a frame."""

    def __init__(self, alignment: int = ALIGNMENT) -> None:
        # Each with its offset. Keeping an object also keeps its id from being used again.
        self.parts: list[tuple[int, Buffer]] = []
        self.size = 0
        # Whether it has other bytes than those of arrays.
        self.has_values = False
        self._alignment = alignment
        self._spans: dict[int, Span] = {}

    def add_array(self, data: Buffer) -> Span:
        """An object is written only once, however many messages have it."""
        if id(data) not in self._spans:
            offset = self.size + -self.size % self._alignment
            self.parts.append((offset, data))
            self._spans[id(data)], self.size = (offset, len(data)), offset + len(data)
        return self._spans[id(data)]

    def add(self, data: bytes) -> Span:
        self.has_values = True
        return self.add_array(data)

    def write_to(self, descriptor: int) -> None:
        for offset, data in self.parts:
            done = os.pwrite(descriptor, data, offset)
            while done < len(data):
                done += os.pwrite(descriptor, memoryview(data)[done:], offset + done)

    def to_file(self, descriptor: int, mode: int | None = None) -> int:
        """Fill an empty file, and return it. It is closed if that fails."""
        try:
            if self.size:
                os.ftruncate(descriptor, self.size)
                self.write_to(descriptor)
            if mode:
                os.fchmod(descriptor, mode)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor


def file_with(data: bytes) -> int:
    (payload := PayloadWriter()).add(data)
    return payload.to_file(memory_file())


class PayloadReader:
    """Closes its file when it is left."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.facts = os.fstat(descriptor)
        self.size = self.facts.st_size

    def read(self, *spans: Span) -> bytes:
        if len(spans) == 1 and spans[0][1] <= _MOST_READ_BYTES:
            return os.pread(self.descriptor, spans[0][1], spans[0][0])
        return b"".join([os.pread(self.descriptor, size, at) for at, size in _pieces(spans)])

    def read_into(self, spans: Iterable[Span], target: memoryview) -> None:
        for offset, size in _pieces(spans):
            if os.preadv(self.descriptor, [target[:size]], offset) != size:
                raise OSError("a payload is shorter than its frame says")
            target = target[size:]

    def copy(self, spans: Iterable[Span], descriptor: int, offset: int) -> None:
        """The kernel does this, so it takes no memory of this process."""
        os.lseek(descriptor, offset, os.SEEK_SET)
        for start, size in _pieces(spans):
            if os.sendfile(descriptor, self.descriptor, start, size) != size:
                raise OSError("a part of a payload was not written")

    def __enter__(self) -> PayloadReader:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)


def _pieces(spans: Iterable[Span]) -> Iterator[tuple[int, int]]:
    for offset, size in spans:
        for done in range(0, size, _MOST_READ_BYTES):
            yield offset + done, min(_MOST_READ_BYTES, size - done)


class Channel:
    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        # The app may have set a default timeout for all sockets.
        self.socket.settimeout(None)

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls(one.detach()), cls(other.detach())

    @classmethod
    def from_input(cls) -> Channel:
        """Umbel passes the first channel as standard input, which the app must not see."""
        channel = cls(os.dup(0))
        with open(os.devnull) as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), 0)
        return channel

    def send(self, kind: str, fields: object, *descriptors: int) -> None:
        # Text that UTF-8 cannot hold raises here, in the app's own call.
        text = _to_json({kind: fields}).encode()
        if len(text) > _PACKET_BYTES:
            with PayloadReader(file_with(text)) as overflow:
                socket.send_fds(self.socket, [_IN_FILE], [overflow.descriptor, *descriptors])
        else:
            socket.send_fds(self.socket, [text], descriptors)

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
        ((kind, fields),) = json.loads(packet.decode()).items()
        return kind, fields, descriptors

    def close(self) -> None:
        self.socket.close()
