"""Finds the lists of which a script's functions only ever take single entries.

A client function usually captures the data of all clients, and takes its own by `loaders[cid]`. A
copy of all that for each message would cost more than many clients take to train.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

_LEAST_ENTRIES = 8
_READS = ("_DEREF", "_CLASSDEREF", "_GLOBAL", "_GLOBALS", "_NAME")
_TAKE_THEIR_OPERAND = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SPECIAL", "LOAD_SUPER_ATTR")
_REORDER = ("COPY", "DUP_", "ROT_", "SWAP")


class Shards:
    """Stands in the place of such a list."""

    fetch: Callable[[Any], Any]

    def __getitem__(self, key: Any) -> Any:
        return self.fetch(key)


def _ends_in_subscript(load: dis.Instruction, following: Iterable[dis.Instruction]) -> bool:
    """Whether the next use of what `load` puts on the stack is `that[…]`."""
    if (depth := dis.stack_effect(load.opcode, load.arg)) != 1:
        return False
    for step in following:
        name = step.opname
        if depth == 2 and (name == "BINARY_SUBSCR" or (name, step.argrepr) == ("BINARY_OP", "[]")):
            return True
        only_pushes = name.startswith(("LOAD_", "PUSH_NULL")) and name not in _TAKE_THEIR_OPERAND
        if "JUMP" in name or name.startswith(_REORDER) or (depth == 1 and not only_pushes):
            return False
        if (depth := depth + dis.stack_effect(step.opcode, step.arg)) < 2:
            return False
    return False


@functools.lru_cache(4096)
def _only_indexes(code: types.CodeType, name: str) -> bool:
    steps = list(dis.get_instructions(code))
    inner = (it for it in code.co_consts if isinstance(it, types.CodeType))
    return all(_only_indexes(each, name) for each in inner) and all(
        _ends_in_subscript(step, itertools.islice(steps, at + 1, None))
        for at, step in enumerate(steps)
        if step.opname.startswith("LOAD_") and step.opname.endswith(_READS) and step.argval == name
    )


class _Variable:
    """A global, or one in a closure."""

    def __init__(self, holder: Any, name: str) -> None:
        self._holder, self._name, self.is_only_indexed = holder, name, True

    def get(self) -> Any:
        try:
            holder = self._holder
            return holder[self._name] if isinstance(holder, dict) else holder.cell_contents
        except (KeyError, ValueError):
            return None

    def set(self, value: object) -> None:
        if isinstance(self._holder, dict):
            self._holder[self._name] = value
        else:
            self._holder.cell_contents = value


def _is_long_list(value: Any) -> bool:
    """Any other kind of key might be of a class that each message gets anew."""
    is_plain_dict = type(value) is dict and all(type(key) in (int, str) for key in value)
    return (is_plain_dict or type(value) in (list, tuple)) and len(value) >= _LEAST_ENTRIES


def take_out(functions: Iterable[Any]) -> list[tuple[Shards, Any]]:
    """Puts `Shards` in the place of each such list, and returns both.

    `functions` are all that have been unpickled together, so no other code has their variables.
    """
    variables: dict[object, _Variable] = {}
    for function in functions:
        code, own = function.__code__, function.__globals__
        cells = zip(code.co_freevars, function.__closure__ or ())
        places = [(id(cell), cell, name) for name, cell in cells]
        for key, holder, name in [*places, *(((id(own), it), own, it) for it in own)]:
            variable = variables.setdefault(key, _Variable(holder, name))
            if _is_long_list(variable.get()):
                variable.is_only_indexed &= _only_indexes(code, name)
    taken = []
    for variable in variables.values():
        # The two references are the variable's and the argument's. Through any other, a client
        # could change the list itself.
        is_due = variable.is_only_indexed and _is_long_list(variable.get())
        if is_due and sys.getrefcount(variable.get()) == 2:
            taken.append((Shards(), variable.get()))
            variable.set(taken[-1][0])
    return taken
