"""Notices what messages do to the app's global variables, which the nodes of a worker share.

`crates/runner/src/workers/host/globals.rs` draws the consequences.
"""

from __future__ import annotations

import array
import collections
import collections.abc
import contextlib
import gc
import io
import itertools
import operator
import os
import sys
import types
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from ..app.sources import CONNECTION_PACKAGES, Sources
from ..channel import fields
from . import seeding

# A cache may be filled in several steps. A variable that changes so often is none.
_MOST_FILLS = 3
# The part of a variable that is looked at after each message.
_MOST_REFERENCES, _MOST_PROBES, _MOST_SAMPLES = 5000, 400, 4096
# A variable with more has one for each node, and each keeps its place between messages.
_MOST_GENERATORS = 8
_PLAIN = frozenset([bool, bytes, complex, float, int, str, type(None)])
_CODE = (types.ModuleType, types.CodeType, types.FrameType, types.BuiltinFunctionType)
_IDLE_PACKAGES = CONNECTION_PACKAGES | {
    "_abc",
    "enum",
    "os",
    "re",
    "threading",
    "typing",
    "weakref",
}
_RUN_DIR = "UMBEL_RUN_DIR"


def _checksum(numbers: Any) -> int:
    if numbers.dtype.hasobject:
        return int(numbers.size)
    if numbers.size > _MOST_SAMPLES:
        numbers = numbers.flat[:: numbers.size // (_MOST_SAMPLES // 16) | 1]
    return zlib.crc32(numbers.tobytes())


def _is_tensor(thing: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and issubclass(type(thing), torch.Tensor))


def _version(tensor: Any) -> object:
    with contextlib.suppress(RuntimeError):
        return tensor._version, tensor.data_ptr()
    return None


def _probe_for(thing: Any) -> Callable[[Any], object] | None:
    """Reads what the object holds beside references to others."""
    if issubclass(cls := type(thing), np.ndarray):
        return lambda numbers: _checksum(np.asarray(numbers))
    if cls in (array.array, bytearray):
        return zlib.crc32
    if cls is itertools.count:
        return repr
    if cls.__module__ == "builtins" and issubclass(cls, collections.abc.Iterator):
        return operator.length_hint
    if seeding.is_generator(thing):
        return seeding.state_of
    return _version if _is_tensor(thing) else None


def _are_same(things: list[Any], others: list[Any]) -> bool:
    def is_same(one: Any, other: Any) -> bool:
        return one is other or (type(one) is type(other) in _PLAIN and one == other)

    return len(things) == len(others) and all(map(is_same, things, others))


class Origin(NamedTuple):
    """How a fill has made a node's entry."""

    # The same text on every worker, or none.
    site: str = ""
    # It has taken numbers from its message. Made again in a later one, it would change that one's.
    has_drawn: bool = False


class _Variable:
    """What a variable leads to, as it was when this was made."""

    def __init__(self, root: Any, sources: Sources, seeded: set[int]) -> None:
        self.root = root
        self.origin = Origin()
        self.holders: list[Any] = []
        self.probes: list[tuple[Callable[[Any], object], Any]] = []
        self.texts: list[str] = []
        self.samples: list[list[Any]] = []
        self.is_whole = True
        waiting, seen = collections.deque([root]), set(seeded)
        while waiting and self.is_whole:
            thing = waiting.popleft()
            if id(thing) not in seen:
                seen.add(id(thing))
                waiting.extend(self._look_at(thing, sources))
            self.is_whole = len(seen) + len(waiting) < _MOST_REFERENCES + len(seeded)
            self.is_whole &= len(self.probes) < _MOST_PROBES
        self.references = gc.get_referents(*self.holders)
        self._readings = self._read()

    def _look_at(self, thing: Any, sources: Sources) -> list[Any]:
        cls = type(thing)
        if issubclass(cls, (str, PurePath, io.FileIO)):
            self.texts.append(str(thing.name if issubclass(cls, io.FileIO) else thing))
        elif cls in _PLAIN or issubclass(cls, _CODE):
            pass
        elif issubclass(cls, type):
            return gc.get_referents(vars(thing)) if sources.has_defined(thing) else []
        elif probe := _probe_for(thing):
            self.probes.append((probe, thing))
        elif cls is types.FunctionType:
            # A library's decorator holds the app's function in a closure.
            if sources.has_defined(thing) or "<locals>" in thing.__qualname__:
                return [thing.__defaults__, thing.__kwdefaults__, thing.__closure__, vars(thing)]
        elif str(cls.__module__).partition(".")[0] not in _IDLE_PACKAGES:
            is_namespace = cls is dict and ("__builtins__" in thing or "__spec__" in thing)
            held = [] if is_namespace else gc.get_referents(thing)
            self.samples += [thing[:64]] if cls is list else []
            if len(held) >= _MOST_REFERENCES:
                self.probes += [(len, thing)] if issubclass(cls, collections.abc.Sized) else []
            elif not is_namespace:
                self.holders.append(thing)
            return held
        return []

    def _read(self) -> list[object]:
        return [probe(thing) for probe, thing in self.probes]

    def has_other_readings(self) -> bool:
        return self._read() != self._readings

    def has_changed(self, root: Any) -> bool:
        now = [root, *gc.get_referents(*self.holders)]
        return not _are_same(now, [self.root, *self.references]) or self.has_other_readings()

    def checksum(self) -> int:
        """Of its arrays, tensors and lists of whole numbers, in any order."""
        lists = (each for each in self.samples if set(map(type, each)) == {int})
        total = sum(zlib.crc32(repr(each).encode()) for each in lists)
        for _, thing in self.probes:
            with contextlib.suppress(Exception):
                numbers = (
                    thing.detach().reshape(-1)[:256].cpu().numpy() if _is_tensor(thing) else thing
                )
                total += _checksum(numbers) if isinstance(numbers, np.ndarray) else 0
        return total % 2**32

    def digest(self) -> int:
        """Also of the numbers and texts in it and in its plain containers, such as a round's."""
        things = [self.root, *gc.get_referents(self.root)[:_MOST_SAMPLES]]
        for thing in itertools.islice(things, 1, _MOST_SAMPLES):
            things += gc.get_referents(thing) if type(thing) in (dict, list, set, tuple) else []
        plain = (each for each in things[:_MOST_SAMPLES] if type(each) in (bool, float, int, str))
        return (self.checksum() + sum(zlib.crc32(ascii(each).encode()) for each in plain)) % 2**32

    def dict_of(self, served: set[object]) -> dict[Any, Any] | None:
        """One of its outer dicts whose keys all name nodes that this worker has served."""
        dicts = (each for each in self.holders[:20] if isinstance(each, dict) and each)
        return next((it for it in dicts if all(names_a_node(key, served) for key in it)), None)


def names_a_node(key: Any, nodes: set[object]) -> bool:
    parts = key if isinstance(key, (tuple, list)) else [key]
    return any(type(part) in (int, str) and part in nodes for part in parts)


class _Entries:
    """A dict with entries for each node. In a cache, each stays as a fill has made it."""

    def __init__(self, entries: dict[Any, Any], holder: Any) -> None:
        self._entries = entries
        # An `lru_cache` drops entries and makes them again, and hides their values.
        self._is_function = hasattr(type(holder), "cache_info")
        self._seen: dict[int, dict[Any, _Variable]] = collections.defaultdict(dict)
        # One node's partition is another's id, so a key belongs to the node that has made it.
        self._owned: set[Any] = set()

    def made_now(self, partition: int, made: dict[int, _Variable]) -> list[_Variable]:
        """Comes after `holds_state`."""
        return [it for it in self._seen[partition].values() if made.get(id(it.root)) is it]

    def holds_state(self, partition: int, node: set[object], made: dict[int, _Variable]) -> bool:
        """After a message to that node, whose fills have made these values."""
        seen = self._seen[partition]
        if self._is_function:
            if made:
                seen.clear()
                seen.update(made)
            return any(each.has_changed(each.root) for each in seen.values())
        for key in itertools.islice(reversed(self._entries), _MOST_FILLS):
            if key not in self._owned and names_a_node(key, node):
                if id(self._entries[key]) not in made:
                    return True
                self._owned.add(key)
                seen[key] = made[id(self._entries[key])]
        return any(each.has_changed(self._entries.get(key)) for key, each in seen.items())


class Globals:
    def __init__(self, sources: Sources, *, is_stateless: bool) -> None:
        self._sources, self._is_stateless = sources, is_stateless
        self._variables: dict[str, _Variable] = {}
        self._modules: dict[str, Any] = {}
        self._module_count = 0
        self._imported: set[str] = set()
        # The generators that each message seeds anew. What it draws from them is no change.
        self._seeded = set(map(id, seeding.SHARED))
        self._fills: collections.Counter[str] = collections.Counter()
        # Those that the current message has changed so far, in order.
        self._changed: dict[str, None] = {}
        # Those that a fill has changed, which any worker makes for itself when it needs them.
        self._caches: set[str] = set()
        # All others that messages have changed, with their digests.
        self._assigned: dict[str, int] = {}
        # The types of the messages that have both filled a variable and given a seed.
        self._seeded_in_a_fill: set[str] = set()
        self._served: set[object] = set()
        # Of the variables with entries for each node, only the current node's are looked at.
        self._personal: dict[str, _Entries] = {}
        # What the current message's fills have made, by its id.
        self._made: dict[int, _Variable] = {}
        self._lasting: fields.Globals = {}
        # Of all variables together, which are compared in one step.
        self._is_indexed = False
        self._holders: list[Any] = []
        self._references: list[Any] = []
        self._probed: list[_Variable] = []
        self._too_large: dict[str, int] = {}

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """The app is imported within this."""
        cls: Any = type(os.environ)
        read = cls.__getitem__

        def note(environ: Any, key: str) -> Any:
            frame: Any = sys._getframe(1)
            while key == _RUN_DIR and frame.f_globals.get("__name__") in ("os", "collections.abc"):
                frame = frame.f_back
            if key == _RUN_DIR and self._sources.is_own_file(frame.f_code.co_filename):
                self._lasting["binds_worker"] = True
            return read(environ, key)

        cls.__getitem__ = note
        try:
            yield
        finally:
            cls.__getitem__ = read

    def new_generators(self) -> list[Any]:
        """Those that an import has just made. Each message seeds them anew."""
        found = []
        for name, root in self._roots():
            if name.rpartition(".")[0] not in self._imported:
                probes = self._look(root).probes
                generators = [thing for _, thing in probes if seeding.is_generator(thing)]
                if len(generators) <= _MOST_GENERATORS:
                    found += generators
                    self._seeded.update(map(id, generators))
                self._variables[name] = self._look(root)
        self._imported, self._is_indexed = set(self._modules), False
        return found

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        """What changes within this is a cache."""
        self._note_changes()
        yield
        self._caches.update(self._note_changes())

    def _note_changes(self) -> list[str]:
        is_due = "shared" not in self._lasting and self._may_have_changed()
        names = self._look_again() if is_due else []
        self._changed.update(dict.fromkeys(names))
        return names

    def note_made(self, value: Any, origin: Origin) -> None:
        made = self._made[id(value)] = self._look(value)
        made.origin = origin

    def _look(self, root: Any) -> _Variable:
        return _Variable(root, self._sources, self._seeded)

    def _roots(self) -> Iterator[tuple[str, Any]]:
        if len(sys.modules) != self._module_count:
            self._modules, self._module_count = self._sources.own_modules(), len(sys.modules)
        for module_name, module in self._modules.items():
            for name, root in list(vars(module).items()):
                # An import adds its module to the package's variables.
                if not name.startswith("__") and type(root) is not types.ModuleType:
                    yield f"{module_name}.{name}", root

    def _look_again(self) -> list[str]:
        """Return the names of the variables that are new or have changed."""
        changed, variables = [], {}
        for name, root in self._roots():
            if name in self._personal:
                continue
            variable = self._variables.get(name)
            if not variable or variable.has_changed(root):
                variable = self._look(root)
                changed.append(name)
            variables[name] = variable
        self._variables, self._is_indexed = variables, True
        self._holders = [vars(module) for module in self._modules.values()]
        self._holders += [holder for each in variables.values() for holder in each.holders]
        self._references = gc.get_referents(*self._holders)
        self._probed = [each for each in variables.values() if each.probes]
        self._too_large = {name: 0 for name, each in variables.items() if not each.is_whole}
        return changed

    def _may_have_changed(self) -> bool:
        references = gc.get_referents(*self._holders)
        return (
            not self._is_indexed
            or len(sys.modules) != self._module_count
            or len(references) != len(self._references)
            or not all(map(operator.is_, references, self._references))
            or any(each.has_other_readings() for each in self._probed)
        )

    def after_message(
        self, partition: int, node: set[object], kind: str, *, is_seeded: bool, is_trial: bool
    ) -> fields.Globals:
        """`is_seeded` says whether the app has seeded a shared generator in that message."""
        self._served |= node
        self._note_changes()
        filled, contents = {}, {}
        for name in filter(self._variables.__contains__, self._changed):
            variable = self._variables[name]
            self._fills[name] += 1
            if entries := variable.dict_of(self._served):
                self._lasting.setdefault("personal", name)
                self._personal[name] = _Entries(entries, variable.root)
                self._assigned.pop(name, None)
                continue
            if any(os.environ[_RUN_DIR] in text for text in variable.texts):
                self._lasting["binds_worker"] = True
            if self._fills[name] >= _MOST_FILLS:
                self._lasting.setdefault("shared", name)
            # The texts and counters inside a cached object may differ without any effect.
            is_object = name in self._caches and type(variable.root) not in _PLAIN
            summarise = variable.checksum if is_object else variable.digest
            filled[name] = summarise() if self._fills[name] == 1 else 0
            if name not in self._caches:
                self._assigned[name] = variable.digest() if is_trial else 0
            elif is_trial and self._fills[name] == 1:
                contents[name] = variable.digest()
        for name, each in self._personal.items():
            if "node_state" not in self._lasting and each.holds_state(partition, node, self._made):
                self._lasting["node_state"] = name
            for entry in each.made_now(partition, self._made):
                if entry.origin.has_drawn:
                    self._lasting.setdefault("node_state", name)
                if is_trial and entry.origin.site:
                    contents[f"{name} {entry.origin.site}"] = entry.digest()
        self._made, self._changed = {}, {}
        if is_seeded and filled:
            self._seeded_in_a_fill.add(kind)
        elif not is_seeded and kind in self._seeded_in_a_fill:
            self._lasting["seeds_once"] = True
        if self._is_stateless:
            return {"binds_worker": self._lasting.get("binds_worker", False)}
        # What is too large to be looked through may have changed, for all that is known.
        filled = {**self._too_large, **filled}
        return {**self._lasting, "filled": filled, "contents": contents, "assigned": self._assigned}
