"""Loads the user's own modules as the campaign first used them, whatever their files hold now."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .scope import Scope


class StoredModules:
    """Changes the loader's class, since a module that is loaded by its path meets no finder.

    `note` is given each module's name and path. It returns the source to use in the file's place.
    """

    def __init__(self, scope: Scope, note: Callable[[str, str], bytes | None]) -> None:
        self._scope = scope
        loader_class = importlib.machinery.SourceFileLoader
        usual = loader_class.get_code

        def get_code(loader: Any, fullname: str) -> Any:
            source = note(fullname, os.fsdecode(loader.path))
            if source is None:
                return usual(loader, fullname)
            return loader.source_to_code(source, loader.path)

        loader_class.get_code = get_code  # type: ignore[method-assign, assignment]
        if scope.modules:
            sys.meta_path.append(self)

    def find_spec(self, name: str, path: Any = None, _target: Any = None) -> Any:
        """The last finder to be asked. It finds a stored module whose file has been removed."""
        last = name.rpartition(".")[2]
        for folder in sys.path if path is None else path:
            for file in (f"{last}/__init__.py", f"{last}.py"):
                whole = os.path.normpath(Path(folder, file).absolute())
                found = self._scope.locate(whole)
                if found and found.name in self._scope.modules:
                    return importlib.util.spec_from_file_location(name, whole)
        return None
