"""Takes a script's ClientApp to the workers, with all that it has captured.

Ray pickles it for each message. So each message gets its own copy of the state that the script has
when it sends the message, and scripts count on that. Here it is pickled for each batch, and its
arrays lie in files. Those are written only when the arrays change, and each message maps them anew.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.machinery
import importlib.util
import itertools
import os
import pickle
import shutil
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..channel.frames import ALIGNMENT, LIBC
from ..channel.regions import Mapping
from ..compat import by_value
from . import shards
from .sources import Sources, file_of

_LEAST_MAPPED_BYTES = 4096
# A worker has its own.
_OWN_VARIABLES = ("UMBEL_", "LD_PRELOAD", "PWD", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


class _Place(NamedTuple):
    file: str
    offset: int
    size: int


class _Surroundings(NamedTuple):
    """What Ray's workers inherit from a script."""

    path: list[str]
    arguments: list[str]
    # The files of its own modules, by their names.
    modules: dict[str, str]
    folder: str
    variables: dict[str, str]
    # Pickled. Called once in each worker.
    first_call: bytes


class _ModulesByFile:
    """A script may have loaded a module from a file that its name does not lead to."""

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if not (file := self._files.get(name)):
            return None
        usual = importlib.machinery.PathFinder.find_spec(name)
        is_same = (
            usual and usual.origin and os.path.realpath(usual.origin) == os.path.realpath(file)
        )
        return None if is_same else importlib.util.spec_from_file_location(name, file)


def _address(buffer: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(np.frombuffer(buffer, np.uint8).ctypes.data)


def _map(path: Path) -> memoryview:
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        return Mapping(file.fileno(), size, is_writable=True, is_copy=True).view()


def _buffers(maps: dict[str, memoryview], places: list[_Place]) -> Iterator[memoryview]:
    return (maps[file][offset : offset + size] for file, offset, size in places)


class Sender:
    def __init__(
        self,
        folder: Path,
        app: object,
        inherited: dict[str, str],
        first_call: Callable[[], object] | None,
    ) -> None:
        """`inherited` are the variables that the script began with. `folder` is made here."""
        self._folder, self._app = folder, app
        changed = os.environ.items() - inherited.items()
        variables = {name: it for name, it in changed if not name.startswith(_OWN_VARIABLES)}
        paths = [str(Path(entry).absolute()) for entry in sys.path if isinstance(entry, str)]
        own = Sources(Path.cwd()).own_modules().items()
        modules = {name: str(Path(file_of(it)).absolute()) for name, it in own if "." not in name}
        self._around = tuple(
            _Surroundings(
                paths, sys.argv[:], modules, str(Path.cwd()), variables, by_value.dumps(first_call)
            )
        )
        self._lock = threading.Lock()
        self._names = map(str, itertools.count())
        self._ticks = itertools.count()
        self._name, self._stream, self._pickled_at = "", b"", -1
        self._places: list[_Place] = []
        self._maps: dict[str, memoryview] = {}
        folder.mkdir(mode=0o700, parents=True)

    def current(self, *, keeps_old: bool) -> str:
        """The path of a file that has the app as it is now."""
        asked_at = next(self._ticks)
        with self._lock:
            # Threads that ask together need only one look.
            if self._pickled_at < asked_at:
                self._pickled_at = next(self._ticks)
                self._update(keeps_old=keeps_old)
            return str(self._folder / self._name)

    def _update(self, *, keeps_old: bool) -> None:
        buffers: list[memoryview] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            buffers.extend([buffer.raw()] if buffer.raw().nbytes >= _LEAST_MAPPED_BYTES else [])
            return buffer.raw().nbytes < _LEAST_MAPPED_BYTES

        stream = by_value.dumps(self._app, stays_inside)
        known = itertools.chain(self._places, itertools.repeat(None))
        places = self._store([(it, self._unchanged(it, old)) for it, old in zip(buffers, known)])
        if (stream, places) == (self._stream, self._places):
            return
        self._name, self._stream, self._places = next(self._names), stream, places
        whole = self._around, list(map(tuple, places)), stream
        (self._folder / self._name).write_bytes(pickle.dumps(whole))
        needed = {self._name, *(place.file for place in places)}
        for path in [] if keeps_old else self._folder.iterdir():
            if path.name not in needed:
                self._maps.pop(path.name, None)
                path.unlink()

    def _unchanged(self, buffer: memoryview, old: _Place | None) -> _Place | None:
        if not old or old.size != buffer.nbytes:
            return None
        stored = self._maps[old.file][old.offset :]
        differs = LIBC.memcmp(_address(buffer), _address(stored), ctypes.c_size_t(old.size))
        return None if differs else old

    def _store(self, buffers: list[tuple[memoryview, _Place | None]]) -> list[_Place]:
        """Gives a place to each buffer that has none."""
        if all(place for _, place in buffers):
            return [place for _, place in buffers if place]
        path, places = self._folder / next(self._names), []
        with path.open("wb") as file:
            for buffer, place in buffers:
                if not place:
                    place = _Place(path.name, file.seek(-file.tell() % ALIGNMENT, 1), buffer.nbytes)
                    file.write(buffer)
                places.append(place)
        self._maps[path.name] = _map(path)
        return places

    def close(self) -> None:
        self._maps.clear()
        shutil.rmtree(self._folder, ignore_errors=True)


class _Template:
    """A program that has been unpickled once, so that a message copies only its own shards."""

    def __init__(self, stream: bytes, maps: dict[str, memoryview], places: list[_Place]) -> None:
        functions: list[Any] = []
        self._app = by_value.loads(stream, _buffers(maps, places), functions=functions)
        self.shards = shards.take_out(functions)
        self._spans = {name: (_address(it).value or 0, it.nbytes) for name, it in maps.items()}

    def copy(self, maps: dict[str, memoryview]) -> Any:
        def in_new_map(buffer: pickle.PickleBuffer) -> memoryview | None:
            raw = buffer.raw()
            address = raw.nbytes >= _LEAST_MAPPED_BYTES and (_address(raw).value or 0)
            for name, (start, size) in self._spans.items():
                if start <= address < start + size:
                    return maps[name][address - start :][: raw.nbytes]
            return None

        copier = by_value.Copier(in_new_map)
        app, stand_ins = copier.copy((self._app, [each for each, _ in self.shards]))
        # The copier holds the stand-ins. A cycle would keep the copy's memory after its message.
        vars(owner := functools.partial(app))["copier"], copier = copier, weakref.proxy(copier)
        for stand_in, (_, entries) in zip(stand_ins, self.shards):
            stand_in.fetch = lambda key, entries=entries: copier.copy(entries[key])
        return owner


class Receiver:
    def __init__(self) -> None:
        self._path = Path()
        self._places: list[_Place] = []
        self._files: set[str] = set()
        self._stream = b""
        self._template: _Template | None = None

    def load(self, name: str) -> Any:
        """A new copy of the app. What it writes to its arrays reaches no other."""
        if (path := Path(name)) != self._path:
            around, places, self._stream = pickle.loads(path.read_bytes())
            if path.parent != self._path.parent:
                self._enter(_Surroundings(*around))
            self._places = [_Place(*each) for each in places]
            self._files = {place.file for place in self._places}
            template = _Template(self._stream, self._maps(path), self._places)
            self._path, self._template = path, template if template.shards else None
        if self._template:
            return self._template.copy(self._maps(path))
        return by_value.loads(self._stream, _buffers(self._maps(path), self._places))

    def _maps(self, path: Path) -> dict[str, memoryview]:
        return {it: _map(path.with_name(it)) for it in self._files}

    @staticmethod
    def _enter(around: _Surroundings) -> None:
        sys.path[:] = dict.fromkeys([*around.path, *sys.path])
        # A module may parse them when it is imported.
        sys.argv[:] = around.arguments
        sys.meta_path.insert(0, _ModulesByFile(around.modules))
        os.chdir(around.folder)
        os.environ.update(around.variables)
        if first_call := by_value.loads(around.first_call):
            first_call()
