"""Learns which libraries a ClientApp imports, and imports them once for all later workers.

Only Python's own modules, the packages that Umbel knows and those that the app names count. Any
other may note a run's folder when it is imported, or change runs that never import it.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..app import denials, tree
from ..app.project import Project
from ..app.sources import is_fit_to_preload, is_standard
from ..channel.fields import Import
from ..files import undo
from .generators import Generators, shared_state
from .variables import set_in_functions

# These start threads or open devices once used, and forking them has not been shown to be safe.
_UNSAFE = {"jax", "jaxlib", "tensorflow"}
# Apps set these along with their seeds. No library reads them while it is imported.
_HARMLESS_VARIABLES = {"CUBLAS_WORKSPACE_CONFIG", "PYTHONHASHSEED", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"}
# Umbel sets these for each message.
_OWN_VARIABLES = {"PWD", "PYTHONPATH", "UMBEL_RUN_DIR", *tree.VARIABLES}
_OWN_VARIABLES |= {denials.VARIABLE, undo.VARIABLE}
# Stands among the variables, since a library's tensors depend on it in the same way.
_DTYPE = "torch's default dtype"
# torch writes the first to a temporary folder. The second is another name for the runner itself.
_NOT_EDITABLE = ("_remote_module", "__mp_main__")
# pyarrow's allocator has this thread, and does without it after a fork.
_HARMLESS_THREADS = {"jemalloc_bg_thd"}
_HARMLESS_FILES = {"/dev/null", "/dev/random", "/dev/urandom"}


class Spoilt(Exception):
    """This process is no longer fit to fork workers from."""


class Obstacle(NamedTuple):
    """Why workers are left to import some libraries."""

    cause: str
    # The first of them. Those that the app imports before it have been preloaded.
    first_left: str | None = None


def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    folders += [entry for entry in sys.path if entry.endswith("-packages")]
    return tuple(f"{os.path.normpath(folder)}/" for folder in folders)


def _origin(name: str) -> str:
    spec = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")
    return os.path.normpath(str(getattr(spec, "origin", "")))


def _changed_dtype() -> str | None:
    """torch cannot be asked in the middle of its own import."""
    torch = getattr(sys.modules.get("torch"), "__dict__", {})
    if "get_default_dtype" not in torch or getattr(torch["__spec__"], "_initializing", False):
        return None
    dtype = str(torch["get_default_dtype"]())
    return None if dtype == "torch.float32" else dtype


def _root_logging() -> object:
    return logging.root.level, list(logging.root.handlers)


@contextlib.contextmanager
def _in_any_folder() -> Iterator[None]:
    """A library that notes the working directory gets a path that leads to each process's own."""
    stock, is_on = os.getcwd, True
    os.getcwd = functools.wraps(stock)(lambda: "/proc/self/cwd" if is_on else stock())
    try:
        yield
    finally:
        os.getcwd, is_on = stock, False


class ImportWatch:
    """Notes a worker's imports in the order in which they begin. It finds no module itself."""

    def __init__(self, is_library: Callable[[str], bool]) -> None:
        self.is_loading = True
        self._is_library = is_library
        self._variables = self._raw_variables().copy()
        self._seen: list[Import] = []

    @staticmethod
    def _raw_variables() -> dict[bytes, bytes]:
        """Comparing these takes microseconds, which matters for thousands of modules."""
        return os.environ._data  # type: ignore[attr-defined, no-any-return]

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> None:
        new = {}
        if self._raw_variables() != self._variables:
            changed = self._raw_variables().items() - self._variables.items()
            new = {os.fsdecode(key): os.fsdecode(value) for key, value in changed}
            self._variables = self._raw_variables().copy()
        if dtype := _changed_dtype():
            new[_DTYPE] = dtype
        self._seen.append((name, new, self.is_loading))

    def take(self) -> list[Import]:
        seen, self._seen = self._seen, []
        libraries: list[Import] = []
        variables: dict[str, str] = {}
        for name, new, is_loading in seen:
            variables.update(new)
            if self._is_library(name):
                libraries.append((name, variables, is_loading))
                variables = {}
        return libraries


def _listed(folder: str, read: Callable[[Path], object]) -> dict[str, str]:
    found = {}
    for entry in Path(folder).iterdir():
        with contextlib.suppress(OSError):
            found[entry.name] = str(read(entry)).strip()
    return found


def _open_files() -> set[tuple[str, str]]:
    return set(_listed("/proc/self/fd", Path.readlink).items())


def _threads() -> set[tuple[str, str]]:
    # Some libraries, such as OpenBLAS, end their threads before a fork and start them when needed.
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return set(_listed("/proc/self/task", lambda task: (task / "comm").read_text()).items())


class Preloader:
    """Lives in the fork server."""

    def __init__(self, project: Project, generators: Generators, *, is_on: bool) -> None:
        self._generators = generators
        self._app_folder, self._named = project.folder, project.preloaded
        self._is_on = is_on
        self._libraries = _library_folders()

    def _is_library(self, name: str) -> bool:
        origin = _origin(name)
        is_fit = is_fit_to_preload(name) or is_standard(origin)
        return origin.startswith(self._libraries) and (
            is_fit or name.partition(".")[0] in self._named
        )

    def watch(self) -> ImportWatch:
        """Call this in a worker."""
        watch = ImportWatch(self._is_library)
        if self._is_on:
            sys.meta_path.insert(0, watch)
        return watch

    def preload(self, imports: list[Import]) -> Obstacle | None:
        """Return why some of them are left to the workers, if any are. Raise `Spoilt` otherwise."""
        if unsafe := _UNSAFE.intersection(name for name, _, _ in imports):
            self._is_on = False
            return Obstacle(f"{min(unsafe)} is not known to be safe to fork")
        files, threads, state = _open_files(), _threads(), shared_state()
        modules, root_logging = set(sys.modules), _root_logging()
        with self._generators.watching(), _in_any_folder():
            obstacle = self._import(imports)

        if unsafe := _UNSAFE.intersection(sys.modules):
            raise Spoilt(f"{min(unsafe)} is not known to be safe to fork")
        if shared_state() != state:
            raise Spoilt("a library seeds or draws from the global random generators at import")
        # The app's own `logging.basicConfig` would then come second, and do nothing.
        if _root_logging() != root_logging:
            raise Spoilt("a library configures logging at import")
        for name in set(sys.modules) - modules:
            is_elsewhere = _origin(name)[:1] == "/" and not _origin(name).startswith(
                self._libraries
            )
            if is_elsewhere and not name.startswith(_NOT_EDITABLE):
                raise Spoilt(f"a library imports {name}, which is editable or not installed")
        for _, name in _threads() - threads:
            if name not in _HARMLESS_THREADS:
                raise Spoilt(f"a library starts the thread {name!r} at import")
        # This also finds a library that has initialised CUDA.
        for _, path in _open_files() - files:
            if path not in _HARMLESS_FILES:
                raise Spoilt(f"a library keeps {path} open from its import")
        own = {path.stem for path in self._app_folder.glob("*.py")}
        own |= {path.parent.name for path in self._app_folder.glob("*/__init__.py")}
        for name in own.intersection(set(sys.modules) - modules):
            raise Spoilt(f"a library imports {name}, which is also a module of the app")
        self._is_on = obstacle is None
        return obstacle

    def _import(self, imports: list[Import]) -> Obstacle | None:
        # The app's own variables, such as KERAS_BACKEND, with the values that they had before.
        replaced: dict[str, str | None] = {}
        run_folders: set[str] = set()
        set_late = set_in_functions(self._app_folder) - _HARMLESS_VARIABLES
        try:
            for name, variables, is_loading in imports:
                module, *names = name.split()
                run_folders.update(filter(None, map(variables.get, _OWN_VARIABLES)))
                if _DTYPE in variables:
                    return Obstacle(f"the app sets {_DTYPE} before that", module)
                if set_late and not is_loading:
                    return Obstacle(f"the app sets {min(set_late)} for a message", module)
                for key, value in variables.items():
                    # A library that set it in the worker has done so here too.
                    if os.environ.get(key) == value or key in _HARMLESS_VARIABLES | _OWN_VARIABLES:
                        continue
                    # Module-level code knows no message or config, and only its run's folder.
                    if not is_loading or any(folder in value for folder in run_folders):
                        return Obstacle(f"the app or a library sets {key} for a message", module)
                    replaced.setdefault(key, os.environ.get(key))
                    os.environ[key] = value
                try:
                    __import__(module, fromlist=names)
                except BaseException as error:
                    raise Spoilt(f"{name} cannot be imported without the app: {error!r}") from error
        finally:
            for key, old in replaced.items():
                os.environ.pop(key, None)
                os.environ.update({} if old is None else {key: old})
        return None
