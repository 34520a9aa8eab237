"""Loads the user's own modules as the campaign first used them, whatever their files hold now."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from .scope import Scope, is_installed


class StoredModules:
    """Changes the loader's class, since a module that is loaded by its path meets no finder.

    `note` is given each module's name and path. It returns the source to use in the file's place.
    `miss` is given the paths that an import has tried in vain, and the importing frame.
    """

    def __init__(
        self,
        scope: Scope,
        note: Callable[[str, str], bytes | None],
        miss: Callable[[list[str], FrameType], None],
    ) -> None:
        self._scope, self._miss = scope, miss
        loader_class = importlib.machinery.SourceFileLoader
        usual = loader_class.get_code

        def get_code(loader: Any, fullname: str) -> Any:
            source = note(fullname, os.fsdecode(loader.path))
            if source is None:
                return usual(loader, fullname)
            return loader.source_to_code(source, loader.path)

        loader_class.get_code = get_code  # type: ignore[method-assign, assignment]
        sys.meta_path.append(self)

    def find_spec(
        self, name: str, path: Sequence[object] | None = None, _target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        """The last finder to be asked. It finds a stored module whose file has been removed."""
        last, tried = name.rpartition(".")[2], []
        for folder in sys.path if path is None else path:
            if not isinstance(folder, str) or is_installed(f"{folder}/"):
                continue
            for file in (f"{last}/__init__.py", f"{last}.py"):
                whole = os.path.normpath(Path(folder, file).absolute())
                found = self._scope.locate(whole)
                if found and found.name in self._scope.modules:
                    return importlib.util.spec_from_file_location(name, whole)
                tried.append(whole)
        self._miss(tried, sys._getframe(1))
        return None
