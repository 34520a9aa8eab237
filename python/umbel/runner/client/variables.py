"""Finds out from an app's source whether its functions may set environment variables."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator
from pathlib import Path

_CHANGING_METHODS = {"pop", "setdefault", "update"}
_CHANGING_FUNCTIONS = {"putenv", "unsetenv"}


def _last_name(node: ast.AST) -> object:
    return getattr(node, "attr", None) or getattr(node, "id", None)


def _key(node: ast.AST | None) -> str:
    return str(node.value) if isinstance(node, ast.Constant) else "a variable"


def _changed_keys(function: ast.AST) -> Iterator[str]:
    for node in ast.walk(function):
        if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            if _last_name(node.value) == "environ":
                yield _key(node.slice)
        elif isinstance(node, ast.Call):
            name, owner = _last_name(node.func), getattr(node.func, "value", node)
            is_method = name in _CHANGING_METHODS and _last_name(owner) == "environ"
            if is_method or name in _CHANGING_FUNCTIONS:
                yield _key(next(iter(node.args), None))


def set_in_functions(app_folder: Path) -> set[str]:
    """A function may set one for some messages or configs only, which no earlier message shows."""
    keys: set[str] = set()
    for path in app_folder.rglob("*.py"):
        source = path.read_bytes()
        # A file that does not parse cannot be imported either.
        with contextlib.suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse(source)) if b"env" in source else ():
                if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                    keys.update(_changed_keys(node))
    return keys
