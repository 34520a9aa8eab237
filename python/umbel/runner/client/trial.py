"""Keeps the way back from what a message writes under `--node-gpus auto`, which may do it again.

`crates/runner/src/workers/host/trials.rs` is the other side.
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import shutil
import stat
from pathlib import Path

from ..app import tree
from ..channel import fields
from ..channel.frames import encodable
from ..files import undo
from .exiting import descriptors

_TABLES = (".csv", ".json", ".jsonl", ".tsv")
# What `torch.compile` keeps in the temporary folder, for all processes.
_COMPILED = "/torchinductor_"


def _writable_files() -> dict[tuple[int, str], tuple[int, int]]:
    """By descriptor and path, something that changes when this process writes there."""
    found = {}
    for descriptor, path in descriptors().items():
        with contextlib.suppress(OSError):
            facts, mode = (
                os.fstat(descriptor),
                fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE,
            )
            if stat.S_ISREG(facts.st_mode) and facts.st_nlink and mode != os.O_RDONLY:
                # A database writes without moving its position.
                modified = facts.st_mtime_ns if mode == os.O_RDWR else 0
                found[descriptor, path] = os.lseek(descriptor, 0, os.SEEK_CUR), modified
    return found


def _is_log(path: str) -> bool:
    """Like what the app prints, a log may show both tries."""
    handlers = (each() for each in logging._handlerList)  # type: ignore[attr-defined]
    names = filter(None, (getattr(each, "baseFilename", None) for each in handlers))
    is_logged = path in map(os.path.realpath, names) and not path.endswith(_TABLES)
    return is_logged or undo.is_of_tracker(path)


def _changes_in(records: Path) -> list[undo.Record]:
    noted = map(undo.read, undo.files_in(records))
    own = (each for each in noted if _COMPILED not in str(each.path))
    return [each for each in own if not (_is_log(str(each.path)) or each.is_current())]


def _is_shared(record: undo.Record) -> bool:
    """A record lies in `MESSAGE/NODE/`, and then leaves its node's name in `written/RECORD/`."""
    node, name, top = record.file.parent.name, record.file.name, record.file.parents[2]
    writers = {each.parent.name for each in top.glob(f"[0-9]*/*/{name}")}
    writers.update(each.name for each in top.glob(f"written/{name}/*"))
    return writers != {node} and not record.path.is_dir()


def _take_back(records: Path) -> str | None:
    """Return what prevents that, if anything does."""
    due = _changes_in(records)
    for record in due:
        if record.kind == undo.NOT_KEPT:
            return f"no copy of {record.path} could be kept"
        if _is_shared(record):
            return f"it has written to {record.path}, as other nodes do"
    undo.roll_back(due, lambda _: None)
    shutil.rmtree(records, ignore_errors=True)
    return None


class Trial:
    """One try of one message."""

    def __init__(self, task: fields.Task, trial: fields.TrialFiles) -> None:
        self._task, self._records = task, os.path.realpath(trial["records"])
        self._order = ""
        self._open: dict[tuple[int, str], tuple[int, int]] = {}
        try:
            obstacle = _take_back(Path(self._records)) if trial["is_repeat"] else None
        except OSError as error:
            obstacle = f"its files cannot be set back: {error}"
        self.failure = obstacle and encodable(
            f"a message to virtual node {task['partition']} must be done again with fewer workers,"
            f" but {obstacle}; give --node-gpus a number"
        )

    def begin(self) -> None:
        """Comes after the app's import, whose writes are the worker's and not the message's."""
        task = self._task
        own = str(Path(self._records).parents[1]), task["undoing"]["writes"]
        left_out = [os.path.realpath(each) for each in own if each]
        # The order for `/` passes over folders such as `/tmp`, in which the others may lie.
        roots = ["/", "/tmp", os.environ.get("TMPDIR", "/"), os.environ.get(tree.FOLDER, "/")]
        roots += task["run_dir"], task["working_dir"] or "."
        self._order = undo.joined(
            undo.order(self._records, root, left_out, watch=undo.Watch.SPARING_LOGS)
            for root in dict.fromkeys(map(os.path.realpath, roots))
        )
        undo.add(self._order)
        self._open = _writable_files()

    def end(self) -> fields.GpuUse:
        """Return the message's writes that could not be taken back."""
        undo.remove(self._order)
        now = _writable_files() if self._open else {}
        changed = (key[1] for key, before in self._open.items() if now.get(key) != before)
        use: fields.GpuUse = {}
        if path := next((path for path in changed if not _is_log(path)), None):
            use["lasting_write"] = encodable(path)
        shared = filter(_is_shared, _changes_in(Path(self._records)))
        if record := min(shared, key=lambda each: each.kind == undo.APPENDED, default=None):
            is_appended = record.kind == undo.APPENDED
            use["shared_write"] = {"path": encodable(str(record.path)), "is_appended": is_appended}
        return use
