"""The temporary files and folders that the app makes. Each attempt has other ones."""

from __future__ import annotations

import functools
import os
import shutil
import sys
import tempfile
import types
from pathlib import Path
from typing import Any, NamedTuple, Union

from ...app.sources import Sources, is_standard
from .kind import UnsavableError

# A file's content, a link's target, or `None` for a folder.
Content = Union[bytes, str, None]


class Tree(NamedTuple):
    """By their paths below a temporary folder. A temporary file has only the path `.`."""

    name: str
    # A module has made it at its import, and will again.
    is_of_import: bool
    changed: dict[str, Content]
    unchanged: list[str]


def _stamps(root: str) -> dict[str, tuple[int, int]]:
    paths = [Path(root), *Path(root).rglob("*")] if os.path.lexists(root) else []
    facts = {str(path.relative_to(root)): path.lstat() for path in paths}
    return {name: (it.st_size, it.st_ctime_ns) for name, it in facts.items()}


def _content(path: Path) -> Content:
    if path.is_symlink():
        return str(path.readlink())
    if not (path.is_dir() or path.is_file()):
        raise UnsavableError(f"{path} is neither a file nor a folder")
    return None if path.is_dir() else path.read_bytes()


def _remove(path: Path) -> None:
    is_folder = path.is_dir() and not path.is_symlink()
    shutil.rmtree(path) if is_folder else path.unlink(missing_ok=True)


def _fill(root: str, tree: Tree) -> None:
    for name in _stamps(root).keys() - {*tree.changed, *tree.unchanged}:
        _remove(Path(root, name))
    for name, content in sorted(tree.changed.items(), key=lambda it: Path(it[0]).parts):
        path = Path(root, name)
        if content is None:
            path.mkdir(0o700, exist_ok=True)
        elif isinstance(content, str):
            _remove(path)
            path.symlink_to(content)
        else:
            path.write_bytes(content)


def _is_importing(frame: types.FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


class Scratch:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        # In the order in which they were made.
        self.paths: list[str] = []
        self._of_imports: set[str] = set()
        # What they held when the training began.
        self._at_start: dict[str, dict[str, tuple[int, int]]] = {}

    def watch(self) -> None:
        """All that `tempfile` makes with a name comes from these two."""
        for name in ("mkdtemp", "_mkstemp_inner"):
            setattr(tempfile, name, self._noting(getattr(tempfile, name)))

    def _noting(self, make: Any) -> Any:
        @functools.wraps(make)
        def noted(*args: object, **kwargs: object) -> object:
            made, caller = make(*args, **kwargs), sys._getframe(1)
            while caller.f_back and is_standard(caller.f_code.co_filename):
                caller = caller.f_back
            if self._sources.runs_app_code(caller):
                self.paths.append(os.fsdecode(made[1] if isinstance(made, tuple) else made))
                if _is_importing(caller):
                    self._of_imports.add(self.paths[-1])
            return made

        return noted

    def begin(self) -> None:
        self.paths[:] = filter(os.path.lexists, self.paths)
        self._at_start = {root: _stamps(root) for root in self.paths}

    def save(self) -> list[Tree]:
        """In the order of `paths`."""
        self.paths[:] = [it for it in self.paths if it in self._at_start or os.path.lexists(it)]
        trees = []
        for root in self.paths:
            before = self._at_start.get(root, {})
            tree = Tree(Path(root).name, root in self._of_imports, {}, [])
            for name, stamp in _stamps(root).items():
                if before.get(name) == stamp:
                    tree.unchanged.append(name)
                else:
                    tree.changed[name] = _content(Path(root, name))
            trees.append(tree)
        return trees

    def restore(self, trees: list[Tree], made_before: int) -> None:
        """The first trees are of what was made before the training. Of the others, those that no
        import has just made again get new places."""
        imported = [it for it in self.paths[len(self._at_start) :] if os.path.lexists(it)]
        wanted = sum(tree.is_of_import for tree in trees[made_before:])
        if made_before != len(self._at_start) or wanted != len(imported):
            raise UnsavableError("the app has not made the same temporary files again")
        self.paths[made_before:] = [
            imported.pop(0) if tree.is_of_import else str(Path(tempfile.mkdtemp(), tree.name))
            for tree in trees[made_before:]
        ]
        for root, tree in zip(self.paths, trees):
            _fill(root, tree)

    @property
    def made_before(self) -> int:
        return len(self._at_start)
