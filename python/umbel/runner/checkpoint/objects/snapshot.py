"""Pickles all that a ServerApp has computed, and puts it back into a new process.

A snapshot is a series of pickles, in the order in which they must be restored:

1. The modules that rounds have imported, what their imports may need, and the temporary files.
2. The settings of the process.
3. The state of each named object, and then `None`.
4. The loop's state, the shared generators, the fingerprints of unsaved objects, and a `_Rest`.
5. The variables of the main function, and the libraries' generators.
6. The order of each set in all that, and the position of each iterator over a list.

One of format 5 lacks the `_MARK` at its start. It has only the third and the fourth part, with a
list of what it could not save in the place of the `_Rest`.
"""

from __future__ import annotations

import builtins
import functools
import importlib
import itertools
import pickle
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import IO, Any, NamedTuple

import numpy as np

from ...app.imports import ImportHook
from ..circumstances import Circumstances, is_clock_reading
from . import call_stack, process_state, sets, strays
from .anchors import Anchor, Anchors
from .attributes import NAMESPACE, read_attributes, write_attributes
from .changes import Changes, read, refusal
from .kind import UnsavableError, package_of
from .kinds import Kinds
from .main_locals import MainLocals
from .pickling import Pickler, Sink
from .references import References
from .scratch import Scratch

_MARK = b"umbel 6\n"


class _AsAtStart(NamedTuple):
    """A value that no round has changed, and that may describe the attempt. See `_choose`."""

    value: object


class _Rest(NamedTuple):
    # `time.perf_counter`
    clock: float
    figures: list[Any]
    # The attributes that the app has given to its client manager's clients, by their ids.
    clients: dict[str, dict[str, Any]]
    # Each module or class with the names of the variables that a round has deleted.
    deleted: list[tuple[Any, set[str]]]
    # The objects that a round has given another class, each with that.
    classes: list[tuple[Any, type]]


@dataclass
class Loaded:
    extra: Any
    # From the interrupted attempt's clock at the checkpoint to this one's now.
    clock_shift: float
    # The names of objects that are not saved, and that this attempt has made differently.
    differing: list[str] = field(default_factory=list)
    # Those of opaque objects whose pickles differ, which may only be for an address in them.
    doubtful: list[str] = field(default_factory=list)
    # The names of flags and texts that this attempt has set otherwise, and keeps.
    flags: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)


@dataclass
class Surroundings:
    """What all trainings of an attempt share."""

    kinds: Kinds
    scratch: Scratch
    circumstances: Circumstances
    # The run's own. They differ between attempts on other hosts, and once they are resolved.
    folders: list[str]
    # Whether the first of two texts is the one that leads to the run's restored files.
    names_files: Callable[[str, str], bool] = lambda _old, _new: False


class Snapshots:
    """Made when a training begins, and closed when it ends."""

    def __init__(
        self, roots: dict[str, Any], around: Surroundings, clients: Mapping[str, Any]
    ) -> None:
        self._around, self._clients, self._sources = around, clients, around.kinds.sources
        self._anchors = Anchors(around.kinds)
        self._changes = Changes(self._anchors, around.kinds)
        self._lock = threading.RLock()
        # By each object's path: the values that may describe the attempt, or its variables' names.
        self._settings: dict[str, dict[Any, Any]] = {}
        self._names: dict[str, set[str]] = {}
        self._imported: list[str] = []
        self._trouble: Exception | None = None
        self._process = process_state.Settings()
        around.scratch.begin()

        self._anchors.add_roots(roots)
        self._add_modules()
        own = strays.own_objects(around.kinds, self._anchors.by_id)
        self._anchors.add_roots({**own, "builtins": builtins}, is_watched=True)
        self._anchors.add_hidden()
        self._look_at_anchors(since=0)
        self._generators = strays.LibraryGenerators(around.kinds, self._anchors.by_id)
        # A loop of the app's own has its variables among the roots.
        in_loop = [it.frame for it in roots.values() if isinstance(it, call_stack.Locals)]
        calls = [it for it in call_stack.callers(self._sources) if it.frame not in in_loop]
        self._locals = MainLocals(calls, self._anchors, around.kinds, around.circumstances)
        self._imports = ImportHook(self._is_looked_into, self._note_import)

    def close(self) -> None:
        self._imports.remove()

    def _add_modules(self) -> None:
        self._anchors.add_modules(self._sources.own_modules())
        self._anchors.add_hidden()
        self._anchors.add_modules(self._sources.watched_modules(), is_watched=True)
        self._anchors.add_hidden()

    def _look_at_anchors(self, since: int) -> None:
        for anchor in list(itertools.islice(self._anchors.by_path.values(), since, None)):
            if anchor.kind.read:
                self._changes.look_at(anchor)
            if anchor.kind.read and not (anchor.kind.is_bulky or anchor.is_watched):
                state = read(anchor)
                items = state.items() if type(state) is dict else []
                self._settings[anchor.path] = {key: it for key, it in items if self._is_setting(it)}
                if anchor.kind is NAMESPACE:
                    self._names[anchor.path] = set(state)

    def _is_looked_into(self, name: str, file: str) -> bool:
        return self._sources.is_own_file(file) or self._sources.is_watched_file(name, file)

    def _note_import(self, name: str) -> None:
        """What a module makes at import, it makes again when the next attempt imports it."""
        with self._lock:
            self._imported.append(name)
            since = len(self._anchors.by_path)
            try:
                self._add_modules()
                self._look_at_anchors(since)
            except Exception as error:
                self._trouble = self._trouble or error

    def _is_setting(self, value: object) -> bool:
        is_number = self._around.circumstances.cover_number(value) or is_clock_reading(value)
        return is_number or isinstance(value, (str, PurePath, bool))

    def _references(self, model: Mapping[str, bytes]) -> References:
        folders = self._around.folders + self._around.scratch.paths
        return References(self._anchors, folders, self._clients, model)

    def dump(self, file: Any, extra: object, model: Mapping[str, bytes]) -> None:
        """`extra` is saved along with the app's own state. The caller saves `model`."""
        with self._lock:
            self._require_all_in_view()
            self._changes.notice()
            scratch = self._around.scratch
            file.write(_MARK)
            changes = self._process.changes()
            first = changes.for_imports(), self._imported, scratch.save(), scratch.made_before
            pickle.dump(first, file, 5)
            references = self._references(model)
            pickler = Pickler(file, self._changes.owners(), self._around.kinds.reduce)
            pickler.persistent_id = references.refer  # type: ignore[method-assign]
            pickler.dump(changes)
            deleted = self._dump_states(pickler)
            clients = {cid: read_attributes(client) for cid, client in self._clients.items()}
            anchors = self._anchors.by_id.values()
            classes = [
                (it.thing, type(it.thing)) for it in anchors if type(it.thing) is not it.first_class
            ]
            figures = process_state.open_figures()
            rest = _Rest(time.perf_counter(), figures, clients, deleted, classes)
            pickler.dump((extra, process_state.generators(), self._changes.unchanged, rest))
            copied = pickler.memo.copy()
            for address in references.addresses & copied.keys():
                # matplotlib's objects know each other by their ids, and mend those when unpickled.
                if package_of(cls := type(copied[address][1])) != "matplotlib":
                    cause = f"the app keeps the id() of a {cls.__name__} that a round has made"
                    raise UnsavableError(cause)
            pickler.dump((self._locals.save(copied), self._generators.save(copied)))
            layouts = [(each, sets.layout_of(each)) for each in references.sets.values()]
            positions = [(each, each.__reduce__()[2:]) for each in references.iterators.values()]
            pickler.dump((layouts, positions))

    def _require_all_in_view(self) -> None:
        if self._trouble:
            raise self._trouble
        for name in self._sources.own_modules().keys() - self._anchors.modules:
            raise UnsavableError(f"a round has loaded the module {name} without importing it")
        call_stack.require_no_own_threads(self._sources)

    def _dump_states(self, pickler: Pickler) -> list[tuple[Any, set[str]]]:
        """One by one, so that a failure can be named. Return `_Rest.deleted`."""
        deleted = []
        for anchor, state in self._changes.states():
            for key, value in self._settings.get(anchor.path, {}).items():
                if state.get(key) is value:
                    state[key] = _AsAtStart(value)
            if anchor.path in self._names and (gone := self._names[anchor.path] - state.keys()):
                deleted.append((anchor.thing, gone))
            try:
                pickler.dump((anchor.thing, state))
            except OSError:
                raise
            except Exception as error:
                raise self._named_refusal(anchor, state, error) from None
        pickler.dump(None)
        return deleted

    def _named_refusal(self, anchor: Anchor, state: object, error: Exception) -> UnsavableError:
        """Names the attribute or the variable at fault, and not only its owner."""
        for step, child in anchor.kind.children(anchor.thing) if type(state) is dict else []:
            pickler = Pickler(Sink(has_checksum=False), {}, self._around.kinds.reduce)
            pickler.persistent_id = self._references({}).refer  # type: ignore[method-assign]
            try:
                pickler.dump(child)
            except Exception:
                path = anchor.path.removeprefix("module ") + step
                return refusal(Anchor(path, child, anchor.kind, anchor.is_watched), error)
        return refusal(anchor, error)

    def load(
        self, file: IO[bytes], model: Mapping[str, bytes], restore_files: Callable[[], object]
    ) -> Loaded:
        """The run's files are restored once no import can write to them any more."""
        if is_format_5 := file.read(len(_MARK)) != _MARK:
            file.seek(0)
        else:
            changes, imported, *temporary = pickle.load(file)
            changes.apply()
            for name in imported:
                importlib.import_module(name)
            self._around.scratch.restore(*temporary)
        unpickler = self._references(model).unpickler(file)
        if not is_format_5:
            unpickler.load().apply()
        states = list(iter(unpickler.load, None))
        extra, generators, unchanged, rest = unpickler.load()
        restore_files()

        loaded = Loaded(extra, 0.0 if is_format_5 else time.perf_counter() - rest.clock)
        for anchor in self._changes.made_differently(unchanged):
            is_data = anchor.kind.write or isinstance(anchor.thing, np.ndarray)
            # Under format 5, the app could not draw the same numbers again.
            (loaded.differing if is_data and not is_format_5 else loaded.doubtful).append(
                anchor.path
            )
        for thing, state in states:
            self._write(thing, state, loaded)
        if is_format_5:
            loaded.doubtful += rest
        else:
            self._load_rest(unpickler, rest, loaded)
        process_state.set_generators(generators)
        return loaded

    def _write(self, thing: object, state: Any, loaded: Loaded) -> None:
        anchor = self._anchors.by_id.get(id(thing))
        if not (anchor and anchor.kind.write):
            return
        marked = state.items() if type(state) is dict else []
        if olds := {key: old.value for key, old in marked if type(old) is _AsAtStart}:
            now, name = read(anchor), anchor.path.replace("'s ", ".").removeprefix("module ")
            for key, old in olds.items():
                variable = f"{name}.{key}".removesuffix(".cell_contents")
                state[key] = self._choose(loaded, variable, old, now.get(key, old))
            self._settings[anchor.path] = {key: state[key] for key in olds}
        self._changes.save_from_now_on(anchor)
        try:
            anchor.kind.write(thing, state)
        except Exception as error:
            raise UnsavableError(f"{anchor.path:.200} cannot be restored: {error!r}") from None

    def _choose(self, loaded: Loaded, name: str, old: object, new: object) -> Any:
        """Between the values that two attempts have given a variable before the training."""
        circumstances = self._around.circumstances
        if type(old) is type(new) and old == new:
            return new
        if type(old) is float and is_clock_reading(new):
            # The time since then is that which the attempts have worked.
            return old + loaded.clock_shift
        if isinstance(old, bool) or isinstance(new, bool):
            loaded.flags.append(name)
            return new
        if isinstance(old, (str, PurePath)) and self._around.names_files(str(old), str(new)):
            return old
        if isinstance(new, (str, PurePath)) and circumstances.explain(new):
            loaded.texts.append(name)
            return new
        return new if circumstances.cover_number(new) else old

    def _load_rest(self, unpickler: pickle.Unpickler, rest: _Rest, loaded: Loaded) -> None:
        for thing, cls in rest.classes:
            thing.__class__ = cls
        for owner, names in rest.deleted:
            for name in names & vars(owner).keys():
                delattr(owner, name)
        for cid in rest.clients.keys() & self._clients.keys():
            write_attributes(self._clients[cid], rest.clients[cid])
        process_state.keep_open(rest.figures)
        variables, generators = unpickler.load()
        self._locals.restore(variables, functools.partial(self._choose, loaded))
        self._generators.restore(generators)
        layouts, positions = unpickler.load()
        for members, layout in layouts:
            sets.arrange(members, layout)
        for iterator, position in positions:
            position and iterator.__setstate__(*position)
