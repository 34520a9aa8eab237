"""What an attempt's processes have changed in its mirror and in the user's folder.

| In the lineage's `writes/` | Is |
|---|---|
| `order` | What the preloaded library is to watch, for the workers that share the folder |
| `records/` | What each path was before the attempt changed it; see `undo.py` |
| `alive/RUN`, `alive/nodes` | The last moment at which the ServerApp or a worker could write |

A plain run works in the user's own folder. Whatever has changed there after those moments is
someone else's work. `crates/common/host/src/app/attempt.rs` keeps the ServerApp's moment.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path

from . import undo
from .checkpoints import File, is_file
from .kind import UnsavableError

# Until the shim notes the next moment.
_LEASE_NS = 2 * 10**9


def note_life(path: Path, lease_ns: int = 0) -> None:
    """By the clock of the file system, which may be another host's."""
    with contextlib.suppress(OSError), path.open("r+b", buffering=0) as file:
        os.utime(file.fileno())
        file.write(b"%020d" % (os.fstat(file.fileno()).st_ctime_ns + lease_ns))


def _write_private(path: Path, content: bytes) -> None:
    path.parent.mkdir(0o700, exist_ok=True)
    path.touch(0o600)
    path.write_bytes(content)


class Writes:
    """`users` is the working directory, unless that is in the mirror or among the outputs."""

    def __init__(self, folder: Path, mirror: Path | None, users: Path | None) -> None:
        self.mirror, self.users = mirror, users
        self._folder = folder
        self._read: set[Path] = set()
        self._records: dict[Path | None, dict[str, undo.Record]] = {mirror: {}, users: {}}

    def records(self, root: Path | None) -> dict[str, undo.Record]:
        """Those in the mirror or in the user's folder, by their paths."""
        for file in set(undo.files_in(self._folder / "records")) - self._read:
            self._read.add(file)
            record = undo.read(file)
            # The mirror may lie in the user's folder.
            owner = next((it for it in self._records if it and it in record.path.parents), None)
            if owner and not undo.is_of_tracker(record.path, owner):
                self._records[owner][str(record.path)] = record
        return self._records[root]

    def _note_start(self, run_id: int) -> None:
        self._folder.mkdir(0o700, exist_ok=True)
        for name in (str(run_id), "nodes") if self.users else ():
            _write_private(self._folder / "alive" / name, b"")
        note_life(self._folder / "alive" / str(run_id), _LEASE_NS)

    def begin(self, run_id: int, left_out: Iterable[Path]) -> None:
        """Forget the earlier attempts' writes, and watch this one's."""
        self._note_start(run_id)
        shutil.rmtree(self._folder / "records", ignore_errors=True)
        self._read, self._records = set(), {root: {} for root in self._records}
        records = os.path.realpath(self._folder / "records")
        roots, skipped = filter(None, self._records), list(map(os.path.realpath, left_out))
        order = undo.joined(undo.order(records, str(root), skipped) for root in roots)
        _write_private(self._folder / "order", os.fsencode(order))
        undo.watch(order)

    def changed_by_others(self, wanted: dict[Path, File]) -> list[Path]:
        """Of the files that the run has written. `wanted` are those of its checkpoint."""
        moments = [int(it.read_bytes() or 0) for it in self._folder.glob("alive/*")]
        records, changed, end_ns = self.records(self.users), [], max(moments, default=0)
        for path in sorted({*map(Path, records), *wanted}):
            facts, record = undo.facts_of(path), records.get(str(path))
            if not facts or stat.S_ISDIR(facts.st_mode) or facts.st_ctime_ns <= end_ns:
                continue
            is_comparable = stat.S_ISREG(facts.st_mode) and path in wanted and is_file(wanted[path])
            is_wanted = is_comparable and undo.hash_of(path) == wanted[path][0]
            if not (is_wanted or (record and record.is_current())):
                changed.append(path)
        return changed

    def require_restorable(self, wanted: dict[Path, File]) -> None:
        if changed := self.changed_by_others(wanted):
            more = f" and {len(changed) - 1} more of the run's files" if changed[1:] else ""
            raise UnsavableError(
                f"someone has changed {changed[0]}{more} since the interrupted attempt, and"
                " resuming would overwrite that; move it away first"
            )
        for record in self.records(self.users).values():
            is_lost = record.kind == undo.NOT_KEPT and record.path not in wanted
            if is_lost and not record.is_current():
                raise UnsavableError(
                    f"the run changed {record.path} after its checkpoint, and no copy of that file"
                    " could be kept"
                )

    def take_back(self, run_id: int, wanted: dict[Path, File], store: Path, replaced: Path) -> None:
        """Undo the run's writes to the user's folder, apart from what others have changed since.

        Someone may also have written to such a file while the run went on, which nothing shows. So
        each content that `store` does not have is kept in `replaced`.
        """

        def keep(path: Path) -> None:
            if path.is_symlink() or not (store / undo.hash_of(path)).exists():
                undo.set_aside(path, replaced / path.relative_to(self.users or "/"))

        changed, records = set(self.changed_by_others(wanted)), self.records(self.users)
        self._note_start(run_id)
        for path in wanted:
            record, facts = records.get(str(path)), undo.facts_of(path)
            has_no_copy = not record or record.kind == undo.NOT_KEPT
            if has_no_copy and facts and (stat.S_ISREG(facts.st_mode) or path.is_symlink()):
                keep(path)
        undo.roll_back([each for each in records.values() if each.path not in changed], keep)
