"""Pickles the functions and classes that another process cannot import, with their code.

Those are the ones in a script, in a notebook's cells, and inside functions. Flower leaves this to
Ray's copy of cloudpickle, and an environment without Ray has no such library. Both sides must have
the same Python.
"""

from __future__ import annotations

import abc
import builtins
import collections
import ctypes
import dataclasses
import dis
import enum
import functools
import importlib
import io
import marshal
import pickle
import secrets
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable, Iterable
from typing import Any

_PACKAGE = __name__.rpartition(".compat.")[0]
# The binary's copy of the runner and the wheel's have different names.
_PACKAGES = ("_umbel_runner.", "umbel.runner.")
_FUNCTION_FIELDS = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__annotations__"),
)
_MODULE_FIELDS = ("__name__", "__package__", "__file__")
# Making a class makes these anew.
_MADE_WITH_CLASS = {"__dict__", "__weakref__", "__slots__", "_abc_impl", "__abstractmethods__"}
_SINGLETONS = {
    id(getattr(dataclasses, name)): (dataclasses, name)
    for name in ("MISSING", "_FIELD", "_FIELD_CLASSVAR", "_FIELD_INITVAR", "_HAS_DEFAULT_FACTORY")
}
_TYPES = {it: name for name, it in vars(types).items() if isinstance(it, type) and name[0] != "_"}
# A smaller tensor gets memory of its own, which PyTorch can resize.
_LEAST_MAPPED_TENSOR_BYTES = 64 << 10

# A class that comes back from a worker must be the very one that was sent.
_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_originals: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def _is_importable(thing: Any) -> bool:
    name = getattr(thing, "__module__", None)
    found: Any = None if name == "__main__" else sys.modules.get(name or "")
    for part in getattr(thing, "__qualname__", "").split(".") if found else ():
        found = getattr(found, part, None)
    return found is thing


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that it and its inner functions use, and all names that they mention."""
    steps = dis.get_instructions(code)
    used = [it.argval for it in steps if it.opname.endswith("_GLOBAL") or it.opname == "LOAD_NAME"]
    mentioned = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            used += _names_in(inner)[0]
            mentioned |= _names_in(inner)[1]
    return tuple(dict.fromkeys(used)), frozenset(mentioned)


def _submodules(module: types.ModuleType, mentioned: frozenset[str]) -> list[types.ModuleType]:
    """`import a.b` binds only `a`, so code that says `a.b` needs more than its globals."""
    inner = (sys.modules.get(f"{module.__name__}.{name}") for name in sorted(mentioned))
    return [each for it in inner if it for each in [it, *_submodules(it, mentioned)]]


def _is_filled(cell: Any) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True


def _make_function(code: types.CodeType, variables: dict[str, Any], cells: Any) -> Any:
    variables.setdefault("__builtins__", builtins)
    return types.FunctionType(code, variables, None, None, cells)


def _fill_function(function: Any, state: tuple[Any, ...]) -> None:
    variables, fields, attributes, contents, _ = state
    function.__globals__.update(variables)
    for name, value in fields.items():
        setattr(function, name, value)
    vars(function).update(attributes)
    for place, value in contents.items():
        function.__closure__[place].cell_contents = value


def _fill_and_note(functions: list[Any], function: Any, state: tuple[Any, ...]) -> None:
    _fill_function(function, state)
    functions.append(function)


def _make_class(token: str, name: str, bases: Any, meta: type, first: dict[str, Any]) -> type:
    cls = types.new_class(name, bases, {"metaclass": meta}, lambda it: _put_all(it, first))
    _tokens[cls] = token
    return cls


def _put_all(namespace: dict[str, Any], items: dict[str, Any]) -> None:
    """An enum's namespace sees only single assignments."""
    for name, value in items.items():
        namespace[name] = value


def _fill_class(cls: type, attributes: dict[str, Any]) -> None:
    if _originals.get(_tokens[cls]) is not cls:
        for name, value in attributes.items():
            setattr(cls, name, value)
        if issubclass(type(cls), abc.ABCMeta) and hasattr(abc, "update_abstractmethods"):
            abc.update_abstractmethods(cls)


def _make_cell() -> Any:
    return types.CellType()


def _make_proxy(items: dict[str, Any]) -> Any:
    return types.MappingProxyType(items)


def _make_cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _make_storage(buffer: Any) -> Any:
    torch = importlib.import_module("torch")
    whole = torch.frombuffer(buffer, dtype=torch.uint8)
    return (whole if len(whole) >= _LEAST_MAPPED_TENSOR_BYTES else whole.clone()).untyped_storage()


def _make_tensor(storage: Any, dtype: Any, *layout: Any) -> Any:
    return sys.modules["torch"].empty(0, dtype=dtype, device="cpu").set_(storage, *layout)


class _Storage:
    """PyTorch's own way to pickle one takes a tenth of a millisecond, and copies it twice."""

    def __init__(self, storage: Any) -> None:
        self._storage = storage

    def __reduce__(self) -> tuple[Any, ...]:
        memory = (ctypes.c_ubyte * self._storage.nbytes()).from_address(self._storage.data_ptr())
        vars(memory)["owner"] = self._storage
        return _make_storage, (pickle.PickleBuffer(memoryview(memory).cast("B")),)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, in_band: Callable[[Any], object] | None) -> None:
        super().__init__(file, 5, buffer_callback=in_band)
        # What stands for each dict of globals and each storage, so that it stays shared.
        self._globals: dict[int, dict[str, Any]] = {}
        self._storages: dict[tuple[int, int], _Storage] = {}

    def reducer_override(self, thing: Any) -> Any:
        cls = type(thing)
        if cls is types.FunctionType:
            return NotImplemented if _is_importable(thing) else self._function(thing)
        if isinstance(thing, type):
            return NotImplemented if _is_importable(thing) else self._class(thing)
        if cls.__name__ == "Tensor" and cls.__module__ == "torch":
            return self._tensor(thing)
        if id(thing) in _SINGLETONS:
            return getattr, _SINGLETONS[id(thing)]
        reduce = _REDUCERS.get(cls) or (isinstance(thing, types.ModuleType) and _module)
        return reduce(thing) if reduce else NotImplemented

    def _function(self, function: Any) -> tuple[Any, ...]:
        own = function.__globals__
        first = {name: own[name] for name in _MODULE_FIELDS if name in own}
        used, mentioned = _names_in(function.__code__)
        variables = {name: own[name] for name in used if name in own}
        cells = enumerate(function.__closure__ or ())
        contents = {place: it.cell_contents for place, it in cells if _is_filled(it)}
        held = [*variables.values(), *contents.values()]
        modules = [it for it in held if isinstance(it, types.ModuleType)]
        inner = [each for it in modules for each in _submodules(it, mentioned)]
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
        shell = function.__code__, self._globals.setdefault(id(own), first), function.__closure__
        state = variables, fields, vars(function), contents, inner
        return _make_function, shell, state, None, None, _fill_function

    def _class(self, cls: Any) -> tuple[Any, ...]:
        if cls in _TYPES:
            return getattr, (types, _TYPES[cls])
        if cls not in _tokens:
            _originals[_tokens.setdefault(cls, secrets.token_hex(8))] = cls
        own = vars(cls)
        first = {name: own[name] for name in ("__module__", "__slots__") if name in own}
        first["__qualname__"] = cls.__qualname__
        attributes = {
            name: it
            for name, it in own.items()
            if name not in _MADE_WITH_CLASS and not isinstance(it, types.MemberDescriptorType)
        }
        if issubclass(cls, enum.Enum):
            first.update({name: it.value for name, it in cls.__members__.items()})
            is_method = (types.FunctionType, classmethod, property, staticmethod)
            attributes = {
                name: it
                for name, it in attributes.items()
                if isinstance(it, is_method) and name not in ("__new__", "_generate_next_value_")
            }
        is_generic = typing.Generic in cls.__bases__ and not issubclass(cls, tuple)
        bases = own["__orig_bases__"] if is_generic else cls.__bases__
        shell = _tokens[cls], cls.__name__, bases, type(cls), first
        return _make_class, shell, attributes, None, None, _fill_class

    def _tensor(self, tensor: Any) -> Any:
        is_plain = (
            hasattr(tensor, "untyped_storage")
            and tensor.device.type == "cpu"
            and tensor.layout is sys.modules["torch"].strided
            and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
            and not (tensor.is_conj() or tensor.is_neg() or vars(tensor))
        )
        if not is_plain or not (storage := tensor.untyped_storage()).nbytes():
            return NotImplemented
        shared = self._storages.setdefault(
            (storage.data_ptr(), storage.nbytes()), _Storage(storage)
        )
        layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _make_tensor, (shared, tensor.dtype, *layout)


def _module(module: types.ModuleType) -> tuple[Any, ...]:
    if module.__name__ == "__main__" or module.__name__ not in sys.modules:
        raise pickle.PicklingError(f"the module {module.__name__} cannot be imported")
    return importlib.import_module, (module.__name__,)


def _stream(file: Any) -> Any:
    names = [name for name in ("stdout", "stderr") if getattr(sys, name) is file]
    return (getattr, (sys, names[0])) if names else NotImplemented


def _cached(function: Any) -> Any:
    if _is_importable(function):
        return NotImplemented
    return _make_cache, (function.__wrapped__, function.cache_parameters())


def _type_variable(variable: Any) -> Any:
    return NotImplemented if variable.__module__ != "__main__" else (typing.TypeVar, ("T",))


_REDUCERS: dict[type, Callable[[Any], Any]] = {
    types.CodeType: lambda it: (marshal.loads, (marshal.dumps(it),)),
    types.CellType: lambda _: (_make_cell, ()),
    types.MethodType: lambda it: (types.MethodType, (it.__func__, it.__self__)),
    types.MappingProxyType: lambda it: (_make_proxy, (dict(it),)),
    classmethod: lambda it: (classmethod, (it.__func__,)),
    staticmethod: lambda it: (staticmethod, (it.__func__,)),
    property: lambda it: (property, (it.fget, it.fset, it.fdel, it.__doc__)),
    functools.cached_property: lambda it: (type(it), (it.func,), {"attrname": it.attrname}),
    type(functools.lru_cache(print)): _cached,
    type({}.keys()): lambda it: (dict.keys, (dict.fromkeys(it),)),
    type({}.values()): lambda it: (dict.values, (dict(enumerate(it)),)),
    type({}.items()): lambda it: (dict.items, (dict(it),)),
    io.TextIOWrapper: _stream,
    typing.TypeVar: _type_variable,
    weakref.WeakSet: lambda it: (weakref.WeakSet, (list(it),)),
}


class _Unpickler(pickle.Unpickler):
    wants_originals = False
    functions: list[Any] | None = None

    def find_class(self, module: str, name: str) -> Any:
        for package in _PACKAGES:
            if module.startswith(package):
                module = f"{_PACKAGE}.{module.removeprefix(package)}"
        found = super().find_class(module, name)
        if found is _make_class and self.wants_originals:
            return lambda token, *rest: _originals.get(token) or found(token, *rest)
        if found is _fill_function and (functions := self.functions) is not None:
            return functools.partial(_fill_and_note, functions)
        return found


def dumps(thing: object, in_band: Callable[[Any], object] | None = None) -> bytes:
    """A buffer for which `in_band` is false is left out, and must be given to `loads`."""
    _Pickler(file := io.BytesIO(), in_band).dump(thing)
    return file.getvalue()


def loads(
    data: bytes,
    buffers: Iterable[Any] = (),
    *,
    wants_originals: bool = False,
    functions: list[Any] | None = None,
) -> Any:
    """With `wants_originals`, a class that this process has sent is not made again.

    `functions` gets those that have come with their code.
    """
    unpickler = _Unpickler(io.BytesIO(data), buffers=buffers)
    unpickler.wants_originals, unpickler.functions = wants_originals, functions
    return unpickler.load()


class Copier:
    """Copies things one after another, and what they share stays shared."""

    def __init__(self, replacement: Callable[[Any], Any]) -> None:
        """`replacement` gives a buffer to use in the place of a copy of another, or `None`."""
        buffers: collections.deque[Any] = collections.deque()

        def in_band(buffer: Any) -> bool:
            other = replacement(buffer)
            buffers.extend([] if other is None else [other])
            return other is None

        self._file, self._lock = io.BytesIO(), threading.Lock()
        self._pickler = _Pickler(self._file, in_band)
        self._unpickler = _Unpickler(self._file, buffers=iter(buffers.popleft, None))

    def copy(self, thing: object) -> Any:
        with self._lock:
            start = self._file.seek(0, io.SEEK_END)
            self._pickler.dump(thing)
            self._file.seek(start)
            return self._unpickler.load()
