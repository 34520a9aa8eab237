"""The folder of a lineage's checkpoints.

| In it | Is |
|---|---|
| `rounds/TRAINING-ROUND-RUN.zip` | A checkpoint: `header.json` and `state.pickle` |
| `models/TRAINING-ROUND-RUN.npz` | Its model, for the pickle and for `umbel pull` |
| `files/HASH` | The content of a file that the run has written |
| `nodes/ID/HASH` | A context of a node that shares the ServerApp's files |
| `traces/` | What was exchanged after each checkpoint; see `traces.py` |
| `writes/` | What the last attempt has changed in its working folder; see `writes.py` |
| `tries/` | What the last message of each node has changed; see `tries.py` |
| `app/` | `UMBEL_CHECKPOINT_DIR` |
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import stat
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from ..channel import clock as clocks
from ..record import model as models
from .traces import START

_HEADER, _STATE = "header.json", "state.pickle"
_KEPT = 2
_RESERVE_BYTES = 1 << 30

Dump = Callable[[IO[bytes]], object]
# The hash of its content, the nanosecond of its last change, and its mode. The mode of a folder or
# a link also has its type, and a link has its target in the place of a hash.
File = tuple[str, int, int]
# What was there before the run, and is gone.
DELETED: File = "", 0, 0


def is_file(file: File) -> bool:
    return bool(file[0]) and not stat.S_IFMT(file[2])


@dataclass
class Checkpoint:
    run: int
    # The attempt that did round 1.
    first_run: int
    # A pickle is read only by the software that wrote it.
    software: str
    # Counts the loops that take checkpoints. With 0, it has only the files of an app that saves its
    # own state.
    training: int = 0
    round: int = 0
    # The rounds of all trainings.
    progress: int = 0
    # It ends its training. A later training's checkpoint is of no use without it.
    is_final: bool = False
    # The loop, and how many rounds that was asked for.
    loop: str = ""
    nodes: list[int] = field(default_factory=list)
    # Of the nodes' contexts, by node id.
    versions: dict[str, str] = field(default_factory=dict)
    losses: str = ""
    # The files that the run has written, by their names.
    files: dict[str, File] = field(default_factory=dict)
    # The nodes whose contexts may have changed since those versions.
    stragglers: list[int] = field(default_factory=list)
    # Of the entropy that the code before its training has drawn. Format 5 has none.
    seed: str = ""
    has_model: bool = False
    # Of a simulation: what its nodes' generators follow from. Format 5 has neither.
    node_seed: str = ""
    message_counts: dict[str, int] = field(default_factory=dict)
    # The names of the files when the training began, with a slash after each folder.
    files_at_start: list[str] = field(default_factory=list)
    # For each further name of a file, its first one.
    hard_links: dict[str, str] = field(default_factory=dict)
    # Of a simulation with devices.
    clock: clocks.Saved | None = None
    # Of a script that runs from its real files: the hashes of its modules, by their paths.
    modules: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.training:03}-{self.round:09}-{self.run}"


class Content(NamedTuple):
    """Of a loop's checkpoint."""

    # About how many bytes.
    size: int
    dump: Dump
    # The pickle only refers to these arrays. Empty unless they are NumPy's.
    model: Mapping[str, bytes]


def write_whole(path: Path, size: int, dump: Dump) -> None:
    """The file, of about that size, has its name only once it is all on the disk."""
    # A full disk would hold up the run itself.
    total, _, free = shutil.disk_usage(path.parent)
    if total and free < size + min(_RESERVE_BYTES, total // 10):
        raise OSError(f"the disk of {path.parent} is nearly full")
    draft = path.with_name(f"{os.getpid()}.draft")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            dump(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Folder:
    def __init__(self, path: Path) -> None:
        self.app, self.files, self.traces = path / "app", path / "files", path / "traces"
        self._rounds, self._models = path / "rounds", path / "models"
        self.writes = path / "writes"
        # Oldest first.
        self.kept: list[Checkpoint] = []
        # One that is written, and that no attempt would go on from yet.
        self.draft: Checkpoint | None = None
        # One that is in memory only.
        self.held: Checkpoint | None = None

    def _path(self, checkpoint: Checkpoint) -> Path:
        return self._rounds / f"{checkpoint.name}.zip"

    def _model_of(self, checkpoint: Checkpoint) -> Path:
        return self._models / f"{checkpoint.name}.npz"

    def needed(self) -> list[Checkpoint]:
        """Those for which the files and the nodes' states must stay."""
        return [*self.kept, *filter(None, [self.draft, self.held])]

    def find(self) -> list[str]:
        """Fill `kept`, and return the names of the files that are no checkpoints any more."""
        damaged = []
        for path in sorted(self._rounds.glob("*.zip")):
            try:
                with zipfile.ZipFile(path) as archive:
                    checkpoint = Checkpoint(**json.loads(archive.read(_HEADER)))
                    if archive.testzip() or checkpoint.name != path.stem:
                        raise zipfile.BadZipFile
                if checkpoint.has_model:
                    with zipfile.ZipFile(self._model_of(checkpoint)) as archive:
                        if archive.testzip():
                            raise zipfile.BadZipFile
                self.kept.append(checkpoint)
            except Exception:
                damaged.append(path.name)
        return damaged

    def resumable(self) -> list[Checkpoint]:
        """The kept checkpoints that a loop can go on from, oldest first."""
        return [each for each in self.kept if each.training]

    def write(self, checkpoint: Checkpoint, content: Content | None) -> None:
        """No attempt goes on from it until it is finished. That of a loop becomes the draft."""

        def dump(file: IO[bytes]) -> None:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_HEADER, json.dumps(vars(checkpoint)))
                if content:
                    with archive.open(_STATE, "w", force_zip64=True) as state:
                        content.dump(state)

        size, model = (content.size, content.model) if content else (0, {})
        if model:
            checkpoint.has_model = True
            write_whole(self._model_of(checkpoint), size, lambda file: models.write(model, file))
        write_whole(self._path(checkpoint).with_suffix(".draft"), size, dump)
        self.draft = checkpoint if content else self.draft

    def finish(self, checkpoint: Checkpoint) -> None:
        self._path(checkpoint).with_suffix(".draft").replace(self._path(checkpoint))
        for path in (self._models, self._rounds):
            folder = os.open(path, os.O_RDONLY)
            # Not every file system can sync a folder.
            with contextlib.suppress(OSError):
                os.fsync(folder)
            os.close(folder)

    def drop_draft(self) -> None:
        self.draft = None
        self._drop_needless()

    @contextlib.contextmanager
    def content_of(self, checkpoint: Checkpoint) -> Iterator[tuple[IO[bytes], dict[str, bytes]]]:
        """Its pickle, and its model."""
        model = models.read(self._model_of(checkpoint)) if checkpoint.has_model else {}
        with zipfile.ZipFile(self._path(checkpoint)) as archive, archive.open(_STATE) as state:
            yield state, model

    def add(self, checkpoint: Checkpoint) -> None:
        """Count a finished checkpoint as kept, and drop those that it makes needless."""
        others = [each for each in self.kept if each.name != checkpoint.name]
        everything = [*others, checkpoint]
        of_loops = [each for each in everything if each.training]
        of_app = [each for each in everything if not each.training]
        older = [each for each in of_loops[:-_KEPT] if each.is_final]
        self.kept = of_app[-1:] + older + of_loops[-_KEPT:]
        self._drop_needless()

    def _drop_needless(self) -> None:
        names = {START, *(each.name for each in self.needed())}
        names.update(file[0] for each in self.needed() for file in each.files.values())
        for folder in (self._rounds, self._models, self.files, self.traces):
            for path in folder.iterdir():
                if path.stem not in names:
                    path.unlink(missing_ok=True)


def module_hash(path: str, text: bytes | None = None) -> str:
    """Of `text`, or else of the file as it is now."""
    with contextlib.suppress(OSError):
        text = Path(path).read_bytes() if text is None else text
    return hashlib.sha256(text or b"").hexdigest()
