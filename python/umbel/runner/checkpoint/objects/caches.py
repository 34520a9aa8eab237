"""Reads and fills an `lru_cache`, which Python gives no way to do."""

from __future__ import annotations

import functools
import gc
import types
from typing import Any

from .kind import Children, Kind, UnsavableError, attribute_dict, by_key

CACHE_WRAPPER = type(functools.cache(abs))
_MOST_NAMED = 1000

# The positional and keyword arguments of a call, and its result.
Entry = tuple[tuple[Any, ...], dict[str, Any], Any]


def _items(function: Any) -> list[tuple[Any, Any]]:
    """Keys and results, the least recently used first. Only the garbage collector sees them."""
    held, info = gc.get_referents(function), function.cache_info()
    if info.maxsize is None:
        table = next(it for it in held if type(it) is dict and it is not vars(function))
        return list(table.items())
    # A bounded cache shows each key and its result first, with the class of their link after them.
    held = held[1:] if held[0] is CACHE_WRAPPER else held
    held = [it for it in held if not (type(it) is type and it.__name__ == "_lru_list_elem")]
    return list(zip(held[0::2], held[1::2]))[: info.currsize]


@functools.cache
def _keyword_mark() -> object:
    """It stands in a key between the positional arguments and the others."""
    probe: Any = functools.cache(dict)
    probe(name=0)
    return _items(probe)[0][0][0]


def _arguments(key: object, *, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    parts = key if type(key) is tuple else (key,)
    count = next((at for at, part in enumerate(parts) if part is _keyword_mark()), None)
    # A typed key ends with the class of each argument.
    if count is None:
        return parts[: len(parts) // 2] if is_typed else parts, {}
    rest = parts[count + 1 :]
    rest = rest[: (len(rest) - count) // 3 * 2] if is_typed else rest
    return parts[:count], dict(zip(rest[0::2], rest[1::2]))


def _read(function: Any) -> list[Entry]:
    is_typed = function.cache_parameters()["typed"]
    return [(*_arguments(key, is_typed=is_typed), result) for key, result in _items(function)]


def _hand_out(*_args: object, _umbel_result: object, **_kwargs: object) -> Any:
    return _umbel_result


def _write(function: Any, entries: list[Entry]) -> None:
    """For the while, the function that is cached does nothing but return each saved result."""
    inner = function.__wrapped__
    code, defaults = inner.__code__, inner.__kwdefaults__
    function.cache_clear()
    inner.__code__ = _hand_out.__code__.replace(co_freevars=code.co_freevars)
    try:
        for args, kwargs, result in entries:
            inner.__kwdefaults__ = {"_umbel_result": result}
            function(*args, **kwargs)
    finally:
        inner.__code__, inner.__kwdefaults__ = code, defaults
    if function.cache_info().currsize != len(entries):
        raise UnsavableError(f"the cache of {inner.__qualname__} cannot be filled again")


def _results(function: Any) -> Children:
    results = [result for _, result in _items(function)]
    parts = [part for it in results for part in (it if type(it) is tuple else [it])]
    return by_key(enumerate(parts[:_MOST_NAMED]))


_REFILLED = Kind(_results, _read, _write, is_bulky=True, hidden=attribute_dict)
_FIXED = Kind(_results, _read, is_bulky=True, hidden=attribute_dict)


def kind_of(function: Any) -> Kind:
    return _REFILLED if type(function.__wrapped__) is types.FunctionType else _FIXED
