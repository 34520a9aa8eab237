"""Tells whether a function of flwr is the one that a shortcut was written for.

A version number cannot tell, since researchers edit their copy of flwr.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

# For each function, the checksums of its texts in all releases that the runner serves.
_CHECKSUMS = {
    "Array.__init__": "c963048c 85bae4b4",
    "Array.numpy": "9eca1895",
    "Array.from_numpy_ndarray": "95ecd624 eb8e88f0",
    "ndarray_to_bytes": "4ea3ce4a",
    "bytes_to_ndarray": "76037a1f",
    "parameters_to_ndarrays": "7a8efc78",
    "arrayrecord_to_parameters": "0afbacd7",
    "aggregate_arrayrecords": "ed3891ff d63edd0d",
    "aggregate_inplace": "3449926d c741110a",
    "fit_clients": "3c8d463b 068db2a6",
    "evaluate_clients": "f3f2c969 cbe2b3bd",
    "fit_client": "5d4d26b6 19e8a37b",
    "evaluate_client": "6ea13e75 f643f5b2",
    "_handle_finished_future_after_fit": "1d8c56a2 8e60aac7",
    "_handle_finished_future_after_evaluate": "4a4e0e05 7d37e538",
    "GridClientProxy.fit": "0ba00e4c bf182d6f",
    "GridClientProxy.evaluate": "f86704ed fa353291",
    "GridClientProxy._send_receive_recorddict": "c2c4a62d 12653812",
    "Strategy.start": "a7df0c00 8171e6b6",
    "TypedDict.__setitem__": "1eb5c8d7",
    "TypedDict.__getitem__": "8e91eb9d",
}


def checksum(source: str) -> str:
    """Docstrings and comments do not count."""
    code = re.sub(r'""".*?"""|#[^\n]*', "", source, flags=re.DOTALL)
    lines = filter(None, map(str.rstrip, code.splitlines()))
    return format(zlib.crc32("\n".join(lines).encode()), "08x")


def are_known(*functions: Any) -> bool:
    try:
        return all(
            not hasattr(each, "__wrapped__")
            and checksum(inspect.getsource(each)) in _CHECKSUMS[each.__qualname__].split()
            for each in functions
        )
    except (AttributeError, KeyError, OSError, TypeError):
        return False


def in_place_of(stock: Any) -> Callable[[_Function], _Function]:
    """Decorates a function that every module of flwr then has under the stock one's name."""

    def replace(shortcut: _Function) -> _Function:
        functools.update_wrapper(shortcut, stock)
        for name, module in list(sys.modules.items()):
            if name.startswith("flwr.") and vars(module).get(shortcut.__name__) is stock:
                setattr(module, shortcut.__name__, shortcut)
        return shortcut

    return replace


def watch(owner: Any, *names: str) -> Callable[[], bool]:
    """Return a test of whether the app has left these attributes of a module or a class alone.

    A shortcut that does the work of a function must step aside once the app has replaced that.
    """
    attributes = vars(owner)
    originals = [(name, attributes[name]) for name in names]
    return lambda: all(attributes.get(name) is original for name, original in originals)
