"""Tells when modules have been imported, before the importer can use them."""

from __future__ import annotations

import contextlib
import importlib.machinery
import itertools
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def ask_later_finders(
    finder: object, name: str, path: Sequence[str] | None, target: ModuleType | None
) -> ModuleSpec | None:
    """What the finders that come after this one in `sys.meta_path` make of an import."""
    later = list(itertools.dropwhile(lambda each: each is not finder, sys.meta_path))[1:]
    finders = (each for each in later if hasattr(each, "find_spec"))
    return next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)


class ImportHook:
    """Calls `then` with the name of each wanted module, once that and all that it imports have run.

    `is_wanted` is given a module's name and its file. All that runs within `around`.
    """

    def __init__(
        self,
        is_wanted: Callable[[str, str], bool],
        then: Callable[[str], object] = lambda _: None,
        around: Callable[[str], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self._is_wanted, self._then, self._around = is_wanted, then, around
        self._thread = threading.local()
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = ask_later_finders(self, name, path, target)
        loader: Any = spec and spec.loader
        # Such a loader serves this one module.
        is_plain = isinstance(loader, importlib.machinery.SourceFileLoader)
        if is_plain and self._is_wanted(name, loader.path):
            self._hook(loader, name)
        return spec

    def _hook(self, loader: Any, name: str) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            is_nested, self._thread.is_busy = getattr(self._thread, "is_busy", False), True
            try:
                with contextlib.nullcontext() if is_nested else self._around(name):
                    execute(module)
            finally:
                self._thread.is_busy = is_nested
            if not is_nested:
                self._then(name)

        loader.exec_module = exec_module
