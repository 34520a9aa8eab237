"""Says which access of a confined app was denied, and what would allow it.

`Remedies` in `crates/common/host/src/confine/boundary.rs` and `denials.c` are the other sides.
"""

from __future__ import annotations

import ctypes
import errno
import json
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

from ..channel.frames import LIBC
from . import tree


class _Remedies(TypedDict):
    denier: str
    read: str
    write: str
    network: str | None


class _Facts(TypedDict):
    remedies: _Remedies
    protected: list[str]


class _Denial(NamedTuple):
    path: str
    is_write: bool


_facts: _Facts | None = json.loads(os.environ.get("UMBEL_DENIALS", "null"))
_take_denial = getattr(LIBC, "umbel_take_denial", None)
if _take_denial:
    _take_denial.restype = ctypes.c_char_p


def _take() -> Iterator[_Denial]:
    """Those since the last call, without any that the file's own mode explains."""
    while _facts and _take_denial and (noted := _take_denial()):
        denial = _Denial(os.path.realpath(os.fsdecode(noted[1:])), noted.startswith(b"w"))
        existing = denial.path if Path(denial.path).exists() else Path(denial.path).parent
        if os.access(existing, os.W_OK if denial.is_write else os.R_OK):
            yield denial


def _describe(denial: _Denial, facts: _Facts) -> str:
    remedies = facts["remedies"]
    remedy = remedies["write"] if denial.is_write else remedies["read"]
    if any(map(Path(denial.path).is_relative_to, facts["protected"])):
        remedy = "nothing allows that, since it is one of Umbel's own files"
    access = "writing" if denial.is_write else "reading"
    return f"{remedies['denier']} denied {access} {denial.path}; {remedy}"


def _is_of_network(error: BaseException) -> bool:
    is_refused = isinstance(error, OSError) and error.errno == errno.EPERM and not error.filename
    return is_refused or isinstance(error, socket.gaierror)


def _cause_of(chain: Sequence[BaseException]) -> str | None:
    if not _facts:
        return None
    denials, remedies = list(_take()), _facts["remedies"]
    if remedies["network"] and any(map(_is_of_network, chain)):
        return f"{remedies['denier']} denied using the network; {remedies['network']}"
    text = "".join(map(str, chain))
    named = [each for each in denials if Path(each.path).name in text]
    if named:
        return _describe(named[-1], _facts)
    # A library may hide a denial behind an error of its own, or behind an empty listing.
    return f"before that, {_describe(denials[-1], _facts)}" if denials else None


def explain(error: BaseException) -> str:
    """What to add to the text of an app's error, if Umbel knows more about it."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    cause = tree.explain_missing(chain) or _cause_of(chain)
    return f" ({cause})" if cause else ""


def log_unnoticed() -> None:
    """An app may go on without what it was denied, as `glob` does, and so use less of the data."""
    for denial in dict.fromkeys(_take()):
        assert _facts
        print(f"umbel: {_describe(denial, _facts)}", file=sys.stderr)
