"""Finds the code with which an app fills a cache, and has it run within a context of Umbel's.

Only the first message that needs a cache fills it, and which one that is depends on the workers. So
what that code draws must neither follow from the message, nor shift the message's later numbers.
These count, where `CACHE` is a variable of the module or of a class:

    if CACHE is None: CACHE = ...             if CACHE is not None: return CACHE
    if key not in CACHE: CACHE[key] = ...     if key in CACHE: return CACHE[key]
    @lru_cache
"""

from __future__ import annotations

import ast
import builtins
import importlib.machinery
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

_ENTER, _FILL = "__umbel_filling__", "__umbel_fill__"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


@dataclass
class Fill:
    # The module and the line.
    site: str
    # The function's arguments, or the dict's key.
    key: tuple[Any, ...]
    # The variable, if it takes an entry under that key.
    entries: Any = None
    # It is the body of an `lru_cache`, which may run again for the same key.
    is_function: bool = False
    result: Any = None

    def returning(self, result: Any) -> Any:
        self.result = result
        return result


class _Guard(NamedTuple):
    """A test of whether a variable, or one of its entries, is missing."""

    variable: ast.expr
    key: ast.expr | None
    is_true_if_missing: bool


def _within(nodes: list[Any]) -> Iterator[Any]:
    """The nodes and all below them, apart from the insides of other functions and classes."""
    for node in nodes:
        yield node
        if not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield from _within(list(ast.iter_child_nodes(node)))


def _root(node: Any) -> str | None:
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _guard(test: Any) -> _Guard | None:
    if isinstance(test, ast.BoolOp):
        return _guard(test.values[0])
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        inner = _guard(test.operand)
        return inner and inner._replace(is_true_if_missing=not inner.is_true_if_missing)
    if isinstance(test, ast.Call) and _root(test.func) == "hasattr" and test.args:
        return _Guard(test.args[0], None, False)
    if not isinstance(test, ast.Compare):
        return _Guard(test, None, False) if isinstance(test, (ast.Name, ast.Attribute)) else None
    left, sign, right = test.left, test.ops[0], test.comparators[0]
    if isinstance(sign, (ast.In, ast.NotIn)):
        return _Guard(right, left, isinstance(sign, ast.NotIn))
    if not (isinstance(sign, (ast.Is, ast.IsNot)) and ast.unparse(right) == "None"):
        return None
    is_missing, called = isinstance(sign, ast.Is), getattr(left, "func", None)
    if isinstance(called, ast.Attribute) and called.attr == "get" and (given := vars(left)["args"]):
        return _Guard(called.value, given[0], is_missing)
    if isinstance(left, ast.Subscript):
        return _Guard(left.value, left.slice, is_missing)
    return _Guard(left, None, is_missing)


def _can_be_repeated(node: ast.expr) -> bool:
    calls = (_root(it.func) for it in ast.walk(node) if isinstance(it, ast.Call))
    is_plain = not any(isinstance(it, (ast.NamedExpr, ast.Slice)) for it in ast.walk(node))
    return is_plain and set(calls) <= {"int", "str"}


def _is_cached(function: ast.FunctionDef) -> bool:
    names = (ast.unparse(getattr(each, "func", each)) for each in function.decorator_list)
    return any(name.removeprefix("functools.") in ("cache", "lru_cache") for name in names)


class _Marker:
    def __init__(self, module: str) -> None:
        self._module = module
        self.has_found = False

    def visit(self, node: Any, outer_names: frozenset[str] | None = None) -> None:
        """`outer_names` are the local variables of the functions around the node."""
        if isinstance(node, ast.FunctionDef):
            inner = list(_within(node.body))
            arguments = [it.arg for it in ast.walk(node.args) if isinstance(it, ast.arg)]
            stored = (
                it for it in inner if isinstance(it, ast.Name) and it.ctx.__class__ is ast.Store
            )
            shared = [name for it in inner if isinstance(it, ast.Global) for name in it.names]
            names = frozenset([*(outer_names or []), *arguments, *(it.id for it in stored)])
            is_outermost, outer_names = outer_names is None, names - {*shared, "cls"}
            if not any(isinstance(it, (ast.Yield, ast.YieldFrom)) for it in inner):
                self._mark_guards([node, *inner], outer_names)
                if is_outermost and _is_cached(node):
                    self._mark_function(node, arguments)
        for child in ast.iter_child_nodes(node):
            self.visit(child, outer_names)

    def _mark_function(self, function: ast.FunctionDef, arguments: list[str]) -> None:
        for each in _within(function.body):
            if isinstance(each, ast.Return) and each.value:
                call: Any = self._parse(f"{_FILL}.returning(0)", each).value
                call.args, each.value = [each.value], call
        key = "".join(f"{name}, " for name in arguments if name != "cls")
        first = int(ast.get_docstring(function) is not None)
        if body := function.body[first:]:
            function.body[first:] = [self._around(body, f"({key}), None, True) as {_FILL}")]

    def _mark_guards(self, nodes: list[Any], own_names: frozenset[str]) -> None:
        owners = [
            nodes[0],
            *(it for it in nodes[1:] if not isinstance(it, (*_FUNCTIONS, ast.ClassDef))),
        ]
        blocks = [getattr(it, name, None) for it in owners for name in ("body", "orelse")]
        for block in (it for it in blocks if isinstance(it, list)):
            for place, statement in reversed(list(enumerate(block))):
                if not (isinstance(statement, ast.If) and (guard := _guard(statement.test))):
                    continue
                if guard.is_true_if_missing:
                    self._mark(statement.body, 0, guard, own_names)
                elif isinstance(statement.body[-1], ast.Return) and not statement.orelse:
                    self._mark(block, place + 1, guard, own_names)
                else:
                    self._mark(statement.orelse, 0, guard, own_names)

    def _mark(self, block: list[Any], start: int, guard: _Guard, own_names: frozenset[str]) -> None:
        name, body = _root(guard.variable), block[start:]
        stores = (it for it in _within(body) if getattr(it, "ctx", None).__class__ is ast.Store)
        if name is None or name in own_names or name not in map(_root, stores):
            return
        if guard.key is None:
            block[start:] = [self._around(body, "())")]
        elif _can_be_repeated(guard.key) and _can_be_repeated(guard.variable):
            key, variable = ast.unparse(guard.key), ast.unparse(guard.variable)
            block[start:] = [self._around(body, f"(({key}),), {variable})")]

    def _around(self, body: list[Any], rest: str) -> Any:
        self.has_found = True
        site = f"{self._module}:{body[0].lineno}"
        statement = self._parse(f"with {_ENTER}({site!r}, {rest}: pass", body[0])
        statement.body = body
        return statement

    @staticmethod
    def _parse(text: str, model: Any) -> Any:
        (statement,) = ast.parse(text).body
        for node in ast.walk(statement):
            ast.copy_location(node, model)
        return statement


def install(
    is_own_file: Callable[[str], bool], around: Callable[[Fill], AbstractContextManager[Fill]]
) -> None:
    """For the app's modules that are imported from now on. No compiled file gets this code."""
    vars(builtins)[_ENTER] = lambda *fields: around(Fill(*fields))
    cls: Any = importlib.machinery.SourceFileLoader
    # Under `--debug`, each of a script's simulations comes here in the same process.
    usual = getattr(cls.get_code, "_umbel_usual", cls.get_code)

    def get_code(loader: Any, fullname: str) -> Any:
        if not is_own_file(str(loader.path)):
            return usual(loader, fullname)
        # A campaign may compile its stored copy in the place of the file.
        compiled = []

        def note(source: Any, *args: Any, **kwargs: Any) -> Any:
            compiled.append(source)
            return cls.source_to_code(loader, source, *args, **kwargs)

        loader.source_to_code = note
        try:
            code = usual(loader, fullname)
        finally:
            del loader.source_to_code
        tree = ast.parse(compiled[0] if compiled else Path(loader.path).read_bytes())
        (marker := _Marker(fullname)).visit(tree)
        return compile(tree, loader.path, "exec", dont_inherit=True) if marker.has_found else code

    vars(get_code)["_umbel_usual"] = usual
    cls.get_code = get_code
