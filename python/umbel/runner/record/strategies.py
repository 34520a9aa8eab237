"""Records what the strategies of `flwr.serverapp.strategy` compute."""

import functools
import inspect
import threading
from typing import Any

from ..compat.wrapping import Hook, Method, StandIn, wrap_family
from .model import arrays_of
from .recorder import LOST, Recorder, Source

_RESULTS: dict[Source, str] = {
    "train": "train_metrics_clientapp",
    "evaluate": "evaluate_metrics_clientapp",
    "server": "evaluate_metrics_serverapp",
}


def install(recorder: Recorder) -> None:
    from ..compat.on_demand import ArrayRecord, Result, Strategy

    inside = threading.local()

    def outermost(
        source: Source, function: Method, *args: object, **kwargs: object
    ) -> tuple[Any, bool]:
        """A call of `super()`, or of an inner strategy, gives only part of the answer."""
        is_nested = getattr(inside, source, False)
        setattr(inside, source, True)
        try:
            return function(*args, **kwargs), not is_nested
        finally:
            setattr(inside, source, is_nested)

    def aggregate(source: Source, method: Method, /, *args: object, **kwargs: object) -> object:
        answer, counts = outermost(source, method, *args, **kwargs)
        if counts:
            with recorder.reports.guard(LOST):
                arrays, metrics = answer if source == "train" else (None, answer)
                recorder.record(source, _round_in(args[1:], kwargs), metrics)
                if arrays is not None and recorder.call:
                    recorder.current.model = arrays_of(arrays)
        return answer

    def recording(evaluate_fn: Method) -> Any:
        def evaluate(*args: object, **kwargs: object) -> object:
            metrics, counts = outermost("server", evaluate_fn, *args, **kwargs)
            if counts:
                recorder.record("server", _round_in(args, kwargs), metrics)
            return metrics

        return StandIn(evaluate_fn, evaluate)

    def start(method: Method, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("evaluate_fn"):
            kwargs["evaluate_fn"] = recording(kwargs["evaluate_fn"])
        names = list(inspect.signature(method).parameters)[: len(args)]
        if "evaluate_fn" in names and args[names.index("evaluate_fn")]:
            at = names.index("evaluate_fn")
            args = (*args[:at], recording(args[at]), *args[at + 1 :])
        initial = (dict(zip(names, args)) | kwargs).get("initial_arrays")
        with recorder.training(
            arrays_of(initial) if isinstance(initial, ArrayRecord) else {}
        ) as call:
            result = method(*args, **kwargs)
            if call and isinstance(result, Result):
                with recorder.reports.guard(LOST):
                    # It may be the result of any of its trainings, or be made up of several.
                    if call.count > 1 and result is not getattr(inside, "result", None):
                        recorder.begin()
                    for source, name in _RESULTS.items():
                        rounds = getattr(result, name).items()
                        recorder.correct_all(source, {number: [it] for number, it in rounds})
                    call.training.model = arrays_of(result.arrays) or call.training.model
        inside.result = None if call else result
        return result

    hooks: dict[str, Hook] = {
        "start": start,
        "aggregate_train": functools.partial(aggregate, "train"),
        "aggregate_evaluate": functools.partial(aggregate, "evaluate"),
    }
    wrap_family(Strategy, hooks)


def _round_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("server_round")
