"""Calls the `umbel` command, so that Python does just what the command line does.

It writes its warnings and its error to a file, as JSON. See `crates/client/src/notices.rs`.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any


class UmbelError(RuntimeError):
    """Umbel could not do what was asked."""


class UsageError(UmbelError, ValueError):
    """An argument, a campaign file or an app is wrong."""


class RunFailed(UmbelError):
    """A run has failed, or not every run of a campaign has completed."""


class RunStopped(UmbelError):
    """A run was stopped, or a campaign was cancelled."""


class WaitTimedOut(UmbelError, TimeoutError):
    """The work has not ended in time."""


class ServerUnreachable(UmbelError, ConnectionError):
    """No server answers, and there is no state to read in its place."""


class UmbelWarning(UserWarning):
    """Something that a reader of the results must know."""


# By the command's exit status.
_ERRORS = {2: UsageError, 3: RunStopped, 4: WaitTimedOut, 5: ServerUnreachable}


def program() -> str:
    """A notebook's kernel often lacks its own environment on PATH."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("umbel") or ():
            if file.parts[-2:] == ("bin", "umbel"):
                return str(file.locate())
    if found := shutil.which("umbel"):
        return found
    raise UmbelError("the umbel command is not on PATH")


def flag_words(flags: Mapping[str, object]) -> list[str]:
    words = []
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif isinstance(value, Iterable) and not isinstance(value, str):
            words += [f"{flag}={each}" for each in value]
        elif value is not None and value is not False:
            words.append(f"{flag}={value}")
    return words


def environment() -> dict[str, str]:
    """With this interpreter's own programs first, such as its `flwr`."""
    folders = [str(Path(sys.executable).parent), os.environ.get("PATH", "")]
    return {**os.environ, "PATH": os.pathsep.join(folders)}


class Command:
    """One call, which begins at once. Its `folder` lasts as long as this object."""

    def __init__(self, words: Iterable[str | os.PathLike[str]], cwd: Path | None = None) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="umbel-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        (self.folder / "notices").touch()
        with (self.folder / "out").open("wb") as out, (self.folder / "err").open("wb") as err:
            self.process = subprocess.Popen(
                [program(), "--notices", self.folder / "notices", *words],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                cwd=cwd,
                env=environment(),
                # Interrupting a notebook's cell must not stop the work behind a handle.
                start_new_session=True,
            )

    def notices(self, kind: str) -> list[dict[str, Any]]:
        lines = (self.folder / "notices").read_bytes().splitlines(keepends=True)
        whole = (json.loads(line) for line in lines if line.endswith(b"\n"))
        return [notice for notice in whole if notice["kind"] == kind]

    def raise_error(self) -> None:
        """If the command has ended with one."""
        for notice in self.notices("error"):
            raise _ERRORS.get(notice["status"], UmbelError)(notice["text"])

    def output(self) -> bytes:
        """Waits for the command, and passes on its warnings and its error."""
        try:
            status = self.process.wait()
        finally:
            self.process.kill()
            self.process.wait()
        self.raise_error()
        if status:
            raise UmbelError(f"the umbel command has ended with status {status}")
        for notice in self.notices("warning"):
            warnings.warn(notice["text"], UmbelWarning, stacklevel=4)
        return (self.folder / "out").read_bytes()
