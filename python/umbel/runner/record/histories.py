"""Records what goes into the `History` of a `server_fn` app or a workflow such as SecAgg+."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any

from ..compat import on_demand
from ..compat.wrapping import Method, wrap, wrap_family
from .clocks import Numbering, is_round
from .model import tensors_of, workflow_model
from .recorder import LOST, Recorder, Source

_METHODS: dict[str, Source] = {
    "add_metrics_distributed_fit": "train",
    "add_loss_distributed": "evaluate",
    "add_metrics_distributed": "evaluate",
    "add_loss_centralized": "server",
    "add_metrics_centralized": "server",
}
_LOSSES: dict[Source, str] = {"evaluate": "losses_distributed", "server": "losses_centralized"}
_METRICS: dict[Source, str] = {
    "train": "metrics_distributed_fit",
    "evaluate": "metrics_distributed",
    "server": "metrics_centralized",
}


def _column(source: Source, key: str) -> str:
    """A metric that is called `loss` must not take the place of the loss itself."""
    return "metrics.loss" if key == "loss" and source in _LOSSES else key


def _series(history: on_demand.History, source: Source) -> dict[str, Any]:
    """The points of each column, as pairs of a round and a value."""
    losses = {"loss": getattr(history, _LOSSES[source])} if source in _LOSSES else {}
    metrics = list(getattr(history, _METRICS[source], {}).items())
    return losses | {_column(source, key): points for key, points in metrics}


def _record_by_clock(
    recorder: Recorder, history: on_demand.History, source: Source, numbering: Numbering
) -> None:
    recorder.caveat(
        "clock",
        "the keys of its History are not all rounds, so those points are numbered in their order,"
        f" and {source}.clock has their keys",
    )
    for number, metrics in numbering.news(_series(history, source)):
        recorder.correct(source, number, metrics)
    if recorder.costs:
        recorder.costs.disown(recorder.current.number)


def _record_all(recorder: Recorder, history: on_demand.History) -> None:
    """A subclass may have filled or changed the history without its methods."""
    for source in _METRICS:
        series = _series(history, source)
        if not all(is_round(stamp) for points in series.values() for stamp, _ in points):
            _record_by_clock(recorder, history, source, Numbering())
            continue
        rounds: dict[int, list[dict[str, Any]]] = {}
        for column, points in series.items():
            for number, value in points:
                rounds.setdefault(int(number), []).append({column: value})
        recorder.correct_all(source, dict(sorted(rounds.items())))


def install(recorder: Recorder) -> None:
    from ..compat.on_demand import History, LegacyStrategy, Server

    # By training. An asynchronous server adds points from many threads.
    numberings: dict[tuple[int, Source], Numbering] = {}
    lock = threading.Lock()

    def add(
        name: str, method: Method, history: on_demand.History, /, *args: Any, **kwargs: Any
    ) -> Any:
        answer = method(history, *args, **kwargs)
        with recorder.reports.guard(LOST):
            known = recorder.current.history
            if known is not None and known is not history and not recorder.call:
                known = recorder.begin(is_noticed_late=True).history
            if known is None or known is history:
                source, what = _METHODS[name], "loss" if "loss" in name else "metrics"
                given = dict(zip(("server_round", what), args)) | kwargs
                place = recorder.current.number, source
                if place in numberings or not is_round(given["server_round"]):
                    with lock:
                        numbering = numberings.setdefault(place, Numbering())
                        _record_by_clock(recorder, history, source, numbering)
                elif what == "loss":
                    recorder.record(source, given["server_round"], {"loss": given[what]})
                else:
                    metrics = {_column(source, key): value for key, value in given[what].items()}
                    recorder.record(source, given["server_round"], metrics)
                recorder.current.history = history
        return answer

    def fit(method: Method, server: on_demand.Server, /, *args: object, **kwargs: object) -> object:
        with recorder.training() as call:
            try:
                answer = method(server, *args, **kwargs)
            except SystemExit:
                # The app stops early, with the model that it has by now.
                with recorder.reports.guard(LOST):
                    recorder.current.model = tensors_of(server.parameters)
                raise
            with recorder.reports.guard(LOST):
                if call:
                    history = answer[0] if isinstance(answer, tuple) else answer
                    # It may be the history of any of its trainings, or be made up of several.
                    is_other = call.count > 1 and history is not call.training.history
                    if is_other and any(any(_series(history, it).values()) for it in _METRICS):
                        recorder.begin()
                    _record_all(recorder, history)
                recorder.current.model = tensors_of(server.parameters)
        return answer

    def configure_fit(method: Method, /, *args: Any, **kwargs: Any) -> Any:
        if recorder.current.predecessor:
            # A subclass may give the model another name or type, and is then not known to continue.
            with contextlib.suppress(AttributeError, LookupError):
                recorder.note_model(tensors_of(kwargs.get("parameters") or args[2]))
        return method(*args, **kwargs)

    def workflow(method: Method, /, *args: Any, **kwargs: Any) -> Any:
        with recorder.training():
            try:
                return method(*args, **kwargs)
            finally:
                with recorder.reports.guard(LOST):
                    context = kwargs["context"] if "context" in kwargs else args[2]
                    recorder.current.model = workflow_model(context)

    for name in _METHODS:
        wrap(History, name, functools.partial(add, name))
    wrap_family(Server, {"fit": fit})
    wrap_family(LegacyStrategy, {"configure_fit": configure_fit})
    # This came with flwr 1.8.
    with contextlib.suppress(ImportError):
        wrap_family(on_demand.DefaultWorkflow, {"__call__": workflow})
