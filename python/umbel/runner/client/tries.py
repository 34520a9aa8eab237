"""Undoes what a ClientApp has written for a message, if that message comes again.

A node that has restarted gets its last message again. `context.state` is then as it was before that
message, and the files must be too. An app that writes nothing costs one look at a folder.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from pathlib import Path

from ..app import tree
from ..channel.fields import Task
from ..checkpoint.files import writes
from ..files import undo


class NotUndone(Exception):
    pass


class Tries:
    """`crates/runner/src/workers/worker.rs` describes the fields of a task's `undoing`."""

    def __init__(self) -> None:
        # The lineage's `writes/`, and its order.
        self._writes: str | None = None
        self._order = ""
        self._real: dict[str, str] = {}

    def begin(self, task: Task, message_id: str) -> None:
        """In the ClientApp's working directory."""
        fields, orders = task["undoing"], []
        if fields["writes"] != self._writes:
            self._writes, self._order = fields["writes"], ""
            if self._writes is not None:
                with contextlib.suppress(OSError):
                    self._order = os.fsdecode(Path(self._writes, "order").read_bytes())
            undo.watch(self._order)
        if not fields["tries"]:
            return
        tries, run_dir = self._resolved(fields["tries"]), self._resolved(task["run_dir"])
        own = f"{tries}/{task['node_id']}"
        name = f"{task['run']['run_id']}-{message_id}"
        if os.access(own, os.F_OK):
            undo.watch(self._order)
            try:
                # An app may send one message twice, and that is no second try.
                for earlier in Path(own).glob(f"{name}.*"):
                    if earlier.suffix != f".{fields['process']}":
                        _undo(earlier, Path(run_dir), Path(fields["replaced"]))
            finally:
                shutil.rmtree(own, ignore_errors=True)
        records = f"{own}/{name}.{fields['process']}"
        left_out = list(map(self._resolved, fields["left_out"]))
        others = task["working_dir"] or ".", *filter(None, [os.environ.get(tree.FOLDER)])
        for root in (run_dir, *map(self._resolved, others)):
            orders.append(undo.order(records, root, left_out, watch=undo.Watch.SPARING_LOGS))
        undo.watch(self._order, *orders)

    def _resolved(self, path: str) -> str:
        if path not in self._real:
            self._real[path] = os.path.realpath(path)
        return self._real[path]

    def note_life(self) -> None:
        """A ClientApp may write for longer than its ServerApp lives."""
        if self._order and os.access(f"{self._writes}/records", os.F_OK):
            writes.note_life(Path(f"{self._writes}/alive/nodes"))


def _undo(first_try: Path, run_dir: Path, replaced: Path) -> None:
    def keep(path: Path) -> None:
        if not path.is_relative_to(run_dir):
            undo.set_aside(path, replaced / path.relative_to("/"))

    # Those of all nodes that this one can see, as `NAME/NODE/TRY/RECORD`.
    run_id = first_try.name.partition("-")[0]
    every = first_try.parents[2].glob(f"*/*/{run_id}-*/*")
    shared = {each.name for each in every if each.parent != first_try}
    due = []
    for record in map(undo.read, undo.files_in(first_try)):
        if undo.is_of_tracker(record.path) or record.is_current():
            continue
        if record.kind == undo.NOT_KEPT:
            raise NotUndone(f"no copy of {record.path} could be kept")
        if record.file.name not in shared or record.path.is_dir():
            due.append(record)
        else:
            # Setting it back would lose what the other nodes have written.
            print(
                f"umbel: {record.path} keeps what was written before the node restarted, since"
                " other nodes write to it too",
                file=sys.stderr,
            )
    undo.roll_back(due, keep)
