"""The kinds of objects whose state is in names: instances, classes, modules and functions."""

from __future__ import annotations

import contextlib
import importlib
import marshal
import sys
import types
from collections.abc import Callable
from typing import Any

from ...app.sources import RUNNER, RUNNER_PACKAGE
from .kind import Children, Kind, attribute_dict, cached, names_of

# These attributes belong to the new attempt, or are caches.
_NOT_RESTORED = {
    "flwr.Context": {"run_id", "node_id", "series_id", "_run_id"},
    "flwr.ClientManager": {"clients", "num_available", "all", "sample"},
    "flwr.GridClientProxy": {"cid", "grid", "node_id", "run_id"},
    f"{RUNNER_PACKAGE}.ScriptProxy": {"cid", "grid", "node_id", "partition_id", "run_id"},
    "lightning.LightningModule": {"_trainer"},
    "pytorch_lightning.LightningModule": {"_trainer"},
    "torch.DataLoader": {"_iterator"},
}
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__dict__")


@cached
def slots_of(cls: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(base)
    }


@cached
def _left_out(cls: type) -> set[str]:
    return set().union(*(_NOT_RESTORED.get(name, ()) for name in names_of(cls)))


def read_attributes(thing: object) -> dict[str, Any]:
    left_out = _left_out(type(thing))
    own = vars(thing) if type(thing).__dictoffset__ else {}
    state = {key: each for key, each in own.items() if key not in left_out}
    for name, member in slots_of(type(thing)).items():
        with contextlib.suppress(AttributeError):
            state[name] = member.__get__(thing)
    return state


def write_attributes(thing: object, state: dict[str, Any]) -> None:
    slots = slots_of(type(thing))
    for name in read_attributes(thing).keys() - state.keys():
        slots[name].__delete__(thing) if name in slots else vars(thing).pop(name)
    for name, value in state.items():
        slots[name].__set__(thing, value) if name in slots else vars(thing).update({name: value})


def is_special(name: str) -> bool:
    return (name.startswith("__") and name.endswith("__")) or name in ("_abc_impl", "_is_protocol")


def _read_variables(owner: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if not is_special(name)}


def _write_variables(owner: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        if vars(owner).get(name, state) is not value:
            setattr(owner, name, value)


def _special_methods(owner: Any) -> Children:
    """`__call__` and its like have default arguments and closures too."""
    members = vars(owner).items()
    return [(f".{name}", it) for name, it in members if type(it) is types.FunctionType]


def dotted(read: Callable[[Any], dict[str, Any]]) -> Callable[[Any], Children]:
    return lambda thing: [(f".{name}", value) for name, value in read(thing).items()]


def _read_cell(cell: types.CellType) -> dict[str, Any]:
    try:
        return {"cell_contents": cell.cell_contents}
    except ValueError:
        return {}


def _write_cell(cell: types.CellType, state: dict[str, Any]) -> None:
    if state:
        cell.cell_contents = state["cell_contents"]


def _new_cell() -> types.CellType:
    return types.CellType()


def _held_by_function(function: Any) -> Children:
    if function.__code__.co_filename.startswith(RUNNER):
        return [("", getattr(function, "__wrapped__", None))]
    held = [(".__defaults__", function.__defaults__), (".__kwdefaults__", function.__kwdefaults__)]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        held += [(f".{name}", _read_cell(cell).get("cell_contents")), (f"'s {name}", cell)]
    return [*held, *attribute_dict(function)]


def _module_of(function: Any) -> Any:
    """`None` for code that `exec` has run, or whose module is not registered."""
    module = sys.modules.get(function.__globals__.get("__name__"))
    return module if getattr(module, "__dict__", None) is function.__globals__ else None


def has_global_name(thing: object) -> bool:
    """Whether pickle finds this class or function again by its name."""
    found = sys.modules.get(getattr(thing, "__module__", None) or "")
    for name in getattr(thing, "__qualname__", "<unnamed>").split("."):
        found = getattr(found, name, None)
    return found is thing


def _new_function(code: bytes, module: str, cells: Any) -> Any:
    names = vars(importlib.import_module(module))
    return types.FunctionType(marshal.loads(code), names, closure=cells)


def _fill_function(function: Any, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        setattr(function, name, value)


def _reduce_function(function: Any) -> Any:
    if has_global_name(function) or not (module := _module_of(function)):
        return NotImplemented
    # Later versions of this format depend on how often an object is referred to.
    code = marshal.dumps(function.__code__, 2)
    fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
    arguments = code, module.__name__, function.__closure__
    return _new_function, arguments, fields, None, None, _fill_function


NAMESPACE = Kind(
    dotted(_read_variables), _read_variables, _write_variables, hidden=_special_methods
)
INSTANCE = Kind(
    lambda thing: [*dotted(read_attributes)(thing), (".__class__", type(thing))],
    read_attributes,
    write_attributes,
    hidden=lambda thing: [(f".{base.__name__}", base) for base in type(thing).__mro__[1:-1]],
)
CELL = Kind(
    read=_read_cell,
    write=_write_cell,
    reduce=lambda cell: (_new_cell, (), _read_cell(cell), None, None, _write_cell),
)
FUNCTION = Kind(_held_by_function, reduce=_reduce_function)
