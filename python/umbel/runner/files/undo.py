"""What paths were before a process first changed them, and the way back to that.

The preloaded library writes these records, in `crates/common/host/preload/undo.c`, so they cover
the writes of C libraries too. Each record is a file: `KIND MODE MTIME SIZE INODE PATH`, a NUL, and
the earlier content or the link's target.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import os
import re
import shutil
import stat
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, NamedTuple

from ..app.tree import is_disguised

VARIABLE = "UMBEL_UNDO"
PIECE_BYTES = 1 << 20
_MOST_HEADER_BYTES = 4200

ABSENT, FILE, FOLDER, LINK = "-", "f", "d", "l"
# A file that has only been appended to, so that its size is enough.
APPENDED = "a"
# A file that is too large, or whose copy has failed.
NOT_KEPT = "?"

# A tracker names its files for one process, or shares them among all runs, and goes on by itself.
_OF_TRACKER = re.compile(
    r"/(wandb|mlruns|mlartifacts|\.aim|\.neptune|\.cometml-runs)(/|$)|/mlflow\.db|\.tfevents\."
)


# The orders that every call of `watch` keeps.
_standing: list[str] = []


class Watch(enum.Enum):
    ALL = "f"
    # A file that is only appended to is not copied.
    SPARING_LOGS = "a"
    # Also what lies behind the links below the folder.
    THROUGH_LINKS = "l"
    # A file of over 1 MiB is not copied.
    SMALL_FILES = "s"


class Record(NamedTuple):
    path: Path
    kind: str
    mode: int
    modified_ns: int
    size: int
    inode: int
    file: Path
    # Of the content in `file`.
    offset: int

    def open_content(self) -> IO[bytes]:
        (content := self.file.open("rb")).seek(self.offset)
        return content

    def mark(self) -> Path:
        """Under `Watch.SMALL_FILES`, it is touched whenever the path loses all of its content."""
        return self.file.with_suffix(".replaced")

    def target(self) -> str:
        with self.open_content() as content:
            return os.fsdecode(content.read())

    def is_current(self) -> bool:
        """Whether the path is as the record has it."""
        if not (facts := facts_of(self.path)):
            return self.kind == ABSENT
        if stat.S_ISDIR(facts.st_mode):
            return self.kind == FOLDER
        if is_disguised(self.path):
            return self.kind == LINK
        if stat.S_ISLNK(facts.st_mode):
            return self.kind == LINK and str(self.path.readlink()) == str(Path(self.target()))
        if self.kind not in (FILE, APPENDED, NOT_KEPT) or facts.st_size != self.size:
            return False
        if self.kind != FILE:
            return facts.st_mtime_ns == self.modified_ns
        with self.open_content() as content:
            return digest_of(content) == hash_of(self.path)


def is_of_tracker(path: Path | str, root: Path | str = "") -> bool:
    return bool(_OF_TRACKER.search(str(path), len(str(root))))


def digest_of(file: IO[bytes], copy: IO[bytes] | None = None) -> str:
    digest = hashlib.sha256()
    while piece := file.read(PIECE_BYTES):
        digest.update(piece)
        if copy:
            copy.write(piece)
    return digest.hexdigest()[:32]


def hash_of(path: Path) -> str:
    with path.open("rb") as file:
        return digest_of(file)


def facts_of(path: Path) -> os.stat_result | None:
    """`None` also if a link leads to its folder, since what lies there is another file."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if os.path.realpath(path.parent) == str(path.parent):
            return path.lstat()
    return None


@functools.lru_cache(8)
def _of_tools() -> list[str]:
    """The beginnings of the paths that belong to no run, even inside its working directory."""
    folders = [sys.prefix, "/dev", "/proc", "/sys", "/tmp"]
    names = ("FLWR_HOME", "HF_HOME", "TMPDIR", "TORCH_HOME", "XDG_CACHE_HOME")
    folders += filter(None, map(os.environ.get, names))
    home = os.path.realpath(os.path.expanduser("~"))  # noqa: PTH111
    return [*(f"{os.path.realpath(each)}/" for each in folders), f"{home.rstrip('/')}/."]


def order(
    records: str,
    root: str,
    left_out: Iterable[str],
    *,
    is_folder: bool = True,
    watch: Watch = Watch.ALL,
) -> str:
    """Asks for records of a file, or of what is below a folder. `root` has no link in it."""
    root = root.rstrip("/") + "/" * is_folder
    skipped = [f"{root}.umbel/", *(f"{each}/" for each in left_out), *_of_tools()]
    is_near = (lambda _: True) if watch is Watch.THROUGH_LINKS else lambda it: it.startswith(root)
    passed = [each for each in skipped if is_near(each) and not root.startswith(each)]
    return "\x1f".join([watch.value, records, root, *passed])


def joined(orders: Iterable[str]) -> str:
    return "\x1e".join(filter(None, orders))


def watch(*orders: str) -> None:
    os.environ[VARIABLE] = joined([*_standing, *orders])


def watch_always(orders: Iterable[str]) -> None:
    _standing.append(joined(orders))
    os.environ[VARIABLE] = joined([_standing[-1], os.environ.get(VARIABLE, "")])


def add(orders: str) -> None:
    """Beside those that are in force, until `remove`."""
    os.environ[VARIABLE] = joined([os.environ.get(VARIABLE, ""), orders])


def remove(orders: str) -> None:
    os.environ[VARIABLE] = joined(os.environ.get(VARIABLE, "").replace(orders, "").split("\x1e"))


def record_name(path: str) -> str:
    """FNV-1a with 128 bits, as in `undo.c`."""
    value = 0x6C62272E07BB014262B821756295C58D
    for byte in os.fsencode(path):
        value = (value ^ byte) * (1 << 88 | 0x13B) % (1 << 128)
    return f"{value:032x}"


def read(file: Path) -> Record:
    with file.open("rb") as opened:
        header = opened.read(_MOST_HEADER_BYTES).partition(b"\0")[0]
    kind, *numbers, path = os.fsdecode(header).split(" ", 5)
    mode, modified_ns, size, inode = map(int, numbers)
    return Record(Path(path), kind, mode, modified_ns, size, inode, file, len(header) + 1)


def files_in(records: Path) -> list[Path]:
    with contextlib.suppress(FileNotFoundError):
        return [each for each in records.iterdir() if not each.suffix]
    return []


def set_aside(path: Path, replaced: Path) -> None:
    """Keep a copy of a file or a link as `replaced`, or beside an earlier one of that name."""
    replaced.parent.mkdir(0o700, parents=True, exist_ok=True)
    while os.path.lexists(replaced):
        replaced = replaced.with_name(f"{replaced.name}~")
    shutil.copy2(path, replaced, follow_symlinks=False)


def roll_back(records: list[Record], before_losing: Callable[[Path], object]) -> None:
    """A folder stays if anything without a record is in it."""
    due = [each for each in records if each.kind != NOT_KEPT and not each.is_current()]
    due.sort(key=lambda each: each.path.parts)
    for record in reversed(due):
        if not (facts := facts_of(record.path)):
            continue
        if stat.S_ISDIR(facts.st_mode):
            with contextlib.suppress(OSError):
                record.path.rmdir()
        elif stat.S_ISREG(facts.st_mode) or stat.S_ISLNK(facts.st_mode):
            before_losing(record.path)
            # Its other names must follow only if they had this file before.
            is_same = facts.st_nlink == 1 or facts.st_ino == record.inode
            is_in_place = record.kind == APPENDED or (record.kind == FILE and is_same)
            if not (is_in_place and stat.S_ISREG(facts.st_mode)):
                record.path.unlink()
    for record in due:
        _bring_back(record)


def _bring_back(record: Record) -> None:
    path = record.path
    if record.kind == ABSENT or os.path.realpath(path.parent) != str(path.parent):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    if record.kind == FOLDER:
        path.mkdir(record.mode | 0o700, exist_ok=True)
    elif record.kind == LINK:
        path.symlink_to(record.target())
    elif record.kind == FILE:
        with record.open_content() as content, path.open("wb") as file:
            shutil.copyfileobj(content, file)
        # Only the owner may do this, and a file may be a colleague's.
        with contextlib.suppress(PermissionError):
            path.chmod(record.mode)
            os.utime(path, ns=(record.modified_ns, record.modified_ns))
    elif path.is_file() and path.stat().st_size > record.size:
        os.truncate(path, record.size)
