"""Keeps the files that a run has written with each checkpoint, and gives them to the next attempt.

They come back as they were at the checkpoint. So a log has each round once, and a ClientApp that
keeps its model in a file of the run's does not start a round ahead.
"""

from __future__ import annotations

import contextlib
import gc
import hashlib
import io
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from . import tree
from .checkpoints import File, write_whole

_PIECE_BYTES = 1 << 20


def _stamp(facts: os.stat_result) -> tuple[int, int, int]:
    return facts.st_size, facts.st_ctime_ns, facts.st_ino


def _hash(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            digest.update(piece)
    return digest.hexdigest()[:32]


class RunFiles:
    """`store` has the contents. What was in `mirror` before `began_ns` is not the run's own.

    The files in `scratch` are only flushed here. That list grows as the app makes them.
    """

    def __init__(
        self,
        store: Path,
        outputs: Path,
        mirror: Path | None,
        shared: list[Path],
        began_ns: int,
        scratch: list[str],
    ) -> None:
        self._store, self._scratch = store, scratch
        self._roots = {"outputs": outputs.resolve()}
        if mirror:
            self._roots["work"] = mirror.resolve()
        self._shared = {str(path.parent.resolve() / path.name) for path in shared}
        self._began_ns = began_ns
        self._known: dict[str, tuple[tuple[int, int, int], str]] = {}
        self._writers: dict[tuple[int, str], list[Any]] = {}
        # As the app sees them.
        self.folders = [
            str(outputs),
            str(self._roots["outputs"]),
            str(self._roots.get("work", outputs)),
        ]

    def _written(self, folder: str, since_ns: int) -> Iterator[tuple[str, os.stat_result]]:
        with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name == "__pycache__" or entry.path in self._shared:
                    continue
                if tree.is_borrowed(entry.path):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    yield from self._written(entry.path, since_ns)
                elif entry.is_file(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):
                        if (facts := entry.stat()).st_ctime_ns >= since_ns:
                            yield entry.path, facts

    def _open_files(self) -> dict[tuple[int, str], list[Any]]:
        """The app's file objects for each descriptor that writes to one of the run's files."""
        roots = (
            *(f"{root}/" for root in self._roots.values()),
            *map(os.path.realpath, self._scratch),
        )
        found = []
        for link in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                target = str(link.readlink())
                if target.startswith(roots) and link.lstat().st_mode & 0o200:
                    found.append((int(link.name), target))
        known = {key: [it for it in self._writers.get(key, []) if not it.closed] for key in found}
        # Searching all objects takes long, so it is done only for a descriptor that is new.
        if any(key not in self._writers or known[key] != self._writers[key] for key in found):
            kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
            files = [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]
            known = {key: [it for it in files if _descriptor(it) == key[0]] for key in found}
        self._writers = known
        return known

    def flush(self) -> None:
        for files in self._open_files().values():
            for file in sorted(files, key=lambda it: not isinstance(it, io.TextIOWrapper)):
                file.flush()

    def _survey(self) -> Iterator[tuple[str, Path, os.stat_result, str | None]]:
        """Each file's name, path and facts, and its hash if the store has it as it is."""
        for label, root in self._roots.items():
            for path, facts in self._written(str(root), self._began_ns if label == "work" else 0):
                name = label + path[len(str(root)) :]
                stamp, digest = self._known.get(name, (None, ""))
                is_stored = stamp == _stamp(facts) and (self._store / digest).exists()
                yield name, Path(path), facts, digest if is_stored else None

    def changed_bytes(self) -> int:
        return sum(facts.st_size for _, _, facts, digest in self._survey() if not digest)

    def save(self) -> dict[str, File]:
        """Oldest first."""
        files, known = {}, {}
        for name, path, facts, stored in sorted(self._survey(), key=lambda it: it[2].st_mtime_ns):
            with contextlib.suppress(FileNotFoundError):
                known[name] = _stamp(facts), stored or self._copy(path)
                files[name] = known[name][1], facts.st_mtime_ns, facts.st_mode & 0o777
        self._known = known
        return files

    def _copy(self, path: Path) -> str:
        """The hash is of the copy, since a ClientApp may still be writing."""
        digest = hashlib.sha256()

        def dump(copy: IO[bytes]) -> None:
            with path.open("rb") as file:
                while piece := file.read(_PIECE_BYTES):
                    digest.update(piece)
                    copy.write(piece)

        write_whole(self._store / "new.draft", path.stat().st_size, dump)
        return (self._store / "new.draft").replace(self._store / digest.hexdigest()[:32]).name

    def damaged(self, files: dict[str, File]) -> str | None:
        """The name of a file whose content is not there whole."""
        for name, (digest, _, _) in files.items():
            if not (self._store / digest).is_file() or _hash(self._store / digest) != digest:
                return name.partition("/")[2]
        return None

    def restore(self, files: dict[str, File]) -> list[str]:
        """Return the names of those that could not be restored."""
        self.flush()
        writers = {path: (number, objects) for (number, path), objects in self._writers.items()}
        left_out = []
        for name, (digest, modified_ns, mode) in files.items():
            label, _, inside = name.partition("/")
            root = self._roots.get(label, self._roots["outputs"])
            path = root / inside
            number, objects = writers.get(str(path), (None, []))
            # A compressed stream or an archive cannot go on from another's bytes.
            is_text = any(
                type(getattr(it, "buffer", None)) is type(other)
                for it in objects
                for other in objects
            )
            # A link in a mirror leads to a file that is not the run's own.
            if not path.parent.resolve().is_relative_to(root) or (number and not is_text):
                left_out.append(inside)
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_symlink():
                path.unlink()
            if not (path.is_file() and _hash(path) == digest):
                shutil.copyfile(self._store / digest, path)
            # An app may look for its newest file.
            path.chmod(mode | 0o200)
            os.utime(path, ns=(modified_ns, modified_ns))
            self._known[name] = _stamp(path.stat()), digest
            for file in objects:
                file.seek(0, os.SEEK_END)
        return left_out


def _descriptor(file: Any) -> int | None:
    try:
        return int(file.fileno())
    except (OSError, ValueError):
        return None
