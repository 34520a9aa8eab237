"""Names that come out differently in each attempt, such as a folder with the time in its name.

The interrupted attempt's name is the one that stays.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterable

_WORD_WITH_DIGIT = re.compile(r"[^\W_]*\d[^\W_]*")
_STAMP = re.compile(r"[\da-f]*\d[\da-f]*(?:[-_:.T ]\d+)*")
_SHORTEST_STAMP = 4


def pairs(old: Collection[str], new: Collection[str]) -> list[tuple[str, str]]:
    """Each name that only `old` has, with the one that `new` has in its place. Folders come first.

    Two names are alike if they differ only in words that have a digit.
    """
    alike: dict[str, tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
    for side, names in enumerate([set(old) - set(new), set(new) - set(old)]):
        for name in sorted(names):
            alike[_WORD_WITH_DIGIT.sub("0", name)][side].append(name)
    found = [pair for a, b in alike.values() if len(a) == len(b) for pair in zip(a, b)]
    return sorted(found, key=lambda pair: pair[0].count("/"))


def sets_apart(old: str, new: str, names: Iterable[str]) -> bool:
    """Whether one of the files' names has a part of the text `old` that `new` lacks."""
    steps = set(old.split("/")) - {"", *new.split("/")}
    stamps = set(_STAMP.findall(old)) - set(_STAMP.findall(new))
    stamps = {each for each in stamps if len(each) >= _SHORTEST_STAMP}
    return any(
        not steps.isdisjoint(name.split("/")[1:]) or any(each in name for each in stamps)
        for name in names
    )
