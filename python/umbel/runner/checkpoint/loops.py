"""Puts a journal around each of Flower's three loops over rounds.

A loop is given a stand-in as its `self`. The strategy itself is left as it is, so that its calls to
its own methods, or to an inner strategy, are not taken for the loop's.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import threading
import types
from typing import Any

from ..compat import flower, on_demand
from ..compat.shortcuts.known import are_known
from ..compat.wrapping import Hook, Method, wrap
from ..record.model import arrays_of, tensors_of, workflow_model
from . import digests, own_loops
from .journal import Journal, Journals, Loop


class _Proxy:
    """Passes for an object, but for the given attributes."""

    def __init__(self, original: Any, **own: object) -> None:
        vars(self).update(own, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._original, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._original.__class__


class _Box(list[Any]):
    """Takes replies through Flower's loop, which would keep them until it has the next round's."""


def _unboxed(replies: object) -> Any:
    return replies.pop() if type(replies) is _Box else replies


def _start(journals: Journals, start: Method, *args: object, **kwargs: object) -> Any:
    call = inspect.signature(start).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    # Strategies change these in place.
    for name in ("train_config", "evaluate_config"):
        given[name] = flower.ConfigRecord() if given[name] is None else given[name]
    strategy, grid = given["self"], given["grid"]
    roots = {"strategy": strategy} | {k: v for k, v in given.items() if k != "initial_arrays"}
    name = f"Strategy.start for {given['num_rounds']} rounds"
    loop = Loop(name, roots, lambda: arrays_of(journal.answers["arrays"]))

    journal: Journal
    with journals.open(loop) as journal:
        answers = journal.answers
        given["initial_arrays"] = answers.setdefault("arrays", given["initial_arrays"])

        def configure(name: str, number: int, /, *rest: object) -> object:
            rest = tuple(grid if it is given["grid"] else it for it in rest)
            if name == "configure_train":
                journal.before_round(number)
            return [] if journal.skips(number) else getattr(strategy, name)(number, *rest)

        def train(number: int, replies: object) -> Any:
            arrays, metrics = strategy.aggregate_train(number, _unboxed(replies))
            if arrays is not None:
                answers["arrays"] = arrays
            journal.aggregated()
            return arrays is not None, metrics

        def aggregate_train(number: int, replies: object) -> Any:
            has_arrays, metrics = journal.remembered(
                "train", number, lambda: train(number, replies)
            )
            return answers["arrays"] if has_arrays else None, metrics

        def remembered(source: str, function: Method) -> Any:
            return lambda number, *rest: journal.remembered(
                source, number, lambda: function(number, *rest)
            )

        for name in ("evaluate_fn", "should_stop"):
            if given.get(name):
                given[name] = remembered(name, given[name])
        if are_known(start):
            given["grid"] = _Proxy(
                grid, send_and_receive=lambda **kwargs: _Box([grid.send_and_receive(**kwargs)])
            )
        given["self"] = _Proxy(
            strategy,
            configure_train=functools.partial(configure, "configure_train"),
            configure_evaluate=functools.partial(configure, "configure_evaluate"),
            aggregate_train=aggregate_train,
            aggregate_evaluate=remembered(
                "evaluate", lambda number, it: strategy.aggregate_evaluate(number, _unboxed(it))
            ),
        )
        return start(*call.args, **call.kwargs)


def _fit(
    journals: Journals,
    fit: Method,
    server: on_demand.Server,
    num_rounds: int,
    timeout: float | None,
) -> Any:
    roots = {"strategy": server.strategy, "server": server}
    # Asking also registers the nodes, which must not happen after their manager is restored.
    clients = server.client_manager().all()
    name = f"Server.fit for {num_rounds} rounds"
    loop = Loop(name, roots, lambda: tensors_of(server.parameters), clients)
    loop.list_clients = server.client_manager().all
    with journals.open(loop) as journal:

        def remembered(source: str, number: int, call: Any, part: slice) -> tuple[Any, Any]:
            """Return the whole answer, or else `None`, and the part of it that holds figures."""
            whole = []

            def figures() -> Any:
                whole.append(call())
                # A strategy may hand out the same dict in each round.
                return whole[0] and [copy.copy(each) for each in whole[0][part]]

            kept = journal.remembered(source, number, figures)
            return (whole[0] if whole else None), kept

        def fit_round(server_round: int, timeout: float | None) -> Any:
            journal.before_round(server_round)
            call = functools.partial(server.fit_round, server_round=server_round, timeout=timeout)
            whole, kept = remembered("fit", server_round, call, slice(1, 2))
            # The loop has no use for the results, and would keep them through the next round.
            return kept and (*(whole[:2] if whole else (None, *kept)), ([], []))

        def evaluate_round(server_round: int, timeout: float | None) -> Any:
            call = functools.partial(
                server.evaluate_round, server_round=server_round, timeout=timeout
            )
            whole, kept = remembered("evaluate", server_round, call, slice(2))
            return whole or (kept and (*kept, ([], [])))

        def evaluate(number: int, parameters: on_demand.Parameters) -> Any:
            journal.aggregated()
            call = functools.partial(server.strategy.evaluate, number, parameters=parameters)
            whole, kept = remembered("server", number, call, slice(2))
            return whole or kept

        def get_initial_parameters(**kwargs: Any) -> Any:
            return (
                server.parameters if journal.skips(0) else server._get_initial_parameters(**kwargs)
            )

        proxy = _Proxy(
            server,
            strategy=types.SimpleNamespace(evaluate=evaluate),
            fit_round=fit_round,
            evaluate_round=evaluate_round,
            _get_initial_parameters=get_initial_parameters,
        )
        return fit(proxy, num_rounds, timeout)


def _install_workflow(journals: Journals) -> None:
    """All that this loop computes is in its context, so a round that is skipped needs no answer."""
    from ..compat.on_demand import default_workflows as module

    current = threading.local()
    initialize = module.default_init_params_workflow
    evaluate = module.default_centralized_evaluation_workflow

    def call(
        method: Method, workflow: Any, grid: flower.Grid, context: on_demand.LegacyContext
    ) -> Any:
        outer = getattr(current, "rounds", None)
        with contextlib.ExitStack() as stack:
            rounds = current.rounds = _WorkflowRounds(journals, workflow, stack)
            stack.callback(setattr, current, "rounds", outer)
            proxy = _Proxy(workflow, fit_workflow=rounds.fit, evaluate_workflow=rounds.evaluate)
            return method(proxy, grid, context)

    def initialize_unless_resumed(grid: flower.Grid, context: on_demand.LegacyContext) -> None:
        rounds = getattr(current, "rounds", None)
        if not (rounds and rounds.begin(grid, context)):
            initialize(grid, context)

    def evaluate_unless_skipped(grid: flower.Grid, context: on_demand.LegacyContext) -> None:
        rounds = getattr(current, "rounds", None)
        if not (rounds and rounds.is_skipped):
            evaluate(grid, context)

    _replace(module.DefaultWorkflow, "__call__", call)
    module.default_init_params_workflow = initialize_unless_resumed  # type: ignore[assignment]
    module.default_centralized_evaluation_workflow = evaluate_unless_skipped  # type: ignore[assignment]


def _install_unmasking(journals: Journals) -> None:
    """Masked replies always differ. Their sum is the data that the strategy may add noise to."""
    from ..compat.on_demand import SecAggPlusWorkflow

    attempt = journals.attempt

    def unmask(
        method: Method, workflow: Any, grid: flower.Grid, context: Any, state: object
    ) -> Any:
        strategy = context.strategy

        def aggregate_fit(number: int, results: Any, failures: Any) -> Any:
            context.strategy = strategy
            total = [digests.of_model(tensors_of(each.parameters)) for _, each in results[:1]]
            with attempt.lock:
                attempt.repeats.replied({attempt.repeats.key_for(0, "train"): total})
            return strategy.aggregate_fit(number, results, failures)

        context.strategy = _Proxy(strategy, aggregate_fit=aggregate_fit)
        try:
            return method(workflow, grid, context, state)
        finally:
            context.strategy = strategy

    wrap(SecAggPlusWorkflow, "unmask_stage", unmask)


class _WorkflowRounds:
    def __init__(
        self, journals: Journals, workflow: on_demand.DefaultWorkflow, stack: contextlib.ExitStack
    ) -> None:
        self._journals, self._workflow, self._stack = journals, workflow, stack
        self._journal: Journal | None = None
        self._number = 0

    @property
    def is_skipped(self) -> bool:
        return bool(self._journal and self._journal.skips(self._number))

    def begin(self, grid: flower.Grid, context: on_demand.LegacyContext) -> bool:
        """Return whether the training is resumed."""
        if self._journal:
            return False
        roots = {"workflow": self._workflow, "legacy_context": context, "grid": grid}
        name = f"DefaultWorkflow for {context.config.num_rounds} rounds"
        loop = Loop(name, roots, lambda: workflow_model(context), context.client_manager.all())
        loop.list_clients = context.client_manager.all
        self._journal = self._stack.enter_context(self._journals.open(loop))
        return self.is_skipped

    def fit(self, grid: flower.Grid, context: on_demand.LegacyContext) -> None:
        self._number += 1
        if self._journal:
            self._journal.before_round(self._number)
        if not self.is_skipped:
            self._workflow.fit_workflow(grid, context)
        if self._journal:
            self._journal.aggregated()

    def evaluate(self, grid: flower.Grid, context: on_demand.LegacyContext) -> None:
        if not self.is_skipped:
            self._workflow.evaluate_workflow(grid, context)


def _replace(cls: type, name: str, hook: Hook) -> None:
    """Put the hook inside those that record figures, so that it has the stock method itself."""
    outer = vars(cls)[name]
    stock = outer.__wrapped__

    @functools.wraps(stock)
    def hooked(*args: object, **kwargs: object) -> object:
        return hook(stock, *args, **kwargs)

    outer.__wrapped__ = hooked


def _watch_overrides(journals: Journals, base: Any, name: str) -> None:
    subclassed = vars(base)["__init_subclass__"].__func__

    def look_at(cls: type, /, **kwargs: object) -> None:
        subclassed(cls, **kwargs)
        try:
            own_loops.prepare(journals, cls, name)
        except Exception as error:
            is_named = isinstance(error, own_loops.UnknownLoopError)
            cause = str(error) if is_named else f"cannot be read: {error!r}"
            journals.attempt.unknown_loop = f"{cls.__name__}.{name} {cause}"

    base.__init_subclass__ = classmethod(look_at)


def install(journals: Journals) -> None:
    from ..compat.on_demand import Server

    # These came with flwr 1.21.
    with contextlib.suppress(ImportError):
        from ..compat.on_demand import Strategy

        _replace(Strategy, "start", functools.partial(_start, journals))
        _watch_overrides(journals, Strategy, "start")
    _replace(Server, "fit", functools.partial(_fit, journals))
    _watch_overrides(journals, Server, "fit")
    if flower.RELEASE >= 8:
        _install_workflow(journals)
        _install_unmasking(journals)
