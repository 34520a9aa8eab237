"""Finds the libraries that an app is sure to import before any code of its own runs.

Importing those in advance leaves a process as the app would find it anyway.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.machinery
import sys
from collections.abc import Iterator
from pathlib import Path

from .sources import CONNECTION_PACKAGES, is_known, is_standard

# These are, or may import, libraries that are not known to be safe to fork.
_NOT_FOR_FORKING = {"flax", "jax", "keras", "mlx", "optax", "pennylane", "tensorflow", "tf_keras"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class _Unforeseeable(Exception):
    """What comes next may change how a library is imported."""


def _does_nothing(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return ast.unparse(statement.test) == "TYPE_CHECKING" and not statement.orelse
    if isinstance(statement, _DEFINITIONS):
        parts = [*statement.decorator_list, *ast.walk(statement.args)]
        return not statement.decorator_list and not any(isinstance(it, ast.Call) for it in parts)
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    is_simple = isinstance(statement, (ast.Assign, ast.Expr))
    return (
        is_simple
        and all(isinstance(target, ast.Name) for target in targets)
        and not any(isinstance(it, ast.Call) for it in ast.walk(statement))
    )


def _is_standard(package: str) -> bool:
    if package in sys.builtin_module_names:
        return True
    spec = importlib.machinery.PathFinder.find_spec(package)
    return bool(spec and is_standard(str(spec.origin)))


class _Walk:
    def __init__(self, roots: list[Path]) -> None:
        self._roots = roots
        self._seen: set[Path] = set()

    def module(self, name: str, names: list[str]) -> Iterator[str]:
        """For `from name import names`."""
        parts = name.split(".")
        for root in self._roots:
            if (root / parts[0]).is_dir() or (root / f"{parts[0]}.py").is_file():
                paths = [parts[: count + 1] for count in range(len(parts))]
                for path in [*paths, *([*parts, each] for each in names)]:
                    yield from self._own(root, path)
                return
        # These read a run's variables and folder when they are imported, and affect no others.
        if parts[0] in CONNECTION_PACKAGES:
            return
        if parts[0] in _NOT_FOR_FORKING or not (is_known(name) or _is_standard(parts[0])):
            raise _Unforeseeable
        yield " ".join([name, *names])

    def _own(self, root: Path, parts: list[str]) -> Iterator[str]:
        files = root.joinpath(*parts, "__init__.py"), root.joinpath(*parts[:-1], f"{parts[-1]}.py")
        if not (file := next(filter(Path.is_file, files), None)) or file in self._seen:
            return
        self._seen.add(file)
        package = file.parent.relative_to(root).parts
        for statement in ast.parse(file.read_bytes()).body:
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    yield from self.module(alias.name, [])
            elif isinstance(statement, ast.ImportFrom):
                base = package[: len(package) + 1 - statement.level] if statement.level else ()
                name = ".".join([*base, *filter(None, [statement.module])])
                yield from self.module(name, [alias.name for alias in statement.names])
            elif not _does_nothing(statement):
                raise _Unforeseeable


def find(folder: Path, module: str) -> list[str]:
    """Each is a module's name, followed by the names that are imported from it."""
    found: list[str] = []
    with contextlib.suppress(_Unforeseeable, OSError, SyntaxError, ValueError):
        for each in _Walk([folder, folder / "src"]).module(module, []):
            found.append(each)
    return found
