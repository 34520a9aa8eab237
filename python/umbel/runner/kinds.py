"""How each kind of object is looked into, read, and put back in place.

An object is restored in place, because the app may hold it under names that Umbel cannot reach,
such as the local variables of its main function.
"""

from __future__ import annotations

import collections
import contextlib
import copyreg
import datetime
import decimal
import enum
import fractions
import functools
import gc
import io
import numbers
import random
import re
import sys
import types
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, TypeVar

import numpy as np

from .pickling import bytes_of, tensor_of
from .wrapping import StandIn

# The elements of a longer container are saved as copies, and not one by one in place.
MOST_ELEMENTS = 1000
_RUNNER = f"{Path(__file__).parent}/"
_VALUES = (type(None), str, bytes, numbers.Number, range, slice, PurePath, enum.Enum, np.generic)
_MORE_VALUES = (np.dtype, decimal.Decimal, fractions.Fraction, re.Pattern, uuid.UUID, frozenset)
_TIMES = (datetime.date, datetime.time, datetime.timedelta)
# Classes, by their packages and names, since these may not be installed.
_FOREIGN_VALUES = {"flwr.Array", "flwr.Parameters", "torch.device", "torch.dtype"}
_FOREIGN_HANDLES = {"flwr.Grid", "flwr.ServerApp", "flwr.ClientApp", "torch.SummaryWriter"}
# What these packages make is a connection to the world outside, and has no part in a result.
_HANDLE_PACKAGES = {
    *("_thread", "threading", "concurrent", "multiprocessing", "socket", "subprocess", "weakref"),
    *("os", "logging", "tempfile", "typing", "typing_extensions", "__future__", "rich", "tqdm"),
    *("wandb", "mlflow", "tensorboard", "tensorboardX", "aim", "clearml", "comet_ml", "neptune"),
    *("loguru", "matplotlib"),
}
# These attributes belong to the new attempt, or are caches.
_NOT_RESTORED = {
    "flwr.Context": {"run_id", "node_id", "series_id", "_run_id"},
    "flwr.ClientManager": {"clients", "num_available", "all", "sample"},
    "torch.DataLoader": {"_iterator"},
}
_HOOKS = ("__getstate__", "__reduce__", "__reduce_ex__")
_CACHE_WRAPPER = type(functools.cache(abs))
_HEAP_TYPE = 1 << 9

_T = TypeVar("_T")
Children = Iterable[tuple[str, Any]]


def _cached(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    return functools.cache(function)


class _Plain:
    """An instance of this has nothing but its attributes."""


@dataclass(frozen=True)
class Kind:
    """An object of a kind without `read` has no state of its own."""

    children: Callable[[Any], Children] = lambda _: ()
    read: Callable[[Any], Any] | None = None
    write: Callable[[Any, Any], object] = lambda *_: None
    # Its state may be as large as a data set.
    is_bulky: bool = False


@_cached
def names_of(cls: Any) -> frozenset[str]:
    """Such as `flwr.Grid`, for the class and its bases."""
    return frozenset(f"{_package(base)}.{base.__name__}" for base in cls.__mro__)


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _named(pairs: Iterable[tuple[Any, Any]]) -> Children:
    for place, (key, value) in enumerate(pairs):
        yield (f"[{key!r}]" if isinstance(key, (str, int)) else f"[#{place}]"), value


def _refill(container: Any, state: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in state.items():
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(state)


def _own_attributes(thing: Any) -> Children:
    return [(".__dict__", vars(thing))] if hasattr(thing, "__dict__") else []


def _slots(cls: type) -> Iterator[tuple[str, Any]]:
    for base in cls.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(base):
                yield name, member


def _read_attributes(thing: Any) -> dict[str, Any]:
    cls: Any = type(thing)
    left_out = set().union(*(_NOT_RESTORED.get(name, ()) for name in names_of(cls)))
    state = {
        key: each for key, each in getattr(thing, "__dict__", {}).items() if key not in left_out
    }
    for name, member in _slots(cls):
        with contextlib.suppress(AttributeError):
            state[name] = member.__get__(thing)
    return state


def _write_attributes(thing: Any, state: dict[str, Any]) -> None:
    slots = dict(_slots(type(thing)))
    for name in _read_attributes(thing).keys() - state.keys():
        slots[name].__delete__(thing) if name in slots else vars(thing).pop(name)
    for name, value in state.items():
        slots[name].__set__(thing, value) if name in slots else vars(thing).update({name: value})


def _read_variables(owner: Any) -> dict[str, Any]:
    """Of a module or a class."""
    return {
        name: value
        for name, value in vars(owner).items()
        if not (name.startswith("__") and name.endswith("__"))
        and name not in ("_abc_impl", "_is_protocol")
    }


def _write_variables(owner: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        if vars(owner).get(name, state) is not value:
            setattr(owner, name, value)


def _dotted(read: Callable[[Any], dict[str, Any]]) -> Callable[[Any], Children]:
    return lambda thing: [(f".{name}", value) for name, value in read(thing).items()]


def _read_cell(cell: Any) -> dict[str, Any]:
    try:
        return {"cell_contents": cell.cell_contents}
    except ValueError:
        return {}


def _write_cell(cell: Any, state: dict[str, Any]) -> None:
    if state:
        cell.cell_contents = state["cell_contents"]


def _held_by_function(function: Any) -> Children:
    if function.__code__.co_filename.startswith(_RUNNER):
        return [("", getattr(function, "__wrapped__", None))]
    held = [(".__defaults__", function.__defaults__), (".__kwdefaults__", function.__kwdefaults__)]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        held += [(f".{name}", _read_cell(cell).get("cell_contents")), (f"'s {name}", cell)]
    return [*held, *_own_attributes(function)]


def _write_array(array: Any, state: Any) -> None:
    array[...] = state


def _read_array(array: Any) -> Any:
    """A view that cannot be written to is pickled as a copy."""
    view = array.view()
    view.flags.writeable = False
    return view


def _read_tensor(tensor: Any) -> Any:
    grad = tensor.grad if tensor.is_leaf else None
    raw = _read_array(bytes_of(tensor)) if tensor.numel() else None
    return raw, tensor.dtype, tuple(tensor.shape), grad, tensor.requires_grad


def _write_tensor(tensor: Any, state: Any) -> None:
    raw, dtype, shape, grad, requires_grad = state
    values = tensor.new_empty(shape, dtype=dtype) if raw is None else tensor_of(raw).view(dtype)
    is_broadcast = any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride()))
    if (tuple(tensor.shape), tensor.dtype) == (shape, dtype) and not is_broadcast:
        tensor.data.copy_(values.reshape(shape))
    else:
        tensor.data = values.reshape(shape).to(tensor.device)
    if tensor.is_leaf:
        tensor.requires_grad, tensor.grad = requires_grad, grad


def _cached_values(function: Any) -> Children:
    """The results in an `lru_cache`, which only the garbage collector can see."""
    held, info = gc.get_referents(function), function.cache_info()
    if info.maxsize is None:
        tables = [it for it in held if type(it) is dict and it is not vars(function)]
        results = [value for table in tables for value in table.values()]
    else:
        # A bounded cache shows each key and its result first, with their classes in between.
        results = [it for it in held if not isinstance(it, type)][1 : 2 * info.currsize : 2]
    parts = [part for it in results for part in (it if type(it) is tuple else [it])]
    return _named(enumerate(parts[:MOST_ELEMENTS]))


def _read_reduced(thing: Any) -> Any:
    return thing.__reduce_ex__(5)[2]


def _is_rebuilt_from_state(thing: Any) -> bool:
    """Whether pickle would make an empty object of its class, and then give it its state."""
    try:
        maker, _, state, *rest = thing.__reduce_ex__(5)
    except Exception:
        return False
    is_empty = maker in (copyreg.__newobj__, copyreg._reconstructor, iter)  # type: ignore[attr-defined]
    return is_empty and state is not None and not any(rest) and hasattr(thing, "__setstate__")


VALUE = Kind()
# Code, a file or a connection. The new process has made its own.
HANDLE = Kind()
# Its state cannot be put back, so it must not change.
OPAQUE = Kind(read=lambda thing: thing, is_bulky=True)
TUPLE = Kind(lambda items: _named(enumerate(items[:MOST_ELEMENTS])))
NAMESPACE = Kind(_dotted(_read_variables), _read_variables, _write_variables)
_INSTANCE = Kind(
    lambda thing: [*_dotted(_read_attributes)(thing), (".__class__", type(thing))],
    _read_attributes,
    _write_attributes,
)
_DICT = Kind(lambda items: [*_named(items.items()), *_own_attributes(items)], dict, _refill)
_LIST = Kind(lambda items: [*_named(enumerate(items)), *_own_attributes(items)], list, _refill)
_LONG_DICT = Kind(read=dict, write=_refill, is_bulky=True)
_LONG_LIST = Kind(read=list, write=_refill, is_bulky=True)
_ARRAY = Kind(read=_read_array, write=_write_array, is_bulky=True)
CACHED_FUNCTION = Kind(_cached_values)
TENSOR = Kind(read=_read_tensor, write=_write_tensor, is_bulky=True)
_REDUCED = Kind(
    read=_read_reduced, write=lambda thing, state: thing.__setstate__(state), is_bulky=True
)
_BY_CLASS: dict[Any, Kind] = {
    types.FunctionType: Kind(_held_by_function),
    types.MethodType: Kind(lambda bound: [(".__self__", bound.__self__), ("", bound.__func__)]),
    types.BuiltinMethodType: Kind(lambda bound: [(".__self__", bound.__self__)]),
    types.CellType: Kind(read=_read_cell, write=_write_cell),
    (staticmethod, classmethod): Kind(lambda wrapper: [("", wrapper.__func__)]),
    functools.partial: Kind(
        lambda it: [("", it.func), (".args", it.args), (".keywords", it.keywords)]
    ),
    StandIn: Kind(lambda stand_in: [("", stand_in._original)]),
    (
        io.IOBase,
        np.memmap,
        np.ufunc,
        property,
        functools.cached_property,
        random.SystemRandom,
    ): HANDLE,
    (types.MemberDescriptorType, types.GetSetDescriptorType, types.GenericAlias): HANDLE,
    (*_VALUES, *_MORE_VALUES, *_TIMES): VALUE,
    tuple: TUPLE,
    random.Random: Kind(
        read=lambda own: own.getstate(), write=lambda own, state: own.setstate(state)
    ),
    np.random.Generator: Kind(lambda generator: [(".bit_generator", generator.bit_generator)]),
    np.random.BitGenerator: Kind(
        lambda bits: [(".seed_seq", bits._seed_seq)],
        lambda bits: bits.state,
        lambda bits, state: setattr(bits, "state", state),
    ),
    np.random.SeedSequence: Kind(
        read=lambda seeds: seeds.state, write=lambda seeds, state: seeds.__init__(**state)
    ),
    np.random.RandomState: Kind(
        read=lambda own: own.get_state(legacy=False), write=lambda own, state: own.set_state(state)
    ),
}
_TORCH_GENERATOR = Kind(
    read=lambda own: own.get_state(), write=lambda own, state: own.set_state(state)
)


@_cached
def kind_of_class(cls: Any) -> Kind | None:
    """`None` if the class alone does not tell."""
    for classes, kind in _BY_CLASS.items():
        if issubclass(cls, classes):
            return kind
    names = names_of(cls)
    if names & _FOREIGN_VALUES or "flwr.ClientProxy" in names:
        return VALUE
    # A class of the app's may derive from `typing.Generic`, or from a handle.
    if names & _FOREIGN_HANDLES or _package(cls) in _HANDLE_PACKAGES or "logging.Logger" in names:
        return HANDLE
    if "torch.Tensor" in names:
        return TENSOR
    return _TORCH_GENERATOR if "torch.Generator" in names else None


class Kinds:
    """Tells the app's own code from its libraries'."""

    def __init__(self, app_folder: Path) -> None:
        self._app = f"{app_folder}/"
        self._foreign = (_RUNNER, f"{sys.prefix}/lib", f"{sys.base_prefix}/lib")

    def is_own(self, module: Any) -> bool:
        """A package that is installed as editable is the user's own too."""
        names = vars(module) if isinstance(module, types.ModuleType) else {}
        file = names.get("__file__")
        if not isinstance(file, str) or not file.endswith(".py"):
            return False
        is_installed = "-packages/" in file or file.startswith(self._foreign)
        is_flwr = str(names.get("__name__")).partition(".")[0] in ("flwr", "sitecustomize")
        return file.startswith(self._app) or not (is_installed or is_flwr)

    def _is_own_class(self, cls: type) -> bool:
        return self.is_own(sys.modules.get(cls.__module__))

    def of(self, thing: Any) -> Kind:
        cls: Any = type(thing)
        if issubclass(cls, types.ModuleType):
            # The walk comes to the app's own modules last, by their names.
            return HANDLE
        if issubclass(cls, type):
            is_own = self._is_own_class(thing) and not issubclass(thing, (enum.Enum, tuple))
            return NAMESPACE if is_own else HANDLE
        if cls is _CACHE_WRAPPER:
            return CACHED_FUNCTION if self.is_own(sys.modules.get(thing.__module__)) else HANDLE
        if kind := kind_of_class(cls):
            return kind
        if issubclass(cls, np.ndarray):
            return _ARRAY if thing.flags.writeable else OPAQUE
        if issubclass(cls, dict):
            return _DICT if len(thing) <= MOST_ELEMENTS else _LONG_DICT
        if issubclass(cls, (list, collections.deque)):
            return _LIST if len(thing) <= MOST_ELEMENTS else _LONG_LIST
        if issubclass(cls, (set, bytearray)):
            return _LONG_LIST
        if self._is_all_attributes(cls):
            return _INSTANCE
        if _is_rebuilt_from_state(thing):
            return _REDUCED
        # A function that a library has wrapped in an object.
        return HANDLE if callable(thing) and hasattr(thing, "__name__") else OPAQUE

    def _is_all_attributes(self, cls: type) -> bool:
        bases = cls.__mro__[:-1]
        room = _Plain.__basicsize__ + 8 * len(list(_slots(cls)))
        if cls is types.SimpleNamespace:
            return True
        if cls.__basicsize__ > room or not all(base.__flags__ & _HEAP_TYPE for base in bases):
            return False
        hooking = [base for base in bases if any(hook in vars(base) for hook in _HOOKS)]
        is_known = names_of(cls) & {"torch.Module", "torch.Optimizer"}
        # A library that has its own way of pickling is taken at its word, where it can be undone.
        return (
            bool(is_known)
            or not hasattr(cls, "__setstate__")
            or all(map(self._is_own_class, hooking))
        )
