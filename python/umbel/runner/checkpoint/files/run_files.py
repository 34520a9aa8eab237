"""Keeps the files that a run has written with each checkpoint, and gives them to the next attempt.

An attempt begins without them, as the first one did. At each training they then become what they
were at that training's checkpoint. So a log has each round once, the code between two trainings
does not see the second one's files, and a ClientApp that keeps its model in a file does not start a
round ahead.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from ...app import tree
from ...files import undo
from ..checkpoints import DELETED, Checkpoint, File, is_file, write_whole
from ..objects.kind import UnsavableError
from ..objects.scratch import Scratch
from . import dated_names
from .open_files import OpenFiles
from .shared_paths import SharedPaths
from .writes import Writes

_OUTPUTS, _MIRROR, _USERS = "outputs", "work", "user"
# What lies behind a link that leaves the user's folder, by its absolute path.
_LINKED = "user-linked"
# The nodes make this folder, and each node's own in it.
_NODES = f"{_OUTPUTS}/nodes"

_Stamp = tuple[int, int, int]


def _stamp(facts: os.stat_result) -> _Stamp:
    return facts.st_size, facts.st_ctime_ns, facts.st_ino


def _order_of_restoring(item: tuple[str, File]) -> tuple[bool, str]:
    """Folders and links, outermost first. The files follow in the order that they have."""
    return (True, "") if is_file(item[1]) else (False, item[0])


class RunFiles:
    """`store` has the contents. What was in a mirror before `began_ns` is not the run's own.

    A file's name starts with `outputs/`, `work/` for the mirror, or `user/` for the user's folder.
    """

    def __init__(
        self,
        store: Path,
        outputs: Path,
        writes: Writes,
        shared: SharedPaths,
        began_ns: int,
        scratch: Scratch,
    ) -> None:
        self._store, self.writes, self._scratch = store, writes, scratch
        roots = {_OUTPUTS: outputs.resolve(), _MIRROR: writes.mirror, _USERS: writes.users}
        self._roots = {label: root for label, root in roots.items() if root}
        self._shared = shared
        # The shared files that others have changed, and that are not restored.
        self.spared: set[Path] = set()
        self._began_ns = began_ns
        self._known: dict[str, tuple[_Stamp, str]] = {}
        self._open = OpenFiles()
        # What was there when the training began, with a slash after each folder.
        self.at_start: list[str] = []
        self._opaque_at_start: dict[str, _Stamp] = {}
        self._restored: dict[str, File] = {}
        # As of the last `save`: for each further name of a file, its first one.
        self.hard_links: dict[str, str] = {}
        # The links from this attempt's dated names to the interrupted attempt's.
        self._aliases: set[str] = set()
        # As the app sees them.
        self.folders = [str(outputs), str(self._roots[_OUTPUTS]), str(writes.mirror or outputs)]
        atexit.register(self._remove_aliases, os.getpid())

    def _path(self, name: str) -> Path:
        label, _, inside = name.partition("/")
        if label == _LINKED:
            return Path("/", inside)
        return self._shared.real_path_of(self._roots.get(label, self._roots[_OUTPUTS]) / inside)

    def _is_real(self, name: str) -> bool:
        return name.startswith(_USERS) or self.writes.is_shared(self._path(name))

    def among_real_files(self, files: dict[str, File]) -> dict[Path, File]:
        return {self._path(name): it for name, it in files.items() if self._is_real(name)}

    def _walk(self, folder: str) -> Iterator[tuple[str, os.stat_result]]:
        with contextlib.suppress(FileNotFoundError):
            for entry in tree.own_entries(folder):
                if entry.name != "__pycache__":
                    with contextlib.suppress(FileNotFoundError):
                        yield entry.path, entry.stat(follow_symlinks=False)
                    if entry.is_dir(follow_symlinks=False):
                        yield from self._walk(entry.path)

    def _written_in(self, root: Path) -> dict[str, os.stat_result | None]:
        found: dict[str, os.stat_result | None] = {}
        is_mirror = root == self.writes.mirror
        # A program without the preloaded library leaves no records.
        for path, facts in self._walk(str(root)) if is_mirror else []:
            if stat.S_ISREG(facts.st_mode) and facts.st_ctime_ns >= self._began_ns:
                found[path] = facts
        for record in self.writes.records(root, *self.writes.shared * is_mirror).values():
            # Comparing a file with its earlier content would cost as much as saving it.
            if record.kind == undo.FILE or not record.is_current():
                found[str(self._shared.place_of(record.path))] = undo.facts_of(record.path)
        for path in self._shared.data_set(found):
            del found[path]
        return found

    def _survey(self) -> dict[str, os.stat_result | None]:
        """All that the run has written, by name. `None` is for what it has deleted."""
        # A checkpoint has the temporary files in another place.
        temporary = self._scratch.paths[: self._scratch.made_before]
        inside = tuple(f"{os.path.realpath(each)}/" for each in temporary)
        left_out = {
            str(self._shared.place_of(Path(it))) for it in (*self._aliases, *self._opaque())
        }
        found = {}
        for label, root in self._roots.items():
            entries = self._walk(str(root)) if label == _OUTPUTS else self._written_in(root).items()
            for path, facts in entries:
                kind = stat.S_IFMT(facts.st_mode) if facts else stat.S_IFREG
                is_plain = kind in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
                if is_plain and path not in left_out and not f"{path}/".startswith(inside):
                    is_inside = f"{path}/".startswith(f"{str(root).rstrip('/')}/")
                    name = f"{label}/{path[len(str(root)) :].lstrip('/')}"
                    found[name if is_inside else _LINKED + path] = facts
        return found

    def _stored(self, name: str, facts: os.stat_result) -> str | None:
        """The file's hash, if the store has it as it is."""
        stamp, digest = self._known.get(name, (None, ""))
        return digest if stamp == _stamp(facts) and (self._store / digest).exists() else None

    def _owned(self, *others: str) -> Callable[[str], bool]:
        """Tells whether a path is the run's, or starts with one of `others`."""
        starts = *others, *(f"{it}/" for label, it in self._roots.items() if label != _USERS)
        recorded = self.writes.real_records()
        return lambda path: path.startswith(starts) or path in recorded

    def flush(self) -> None:
        self._open.flush(self._owned(*map(os.path.realpath, self._scratch.paths)))

    def _opaque(self) -> dict[str, str | None]:
        opaque = self._open.opaque()
        own = filter(self._owned(), opaque) if opaque else []
        return {it: opaque[it] for it in own if not undo.is_of_tracker(it) and Path(it).is_file()}

    def _listing(self) -> list[str]:
        return [
            name + "/" * stat.S_ISDIR(facts.st_mode)
            for name, facts in self._survey().items()
            if facts and _NODES not in (name, name.rpartition("/")[0])
            if not undo.is_of_tracker(name)
        ]

    def begin_training(self) -> None:
        self.flush()
        self.at_start = self._listing()
        self._opaque_at_start = {path: _stamp(Path(path).stat()) for path in self._opaque()}

    def require_savable(self) -> None:
        """A C library's file that no round has changed is made again by the next attempt."""
        self.flush()
        for path, encoder in self._opaque().items():
            if encoder or self._opaque_at_start.get(path) != _stamp(Path(path).stat()):
                raise _unrestorable(path, encoder)

    def changed_bytes(self) -> int:
        return sum(
            facts.st_size
            for name, facts in self._survey().items()
            if facts and stat.S_ISREG(facts.st_mode) and not self._stored(name, facts)
        )

    def save(self) -> dict[str, File]:
        """Oldest first."""
        files, known, self.hard_links = {}, {}, {}
        firsts: dict[tuple[int, int], str] = {}
        found = sorted(self._survey().items(), key=lambda it: it[1].st_mtime_ns if it[1] else 0)
        for name, facts in found:
            with contextlib.suppress(FileNotFoundError):
                if not facts:
                    files[name] = DELETED
                elif stat.S_ISREG(facts.st_mode):
                    digest = self._stored(name, facts) or self._copy(self._path(name))
                    known[name] = _stamp(facts), digest
                    files[name] = digest, facts.st_mtime_ns, facts.st_mode & 0o777
                    if (first := firsts.setdefault((facts.st_dev, facts.st_ino), name)) != name:
                        self.hard_links[name] = first
                else:
                    is_link = stat.S_ISLNK(facts.st_mode)
                    target = str(self._path(name).readlink()) if is_link else ""
                    files[name] = self._portable(target), facts.st_mtime_ns, facts.st_mode
        self._known = known
        return files

    def _portable(self, target: str) -> str:
        """A link's target. No path has a NUL, so that stands for one of the attempt's folders."""
        for place, folder in enumerate(self.folders):
            if f"{target}/".startswith(f"{folder}/"):
                return f"{place}\0{target[len(folder) :]}"
        return target

    def _copy(self, path: Path) -> str:
        """The hash is of the copy, since a ClientApp may still be writing."""
        digests = []

        def dump(copy: IO[bytes]) -> None:
            with path.open("rb") as file:
                digests.append(undo.digest_of(file, copy))

        write_whole(self._store / "new.draft", path.stat().st_size, dump)
        return (self._store / "new.draft").replace(self._store / digests[0]).name

    def damaged(self, files: dict[str, File]) -> str | None:
        """The name of a file whose content is not there whole."""
        for name, file in files.items():
            copy = self._store / file[0]
            if is_file(file) and not (copy.is_file() and undo.hash_of(copy) == file[0]):
                return name.partition("/")[2]
        return None

    def restore(self, checkpoint: Checkpoint, *, spares_real_files: bool = False) -> None:
        """What only this attempt has made, under a name of its own, stays."""
        files = checkpoint.files
        if spares_real_files:
            files = {name: it for name, it in files.items() if not self._is_real(name)}
        self.flush()
        # Format 5, which has no seed, kept no account of the user's folder.
        is_accounted = checkpoint.seed and not spares_real_files
        harmed = self.writes.spare_others(self.among_real_files(files)) if is_accounted else []
        for old, new in dated_names.pairs(checkpoint.files_at_start, self._listing()):
            self._rename(self._path(new), self._path(old))
        self.flush()
        for path, encoder in self._opaque().items():
            if any(str(self._path(name)) == path and is_file(it) for name, it in files.items()):
                raise _unrestorable(path, encoder)

        earlier = {*self._restored, *(name.rstrip("/") for name in checkpoint.files_at_start)}
        gone = (earlier & self._survey().keys()) - files.keys()
        gone.update(name for name, file in files.items() if tuple(file) == DELETED)
        for name in sorted(gone, reverse=True):
            self._remove(self._path(name))
        links = {
            name: it for name, it in checkpoint.hard_links.items() if {name, it} <= files.keys()
        }
        for name, file in sorted(files.items(), key=_order_of_restoring):
            is_trackers = undo.is_of_tracker(name) and os.path.lexists(self._path(name))
            if tuple(file) == DELETED or is_trackers:
                continue
            if name not in links or not self._link(self._path(name), self._path(links[name])):
                self._put(name, file, [self._path(it) for it in links if links[it] == name])
        self._open.seek_to_ends()
        self._restored, self.at_start = files, checkpoint.files_at_start
        if harmed:
            raise UnsavableError(
                f"the code before the training has changed {harmed[0]}, which the interrupted"
                " attempt had not touched. That file is as it was again; move it away first"
            )

    def has_restored(self, checkpoint: Checkpoint) -> bool:
        return self._restored is checkpoint.files

    def _rename(self, new: Path, old: Path) -> None:
        """Open files and the working directory follow. A path that the app still holds in a place
        that is not restored, such as a logger, leads through a link until the attempt ends."""
        new = new.parent.resolve() / new.name
        if not os.path.lexists(old):
            old.parent.mkdir(parents=True, exist_ok=True)
            new.rename(old)
        elif old.is_dir() and new.is_dir() and not new.samefile(old):
            # The old folder has stayed, since someone else's file is in it.
            entries = list(new.iterdir())
            if any(os.path.lexists(old / each.name) for each in entries):
                return
            if Path.cwd() == new:
                os.chdir(old)
            for each in entries:
                each.rename(old / each.name)
            new.rmdir()
        else:
            return
        new.symlink_to(os.path.relpath(old, new.parent))
        self._aliases.add(str(new))

    def _remove_aliases(self, owner: int) -> None:
        """A new day's folder that holds only such a link goes with it."""
        aliases = sorted(self._aliases, reverse=True) if os.getpid() == owner else []
        records = self.writes.records(self.writes.users, self.writes.mirror) if aliases else {}
        made = {Path(path) for path, record in records.items() if record.kind == undo.ABSENT}
        made -= set(map(self._path, self._restored))
        for alias in filter(Path.is_symlink, map(Path, aliases)):
            alias.unlink()
            with contextlib.suppress(OSError):
                for folder in itertools.takewhile(made.__contains__, alias.parents):
                    folder.rmdir()

    def _remove(self, path: Path) -> None:
        """A folder stays if anything is in it that is not the run's."""
        facts = None if path in self.spared else undo.facts_of(path)
        if facts and stat.S_ISDIR(facts.st_mode):
            with contextlib.suppress(OSError):
                path.rmdir()
        elif facts:
            path.unlink()

    def _link(self, path: Path, first: Path) -> bool:
        """Not every file system has hard links."""
        with contextlib.suppress(OSError):
            if {path, first}.isdisjoint(self.spared) and path.parent.resolve() == path.parent:
                if not (path.exists() and path.samefile(first)):
                    path.unlink(missing_ok=True)
                    os.link(first, path)
                return True
        return False

    def _has_no_stray_name(self, path: Path, facts: os.stat_result, others: list[Path]) -> bool:
        """Whether its other names are those of the checkpoint, or the user's own."""
        if facts.st_nlink <= 1 + sum(it.exists() and it.samefile(path) for it in others):
            return True
        records = self.writes.real_records()
        is_real = self.writes.is_shared(path) or bool(self.writes.users)
        is_real = is_real and not any(map(path.is_relative_to, self.folders))
        return is_real and (str(path) not in records or records[str(path)].inode == facts.st_ino)

    def _put(self, name: str, file: File, other_names: list[Path]) -> None:
        path, (content, modified_ns, mode) = self._path(name), file
        if path in self.spared:
            return
        if path.parent.resolve() != path.parent:
            raise UnsavableError(f"a link has taken the place of the folder {path.parent}")
        path.parent.mkdir(parents=True, exist_ok=True)
        facts = path.lstat() if os.path.lexists(path) else None
        # Another run may be reading a shared file.
        may_be_read = is_file(file) and self.writes.is_shared(path) and path.is_file()
        if may_be_read and undo.hash_of(path) == content:
            # This makes the preloaded library count it among the files of this attempt.
            path.open("ab").close()
            return
        # A file that the app has open must stay the same file.
        stays = facts and is_file(file) and stat.S_ISREG(facts.st_mode)
        stays = facts and stays and self._has_no_stray_name(path, facts, other_names)
        if facts and not (stays or (stat.S_ISDIR(mode) and stat.S_ISDIR(facts.st_mode))):
            path.rmdir() if stat.S_ISDIR(facts.st_mode) else path.unlink()
        if stat.S_ISDIR(mode):
            path.mkdir(mode & 0o777 | 0o700, exist_ok=True)
        elif stat.S_ISLNK(mode):
            place, is_own, rest = content.partition("\0")
            path.symlink_to(self.folders[int(place)] + rest if is_own else content)
        else:
            if facts and stays and not facts.st_mode & 0o200:
                path.chmod(mode | 0o200)
            with (self._store / content).open("rb") as stored, path.open("wb") as restored:
                shutil.copyfileobj(stored, restored, undo.PIECE_BYTES)
            # An app may look for its newest file. Only the owner may do this.
            with contextlib.suppress(PermissionError):
                path.chmod(mode)
                os.utime(path, ns=(modified_ns, modified_ns))
            self._known[name] = _stamp(path.stat()), content

    def are_named_by(self, old: str, new: str) -> bool:
        """Whether the interrupted attempt's text leads to restored files, unlike this one's."""
        roots = (*self.folders, *map(str, self._roots.values()))
        is_elsewhere = old.startswith("/") and not old.startswith(roots)
        return not is_elsewhere and dated_names.sets_apart(old, new, self._restored)


def _unrestorable(path: str, encoder: str | None) -> UnsavableError:
    writer = f"a {encoder}" if encoder else "a C library"
    return UnsavableError(
        f"{writer} keeps {Path(path).name} open for writing, and could not go on with that file"
        " after an interruption; close it in each round"
    )
