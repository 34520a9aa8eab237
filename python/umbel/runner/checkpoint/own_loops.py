"""Finds the rounds in a `Strategy.start` or a `Server.fit` that the app has written itself.

The method is compiled again, with a `Rounds` around its loop:

    with __umbel_rounds__(...) as __umbel__:
        for number in __umbel__.over(range(1, num_rounds + 1)):
            ...
        __umbel__.finish()

A checkpoint has the method's local variables, and a resumed loop begins after its round.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..compat import flower
from ..record.model import arrays_of, tensors_of
from .journal import Journal, Journals, Loop
from .objects.call_stack import Locals
from .objects.kind import package_of

_MAKER, _ROUNDS = "__umbel_rounds__", "__umbel__"
# A round calls one of these.
_STEPS = {"configure_train", "aggregate_train", "fit_round", "configure_fit", "aggregate_fit"}
_SEQUENCES: tuple[Any, ...] = range(0), [], ()
_PLAIN_ROUNDS = (*map(type, [*_SEQUENCES, *map(iter, _SEQUENCES)]), np.ndarray, itertools.count)
_Function = ast.FunctionDef
_Loop = (ast.For, ast.While)


class UnknownLoopError(Exception):
    """Its text continues a sentence that starts with the method's name."""


def _names_in(code: types.CodeType) -> set[str]:
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return set(code.co_names).union(*map(_names_in, inner))


def _steps_of(cls: type, own_name: str) -> set[str]:
    """With the methods that the class has put them into."""
    members = {name: inspect.getattr_static(cls, name) for name in dir(cls) if name != own_name}
    methods = {name: inspect.unwrap(it) for name, it in members.items() if inspect.isfunction(it)}
    uses = {name: _names_in(it.__code__) for name, it in methods.items() if inspect.isfunction(it)}
    steps = set(_STEPS)
    while more := {name for name, used in uses.items() if used & steps} - steps:
        steps |= more
    return steps


def _mentions(node: ast.AST, names: set[str]) -> bool:
    return any(isinstance(it, ast.Attribute) and it.attr in names for it in ast.walk(node))


def _outer_loops(node: ast.AST) -> Iterator[ast.For | ast.While]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Loop):
            yield child
        elif not isinstance(child, (ast.FunctionDef, ast.ClassDef, ast.expr)):
            yield from _outer_loops(child)


def _variables(node: ast.AST, context: type = ast.expr_context) -> list[ast.Name]:
    return [it for it in ast.walk(node) if isinstance(it, ast.Name) and isinstance(it.ctx, context)]


def _temporaries(function: _Function, loop: ast.For | ast.While) -> list[str]:
    """The variables that each round sets before it reads them, and that nothing else reads.

    Such as a round's replies, which would make a checkpoint many times larger.
    """
    inside = {id(it) for statement in loop.body for it in _variables(statement)}
    seen = {it.id for it in _variables(function, ast.Load) if id(it) not in inside}
    found = []
    for statement in loop.body:
        if isinstance(statement, (ast.Assign, ast.AnnAssign)) and statement.value:
            seen.update(it.id for it in _variables(statement, ast.Load))
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            found += [it.id for each in targets for it in _variables(each) if it.id not in seen]
        seen.update(it.id for it in _variables(statement))
    return found


def _model_variable(loop: ast.AST) -> str:
    """The one that the loop gives to `configure_train` as its arrays."""
    for call in ast.walk(loop):
        if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "configure_train":
            given = [*call.args[1:2], *(it.value for it in call.keywords if it.arg == "arrays")]
            return next((each.id for each in given if isinstance(each, ast.Name)), "")
    return "arrays"


class _Surround(ast.NodeTransformer):
    def __init__(self, loop: ast.For | ast.While, arguments: str) -> None:
        self._loop, self._arguments = loop, arguments

    def visit(self, node: ast.AST) -> Any:
        if node is not (loop := self._loop):
            return self.generic_visit(node)
        text = f"with {_MAKER}({self._arguments}) as {_ROUNDS}:\n {_ROUNDS}.finish()"
        block: Any = ast.parse(text).body[0]
        name = "over" if isinstance(loop, ast.For) else "goes_on"
        call: Any = ast.parse(f"{_ROUNDS}.{name}()", mode="eval").body
        begin = ast.parse(f"{_ROUNDS}.begin_round()").body[0]
        for each in [*ast.walk(block), *ast.walk(call), *ast.walk(begin)]:
            ast.copy_location(each, loop)
        if isinstance(loop, ast.For):
            call.args, loop.iter = [loop.iter], call
        else:
            loop.test = ast.copy_location(ast.BoolOp(ast.And(), [call, loop.test]), loop)
            loop.body.insert(0, begin)
        block.body.insert(0, loop)
        return block


def _code_in(outer: types.CodeType, like: types.CodeType) -> types.CodeType | None:
    if (outer.co_name, outer.co_firstlineno) == (like.co_name, like.co_firstlineno):
        return outer
    inner = (_code_in(it, like) for it in outer.co_consts if isinstance(it, types.CodeType))
    return next(filter(None, inner), None)


def _compile(tree: ast.Module, like: types.CodeType) -> types.CodeType | None:
    return _code_in(compile(tree, like.co_filename, "exec", dont_inherit=True), like)


def prepare(journals: Journals, cls: type, name: str) -> None:
    """Put `Rounds` into the class's method of that name, if it has a loop over rounds."""
    method = inspect.unwrap(getattr(cls, name))
    code, steps = method.__code__, _steps_of(cls, name)
    is_stock = str(method.__module__).startswith("flwr.")
    if is_stock or _MAKER in code.co_names or not _names_in(code) & steps:
        return
    tree = ast.parse(Path(code.co_filename).read_bytes())
    if _compile(tree, code) != code:
        raise UnknownLoopError("is not as in its source file")
    function = next(
        it
        for it in ast.walk(tree)
        if isinstance(it, _Function)
        and it.name == code.co_name
        and min([it.lineno, *(each.lineno for each in it.decorator_list)]) == code.co_firstlineno
    )
    loops = [it for it in _outer_loops(function) if _mentions(it, steps)]
    if not loops or _mentions(loops[0], {name}):
        return
    if len(loops) > 1 or loops[0].orelse or not function.args.args:
        raise UnknownLoopError("does not have one plain loop over its rounds")
    temporaries = set(_temporaries(function, loops[0])) - set(code.co_cellvars)
    facts = function.args.args[0].arg, sorted(temporaries), _model_variable(loops[0])
    _Surround(loops[0], ", ".join(map(repr, facts))).visit(function)
    method.__globals__[_MAKER] = lambda *facts: Rounds(journals, sys._getframe(1), *facts)
    method.__code__ = _compile(tree, code)


def _can_skip_in(rounds: Any) -> bool:
    """Whether taking an item of it has no effect."""
    if package_of(type(rounds)) == "tqdm":
        return _can_skip_in(rounds.iterable)
    if isinstance(rounds, (enumerate, zip)):
        return all(_can_skip_in(it) for it in rounds.__reduce__()[1] if type(it) is not int)
    return isinstance(rounds, _PLAIN_ROUNDS)


class Rounds:
    def __init__(
        self,
        journals: Journals,
        frame: types.FrameType,
        own_name: str,
        temporaries: list[str],
        model_name: str,
    ) -> None:
        self._journals, self._frame = journals, frame
        self._owner, self._model_name = frame.f_locals[own_name], model_name
        self._locals = Locals(frame, set(temporaries) - {model_name})
        self._stack = contextlib.ExitStack()
        self._journal: Journal | None = None
        self._number = 0
        # False from the condition of a `while` until its body.
        self._has_begun = True

    def __enter__(self) -> Rounds:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)

    def _model(self) -> dict[str, bytes]:
        if hasattr(self._owner, "client_manager"):
            return tensors_of(self._owner.parameters)
        arrays = self._locals.read().get(self._model_name)
        return arrays_of(arrays) if isinstance(arrays, flower.ArrayRecord) else {}

    def _open(self, size: str) -> Journal:
        is_server = hasattr(self._owner, "client_manager")
        roots = {
            "server" if is_server else "strategy": self._owner,
            self._locals.name: self._locals,
        }
        clients = self._owner.client_manager().all() if is_server else {}
        name = f"{type(self._owner).__name__}.{self._locals.name}{size}"
        opening = self._journals.open(Loop(name, roots, self._model, clients))
        self._journal = journal = self._stack.enter_context(opening)
        journal.has_known_end, self._number = False, journal.resumed_after or 0
        return journal

    def over(self, rounds: Iterable[Any]) -> Iterator[Any]:
        if not _can_skip_in(rounds):
            kind = type(rounds).__name__
            self._journals.attempt.obstruct(
                f"its own loop takes its rounds from an object of type {kind}"
            )
        journal = self._open(f" for {len(rounds)} rounds" if isinstance(rounds, range) else "")
        if journal.is_over:
            return
        for each in itertools.islice(rounds, self._number, None):
            self._number += 1
            journal.before_round(self._number)
            yield each

    def goes_on(self) -> bool:
        """Comes before the condition of a `while`, which the restored variables then decide."""
        journal = self._journal or self._open("")
        if not journal.is_over:
            journal.before_round(self._number + 1)
        self._has_begun = False
        return not journal.is_over

    def begin_round(self) -> None:
        self._number += 1
        self._has_begun = True

    def finish(self) -> None:
        if self._journal:
            self._journal.has_known_end = True
            if not self._has_begun:
                self._journal.cancel_round()
