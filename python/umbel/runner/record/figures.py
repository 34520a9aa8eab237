"""Finds the numbers in whatever an app gives as its metrics."""

from __future__ import annotations

import contextlib
import json
import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from typing import Any, Union

# A number travels as its `repr`, which is exact and can be NaN.
Figure = Union[str, list[str]]
Figures = dict[str, Figure]

# For one source in one round.
MOST_KEYS = 5000
MOST_NUMBERS = 20_000
LONGEST_KEY = 200
# Of one key in one round.
MOST_VALUES = 100
# What the server takes in one report.
_REPORT_KEYS = 1000
_REPORT_NUMBERS = 5000
_DEEPEST = 8
_NUMPY_REPR = re.compile(r"np\.\w+\((.*)\)")
# Printing rounds and shortens an array, so its numbers cannot be read back.
_PRINTED_ARRAY = re.compile(r"((tensor|array|tf\.Tensor)\(|\[)[\s\[]*(-?\d|nan|-?inf)", re.I)


def _from_text(text: str) -> Any:
    """What `json.dumps` or `str` has made text of, or else the text itself."""
    numpy = _NUMPY_REPR.fullmatch(text)
    with contextlib.suppress(ValueError):
        return float(numpy[1] if numpy else text)
    with contextlib.suppress(RecursionError, ValueError):
        return json.loads(text) if text.startswith(("[", "{")) else text
    return text


def _plain(value: object) -> Any:
    if isinstance(value, str):
        return _from_text(value)
    with contextlib.suppress(Exception):
        if hasattr(value, "tolist"):
            return value.tolist()
        # TensorFlow's tensors have only this.
        if hasattr(value, "numpy"):
            return value.numpy().tolist()
    return value


def _number(value: Any) -> str | None:
    with contextlib.suppress(OverflowError, TypeError, ValueError):
        return None if isinstance(value, (str, bytes)) else repr(float(value))
    return None


def _leaves(
    name: str, value: object, numeric: Container[str], depth: int
) -> Iterator[tuple[str, Figure | None]]:
    """`None` stands for a value that cannot be read. Labels and empty values yield nothing."""
    value = _plain(value)
    if isinstance(value, (list, tuple)):
        numbers = [it for each in value if (it := _number(_plain(each))) is not None]
        if len(numbers) == len(value):
            yield name, numbers
            return
        value = dict(enumerate(value))
    if isinstance(value, Mapping) and depth < _DEEPEST:
        for key, inner in value.items():
            yield from _leaves(f"{name}.{key}", inner, numeric, depth + 1)
    elif isinstance(value, str):
        if name in numeric or _PRINTED_ARRAY.match(value):
            yield name, None
    elif value is not None and not isinstance(value, bytes):
        yield name, _number(value)


def read(metrics: Mapping[Any, Any], numeric: Container[str]) -> tuple[Figures, list[str]]:
    """Return the figures, and the names of the values that cannot be read or named.

    Text under one of the `numeric` names is no label, since that name has had a number before.
    """
    figures: Figures = {}
    lost = []
    for key, value in metrics.items():
        for name, figure in _leaves(str(key), value, numeric, 0):
            encoded = name.encode(errors="replace")
            if figure is None or len(encoded) > LONGEST_KEY or encoded.decode() in figures:
                lost.append(encoded.decode()[:LONGEST_KEY])
            else:
                figures[encoded.decode()] = figure
    return figures, lost


def _size(figure: Figure) -> int:
    return 1 if isinstance(figure, str) else len(figure)


def within_limits(new: Figures, known: Figures) -> Figures:
    """As many as fit beside those that the round has.

    Long lists go first, and then the keys of the largest numbered family, such as `class_17`. So
    one key for each class never pushes `accuracy` out.
    """
    family_of = {key: re.sub(r"\d+", "", key) for key in new}
    members = Counter(family_of.values())
    keys, numbers = len(known), sum(map(_size, known.values()))
    kept = {}
    for key in sorted(new, key=lambda key: (_size(new[key]), members[family_of[key]], len(key))):
        size, is_new = _size(new[key]), key not in known
        growth = size if is_new else size - _size(known[key])
        is_within = keys + is_new <= MOST_KEYS and numbers + growth <= MOST_NUMBERS
        if is_within and size <= _REPORT_NUMBERS:
            kept[key] = new[key]
            keys, numbers = keys + is_new, numbers + growth
    return kept


def in_reports(figures: Figures) -> Iterator[Figures]:
    part: Figures = {}
    numbers = 0
    for key, figure in figures.items():
        if len(part) == _REPORT_KEYS or numbers + _size(figure) > _REPORT_NUMBERS:
            yield part
            part, numbers = {}, 0
        part[key] = figure
        numbers += _size(figure)
    if part:
        yield part


def values_of(key: str, known: Figures) -> list[Figure]:
    """The values that a round has kept for this key, in their order."""
    values: list[Figure] = []
    while (name := f"{key}#{len(values) + 1}") in known:
        values.append(known[name])
    return values or ([known[key]] if key in known else [])


def numbered(key: str, values: list[Figure]) -> Figures:
    """Of several values in one round, `key` is the last, and `key#1` the first."""
    each = {f"{key}#{count}": value for count, value in enumerate(values[:MOST_VALUES], 1)}
    return {key: values[-1], **(each if len(values) > 1 else {})}
