"""What an attempt's processes have changed in its mirror and in the user's folder.

| In the lineage's `writes/` | Is |
|---|---|
| `order` | What the preloaded library is to watch, for the workers that share the folder |
| `records/` | What each path was before the attempt changed it; see `undo.py` |
| `alive/RUN`, `alive/nodes` | The last moment at which the ServerApp or a worker could write |
| `contested/` | Names the records of the paths that a run which has ended since wrote to as well |

A plain run works in the user's own folder, and a campaign's `shared` paths are the user's too.
Whatever has changed there after those moments is someone else's work.
`crates/runner/src/attend/attempt.rs` keeps the ServerApp's moment.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import stat
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import cast

from ...files import undo
from ..checkpoints import File, is_file
from ..objects.kind import UnsavableError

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


def _end_ns(folder: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return max((int(it.read_bytes() or 0) for it in folder.glob("alive/*")), default=0)
    return 0


class Writes:
    """`users` is the working directory, unless that is in the mirror or among the outputs.

    `shared` has the real paths behind the mirror's shared ones.
    """

    def __init__(
        self, folder: Path, mirror: Path | None, users: Path | None, shared: list[Path]
    ) -> None:
        self.mirror, self.users, self.shared = mirror, users, shared
        self._folder = folder
        self._read: set[Path] = set()
        # The mirror may lie in the user's folder, so the first root that holds a path counts.
        roots = filter(None, [mirror, *shared, users])
        self._records: dict[Path, dict[str, undo.Record]] = {root: {} for root in roots}

    def records(self, *roots: Path | None) -> dict[str, undo.Record]:
        """By their paths. Those behind the links in the user's folder count as that folder's."""
        for file in set(undo.files_in(self._folder / "records")) - self._read:
            self._read.add(file)
            record = undo.read(file)
            root = next(filter(record.path.is_relative_to, self._records), self.users)
            if root and not undo.is_of_tracker(
                record.path, os.path.commonpath([root, record.path])
            ):
                self._records[root][str(record.path)] = record
        return {path: it for root in roots if root for path, it in self._records[root].items()}

    def real_records(self) -> dict[str, undo.Record]:
        """Those of the user's real files."""
        return self.records(self.users, *self.shared)

    def is_shared(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self.shared))

    def _note_start(self, run_id: int) -> None:
        self._folder.mkdir(0o700, exist_ok=True)
        for name in (str(run_id), "nodes") if self.users or self.shared else ():
            _write_private(self._folder / "alive" / name, b"")
        note_life(self._folder / "alive" / str(run_id), _LEASE_NS)

    def begin(self, run_id: int, left_out: Iterable[Path]) -> None:
        """Forget the earlier attempts' writes, and watch this one's."""
        self._note_start(run_id)
        for name in ("records", "contested"):
            shutil.rmtree(self._folder / name, ignore_errors=True)
        self._read, self._records = set(), {root: {} for root in self._records}
        records = os.path.realpath(self._folder / "records")
        skipped = list(map(os.path.realpath, left_out))
        ways = {self.users: undo.Watch.THROUGH_LINKS}
        order = undo.joined(
            undo.order(
                records,
                str(root),
                skipped,
                is_folder=root.is_dir(),
                watch=ways.get(root, undo.Watch.ALL),
            )
            for root in self._records
        )
        _write_private(self._folder / "order", os.fsencode(order))
        undo.watch(order)
        atexit.register(self._tell_other_lineages)

    def _other_lineages(self) -> list[Path]:
        return [it for it in self._folder.parents[1].glob("*/writes") if it != self._folder]

    def _tell_other_lineages(self) -> None:
        """This lineage's records go once it has completed."""
        with contextlib.suppress(OSError):
            own = {record.file.name for record in self.real_records().values()}
            for other in self._other_lineages() if own else []:
                for name in own.intersection(it.name for it in undo.files_in(other / "records")):
                    _write_private(other / "contested" / name, b"")

    def _contested(self) -> set[str]:
        """The names of the records whose paths another run has written to as well."""
        names = {each.name for each in undo.files_in(self._folder / "contested")}
        own = {record.file.name: record.file for record in self.real_records().values()}
        for other in self._other_lineages() if own else []:
            both = own.keys() & {each.name for each in undo.files_in(other / "records")}
            end_ns = _end_ns(other)
            names.update(name for name in both if own[name].stat().st_mtime_ns < end_ns)
        return names

    def changed_by_others(self, wanted: dict[Path, File]) -> list[Path]:
        """Of the real files that the run has written. `wanted` are those of its checkpoint."""
        records, contested, end_ns = self.real_records(), self._contested(), _end_ns(self._folder)
        changed = []
        for path in sorted({*map(Path, records), *wanted}):
            facts, record = undo.facts_of(path), records.get(str(path))
            if not facts or stat.S_ISDIR(facts.st_mode):
                continue
            if facts.st_ctime_ns <= end_ns and not (record and record.file.name in contested):
                continue
            is_comparable = stat.S_ISREG(facts.st_mode) and path in wanted and is_file(wanted[path])
            is_wanted = is_comparable and undo.hash_of(path) == wanted[path][0]
            if not (is_wanted or (record and record.is_current())):
                changed.append(path)
        return changed

    def require_restorable(self, wanted: dict[Path, File], changed: list[Path]) -> None:
        """A shared path is there for others to change."""
        if edited := [path for path in changed if not self.is_shared(path)]:
            more = f" and {len(edited) - 1} more of the run's files" if edited[1:] else ""
            raise UnsavableError(
                f"someone else has changed {edited[0]}{more}, and resuming would overwrite that;"
                " move it away first"
            )
        for record in self.records(self.users).values():
            is_lost = record.kind == undo.NOT_KEPT and record.path not in wanted
            if is_lost and not record.is_current():
                raise UnsavableError(
                    f"the run changed {record.path} after its checkpoint, and no copy of that file"
                    " could be kept"
                )

    def spare_others(self, wanted: Container[Path]) -> list[Path]:
        """Undo this attempt's writes to the user's folder if they have hit a file that is not the
        run's, and return those files. `wanted` are the checkpoint's.

        The code before a training runs again, and may empty a folder that has gained files since.
        """
        records = [it for it in self.records(self.users).values() if it.path not in wanted]
        earlier = [it for it in records if it.kind not in (undo.ABSENT, undo.FOLDER)]
        if harmed := sorted(it.path for it in earlier if not it.is_current()):
            undo.roll_back(records, lambda _: None)
            # These files are not the run's, so no later attempt may set them back.
            for record in filter(undo.Record.is_current, records):
                record.file.unlink()
                del self._records[cast(Path, self.users)][str(record.path)]
        return harmed

    def take_back(
        self, run_id: int, wanted: Iterable[Path], spared: set[Path], keep: Callable[[Path], None]
    ) -> None:
        """Undo the run's writes to real files. `keep` is called before a file is lost.

        What the run has made in a shared folder stays, since other runs may be reading it.
        """
        self._note_start(run_id)
        due = {
            record.path: record
            for record in self.real_records().values()
            if record.path not in spared and record.kind != undo.NOT_KEPT
            if record.kind == undo.FILE or not self.is_shared(record.path)
        }
        for path in set(wanted) - spared - due.keys():
            if (facts := undo.facts_of(path)) and not stat.S_ISDIR(facts.st_mode):
                keep(path)
        undo.roll_back(list(due.values()), keep)
