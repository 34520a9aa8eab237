"""Tells when modules have been imported, before the importer can use them."""

from __future__ import annotations

import contextlib
import importlib.machinery
import itertools
import sys
import threading
from collections.abc import Callable
from typing import Any


class ImportHook:
    """Calls `then` with the name of each wanted module, once that and all that it imports have run.

    `is_wanted` is given a module's name and its file. All that runs within `around`.
    """

    def __init__(
        self,
        is_wanted: Callable[[str, str], bool],
        then: Callable[[str], None] = lambda _: None,
        around: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self._is_wanted, self._then, self._around = is_wanted, then, around
        self._thread = threading.local()
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        later = list(itertools.dropwhile(lambda each: each is not self, sys.meta_path))[1:]
        finders = (each for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        loader: Any = spec and spec.loader
        # Such a loader serves this one module.
        is_plain = isinstance(loader, importlib.machinery.SourceFileLoader)
        if is_plain and self._is_wanted(name, loader.path):
            self._hook(loader, name)
        return spec

    def _hook(self, loader: Any, name: str) -> None:
        execute = loader.exec_module

        def exec_module(module: Any) -> None:
            vars(loader).pop("exec_module", None)
            is_nested, self._thread.is_busy = getattr(self._thread, "is_busy", False), True
            try:
                with contextlib.nullcontext() if is_nested else self._around():
                    execute(module)
            finally:
                self._thread.is_busy = is_nested
            if not is_nested:
                self._then(name)

        loader.exec_module = exec_module
