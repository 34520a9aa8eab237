"""Records what goes into the `History` of a `server_fn` app or a workflow such as SecAgg+."""

import functools
from typing import Any

from .model import tensors_of, workflow_model
from .recorder import LOST, Recorder, Source
from .wrapping import wrap, wrap_family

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


def install(recorder: Recorder) -> None:
    from flwr.server import History, Server
    from flwr.server.workflow import DefaultWorkflow

    def add(name: str, method: Any, history: Any, /, *args: Any, **kwargs: Any) -> Any:
        answer = method(history, *args, **kwargs)
        with recorder.reports.guard(LOST):
            known = recorder.current.history
            if known is not None and known is not history and not recorder.call:
                known = recorder.begin(is_noticed_late=True).history
            if known is None or known is history:
                source, what = _METHODS[name], "loss" if "loss" in name else "metrics"
                given = dict(zip(("server_round", what), args)) | kwargs
                if what == "loss":
                    metrics = {"loss": given[what]}
                else:
                    metrics = {_column(source, key): value for key, value in given[what].items()}
                recorder.record(source, given["server_round"], metrics)
                recorder.current.history = history
        return answer

    def record_all(history: Any) -> None:
        """A subclass may have filled or changed the history without its methods."""
        for source, name in _LOSSES.items():
            for number, loss in dict(getattr(history, name)).items():
                recorder.correct(source, number, {"loss": loss})
        for source, name in _METRICS.items():
            for key, points in getattr(history, name).items():
                for number, value in dict(points).items():
                    recorder.correct(source, number, {_column(source, key): value})

    def fit(method: Any, server: Any, /, *args: Any, **kwargs: Any) -> Any:
        with recorder.training() as call:
            answer = method(server, *args, **kwargs)
            if call:
                with recorder.reports.guard(LOST):
                    history = answer[0] if isinstance(answer, tuple) else answer
                    # It may be the history of any of its trainings, or be made up of several.
                    if call.count > 1 and history is not call.training.history:
                        recorder.begin()
                    record_all(history)
                    call.training.model = tensors_of(server.parameters)
        return answer

    def workflow(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        with recorder.training():
            answer = method(*args, **kwargs)
            with recorder.reports.guard(LOST):
                context = kwargs["context"] if "context" in kwargs else args[2]
                recorder.current.model = workflow_model(context)
        return answer

    for name in _METHODS:
        wrap(History, name, functools.partial(add, name))
    wrap_family(Server, {"fit": fit})
    wrap_family(DefaultWorkflow, {"__call__": workflow})
