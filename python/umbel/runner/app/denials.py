"""Says which access of a confined app was denied, and what would allow it.

`Remedies` in `crates/common/host/src/confine/boundary.rs` and `denials.c` are the other sides.
"""

from __future__ import annotations

import errno
import json
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

from ..channel.frames import encodable, memory_file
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


VARIABLE = "UMBEL_DENIED"
_facts: _Facts | None = json.loads(os.environ.get("UMBEL_DENIALS", "null"))
# What programs look for there is a setting or a device, which they can do without.
_OF_SYSTEM = ("/dev", "/etc", "/proc", "/run", "/sys", "/var/cache", "/var/run")
_SETTINGS = (".cfg", ".cnf", ".conf", ".ini", "/pyproject.toml")
_SETTINGS_FOLDERS = {".config", ".fonts", ".git", "fonts"}
_DRIVES = "/run/media"
# This process and its children append their denials to this file.
_file: int | None = None


def listen() -> None:
    global _file
    if _facts:
        _file = memory_file()
        os.environ[VARIABLE] = f"/proc/{Path('/proc/self').readlink()}/fd/{_file}"


def _resolved(path: str) -> str:
    try:
        return os.path.realpath(path)
    except OSError:
        # The links of other processes in `/proc` cannot be read.
        return path


def _take() -> Iterator[_Denial]:
    """Those since the last call, without any that the file's own mode explains."""
    if _file is None or not (size := os.fstat(_file).st_size):
        return
    content = os.pread(_file, size, 0)
    os.ftruncate(_file, 0)
    for noted in dict.fromkeys(content.split(b"\0")[:-1]):
        denial = _Denial(_resolved(os.fsdecode(noted[1:])), noted.startswith(b"w"))
        existing = denial.path if os.path.exists(denial.path) else Path(denial.path).parent  # noqa: PTH110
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


def _may_be_of_data(denial: _Denial, facts: _Facts) -> bool:
    path = Path(denial.path)
    # Being in a hidden folder says nothing: most libraries keep their data sets in one.
    is_dotfile = path.name.startswith(".") and not os.path.isdir(path)  # noqa: PTH112
    is_setting = is_dotfile or denial.path.endswith(_SETTINGS) or _SETTINGS_FOLDERS & {*path.parts}
    is_of_system = any(map(path.is_relative_to, _OF_SYSTEM)) and not path.is_relative_to(_DRIVES)
    is_foreign = is_of_system or any(map(path.is_relative_to, facts["protected"]))
    is_of_import = denial.path in map(_resolved, map(str, sys.path))
    return not (denial.is_write or is_setting or is_foreign or is_of_import)


def take_unnoticed() -> str | None:
    """Logs the denials that have led to no error, and returns one that may have withheld data.

    An app may go on without what it was denied, as `glob` does, and so train on less than it says.
    """
    withheld = None
    for denial in _take():
        assert _facts
        text = encodable(_describe(denial, _facts))
        print(f"umbel: {text}", file=sys.stderr)
        withheld = withheld or (text if _may_be_of_data(denial, _facts) else None)
    return withheld
