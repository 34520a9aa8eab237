"""The state of file objects: where they are, and what they hold if no named file does."""

from __future__ import annotations

import gc
import io
import os
import stat
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from .kind import HANDLE, Kind, UnsavableError, attribute_dict, referents

_PLAIN = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_PIECE = 1 << 20


class _Open(NamedTuple):
    # `None` for a file that is only written, at its end.
    position: int | None
    # Of a file without a name.
    content: bytes | None


def _tell(file: Any) -> int:
    try:
        return int(file.tell())
    except OSError:
        if not isinstance(file, io.TextIOWrapper):
            raise
    # A text file that `next` has read from tells its position only after a `seek`. So count the
    # characters that are left, and read up to them again.
    left = sum(map(len, iter(lambda: file.read(_PIECE), "")))
    file.seek(0)
    done = sum(map(len, iter(lambda: file.read(_PIECE), ""))) - left
    file.seek(0)
    while done:
        done -= len(file.read(min(done, _PIECE)))
    return int(file.tell())


def _facts(file: Any) -> os.stat_result | None:
    """`None` unless it stands directly for a descriptor."""
    inner = getattr(file, "buffer", file)
    is_plain = isinstance(getattr(inner, "raw", inner), io.FileIO)
    return os.fstat(file.fileno()) if isinstance(file, _PLAIN) and is_plain else None


def _read(file: Any) -> _Open | None:
    if file.closed:
        return None
    facts, content = _facts(file), None
    if facts and stat.S_ISCHR(facts.st_mode):
        return _Open(None, None)
    if file.readable() and not file.seekable():
        raise UnsavableError("it reads from a pipe")
    position = _tell(file) if file.readable() else None
    if facts and stat.S_ISREG(facts.st_mode) and not facts.st_nlink and file.writable():
        file.flush()
        content = Path(f"/proc/self/fd/{file.fileno()}").read_bytes()
    return _Open(position, content)


def _write(file: Any, state: _Open | None) -> None:
    if state is None:
        file.close()
        return
    facts = _facts(file)
    is_regular = facts is not None and stat.S_ISREG(facts.st_mode)
    if state.content is not None:
        file.flush()
        Path(f"/proc/self/fd/{file.fileno()}").write_bytes(state.content)
    # This also drops what has been read ahead, from a file that may have been restored since.
    if is_regular:
        file.seek(0, os.SEEK_END)
    if state.position is not None:
        file.seek(state.position)


def _reopen(name: str | None, mode: str, encoding: str | None) -> Any:
    """What the file holds by now stays in it."""
    if name is None:
        return tempfile.TemporaryFile(mode.replace("r", "w"), encoding=encoding)

    def opener(path: str, flags: int) -> int:
        return os.open(path, flags & ~(os.O_TRUNC | os.O_EXCL), 0o666)

    return open(name, mode, encoding=encoding, opener=opener)


def _reduce(file: Any) -> Any:
    if file.closed:
        return io.StringIO, (), (), None, None, _close
    facts, is_text = _facts(file), isinstance(file, io.TextIOWrapper)
    # A text file does not tell how it translates the ends of the lines that it reads.
    if not facts or not stat.S_ISREG(facts.st_mode) or (is_text and file.readable()):
        raise UnsavableError(f"it holds a {type(file).__name__} that a round has opened")
    name = str(Path(f"/proc/self/fd/{file.fileno()}").readlink()) if facts.st_nlink else None
    arguments = name, file.mode, file.encoding if is_text else None
    return _reopen, arguments, _read(file), None, None, _write


def _close(file: Any, _state: object) -> None:
    file.close()


def _read_buffer(buffer: Any) -> Any:
    return None if buffer.closed else buffer.__getstate__()[:-1]


def _write_buffer(buffer: Any, state: Any) -> None:
    buffer.close() if state is None else buffer.__setstate__((*state, None))


def _reduce_buffer(buffer: Any) -> Any:
    return _reduce(buffer) if buffer.closed else NotImplemented


def _wrapped_buffer(file: Any) -> Any:
    """A text stream may be a wrapper around bytes in memory."""
    inner = None if file.closed else getattr(file, "buffer", None)
    return [(".buffer", inner)] if isinstance(inner, io.BytesIO) else []


def _file_of(reader: Any) -> Any:
    for each in gc.get_referents(reader):
        if isinstance(each, io.IOBase):
            return each
    raise UnsavableError("it reads rows from something other than a file")


def _read_rows(reader: Any) -> int | None:
    return None if _file_of(reader).closed else int(reader.line_num)


def _write_rows(reader: Any, lines: int | None) -> None:
    """It counts a line only as it reads one. Its file restores its own position."""
    if lines is None or lines == reader.line_num:
        return
    position = _tell(file := _file_of(reader))
    while reader.line_num < lines:
        if next(reader, None) is None:
            file.seek(0)
            next(reader)
    file.seek(position)


CSV_READER = Kind(read=_read_rows, write=_write_rows, hidden=referents)
_FILE = Kind(read=_read, write=_write, hidden=_wrapped_buffer, reduce=_reduce)
_BUFFER = Kind(
    read=_read_buffer,
    write=_write_buffer,
    is_bulky=True,
    hidden=attribute_dict,
    reduce=_reduce_buffer,
)


def kind_of(file: Any) -> Kind:
    if isinstance(file, (io.BytesIO, io.StringIO)):
        return _BUFFER
    is_standard = isinstance(file, _PLAIN) and getattr(file, "name", None) in (
        *("<stdin>", "<stdout>", "<stderr>"),
        *(0, 1, 2),
    )
    return HANDLE if is_standard else _FILE
