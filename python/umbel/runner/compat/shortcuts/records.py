"""flwr's records build a type expression for each item that is set or read, and never use it."""

from __future__ import annotations

import functools
from typing import Any

from .. import flower
from .known import are_known


def install() -> None:
    cls: Any = next((it for it in flower.RecordDict.__mro__ if it.__name__ == "TypedDict"), None)
    if not (cls and are_known(cls.__setitem__, cls.__getitem__)):
        return

    @functools.wraps(cls.__setitem__)
    def set_item(self: Any, key: object, value: object) -> None:
        fields = self.__dict__
        fields["_check_key_fn"](key)
        fields["_check_value_fn"](value)
        fields["_data"][key] = value

    @functools.wraps(cls.__getitem__)
    def get_item(self: Any, item: object) -> Any:
        return self.__dict__["_data"][item]

    cls.__setitem__, cls.__getitem__ = set_item, get_item
