"""The state that Python and popular libraries keep for the whole process."""

from __future__ import annotations

import importlib
import os
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..entropy import UNSEEDED
from .kind import UnsavableError

# With these, a tracker's library finds a process or a run of the attempt that has set them.
_TRACKERS_VARIABLES = ("CLEARML_", "COMET_", "MLFLOW_", "_MLFLOW", "NEPTUNE_", "WANDB_")
_ACCELERATORS = ("cuda", "xpu")
_ALL = slice(None)


class _Setting(NamedTuple):
    module: str
    # Both are given that module.
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def _attribute(module: str, name: str) -> _Setting:
    return _Setting(module, lambda it: getattr(it, name), lambda it, new: setattr(it, name, new))


def _functions(module: str, read: str, write: str) -> _Setting:
    return _Setting(module, lambda it: getattr(it, read)(), lambda it, new: getattr(it, write)(new))


_SETTINGS = {
    "directory": _functions("os", "getcwd", "chdir"),
    "path": _Setting("sys", lambda it: it.path[:], lambda it, new: it.path.__setitem__(_ALL, new)),
    "digits": _Setting(
        "decimal",
        lambda it: it.getcontext().prec,
        lambda it, new: setattr(it.getcontext(), "prec", new),
    ),
    "errors": _Setting("numpy", lambda it: it.geterr(), lambda it, new: it.seterr(**new)),
    "printing": _Setting(
        "numpy", lambda it: it.get_printoptions(), lambda it, new: it.set_printoptions(**new)
    ),
    "dtype": _functions("torch", "get_default_dtype", "set_default_dtype"),
    "gradients": _functions("torch", "is_grad_enabled", "set_grad_enabled"),
    "threads": _functions("torch", "get_num_threads", "set_num_threads"),
    "precision": _functions(
        "torch", "get_float32_matmul_precision", "set_float32_matmul_precision"
    ),
    "algorithms": _Setting(
        "torch",
        lambda it: it.get_deterministic_debug_mode(),
        lambda it, new: it.set_deterministic_debug_mode(new),
    ),
    "cudnn benchmark": _attribute("torch.backends.cudnn", "benchmark"),
    "cudnn deterministic": _attribute("torch.backends.cudnn", "deterministic"),
    "tensorflow seed": _Setting(
        "tensorflow.python.eager.context",
        lambda it: it.global_seed(),
        lambda it, new: it.set_global_seed(new),
    ),
}


class Changes(NamedTuple):
    settings: dict[str, Any]
    # `None` for one that was removed.
    variables: dict[str, str | None]

    def for_imports(self) -> Changes:
        return Changes(
            {name: it for name, it in self.settings.items() if name == "path"}, self.variables
        )

    def apply(self) -> None:
        for name, value in self.variables.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})
        for name, value in self.settings.items():
            _SETTINGS[name].write(importlib.import_module(_SETTINGS[name].module), value)


def settings() -> dict[str, Any]:
    modules = {name: sys.modules.get(it.module) for name, it in _SETTINGS.items()}
    return {name: _SETTINGS[name].read(module) for name, module in modules.items() if module}


class Settings:
    """Made when a training begins. The code before that sets the same again in each attempt."""

    def __init__(self) -> None:
        self._settings, self._variables = settings(), dict(os.environ)

    def changes(self) -> Changes:
        before = self._settings
        # The number of threads follows the host, unless the app has been seen to change it.
        changed = {
            name: value
            for name, value in settings().items()
            if before.get(name, value if name == "threads" else not value) != value
        }
        variables = {
            name: os.environ.get(name)
            for name in {*self._variables, *os.environ}
            if os.environ.get(name) != self._variables.get(name)
            and not name.startswith(_TRACKERS_VARIABLES)
        }
        return Changes(changed, variables)


def _keras_state() -> Any:
    return sys.modules.get("keras.src.backend.common.global_state")


def _tensorflow_state() -> Any:
    return sys.modules.get("tensorflow.python.ops.stateful_random_ops")


def generators() -> dict[str, Any]:
    states: dict[str, Any] = {"random": random.getstate(), "unseeded": UNSEEDED.getstate()}
    states["numpy"] = np.random.get_state(legacy=False)
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state()
        for name in _ACCELERATORS:
            if (devices := getattr(torch, name, None)) and devices.is_initialized():
                states[name] = devices.get_rng_state_all()
        # A round may have given a seed to a device that has not started yet.
        if "cuda" not in states and (queued := queued_seed(torch.cuda)) is not None:
            states["cuda seed"] = queued
    if _keras_state() and (own := _keras_state().get_global_attribute("global_seed_generator")):
        states["keras"] = np.asarray(own.state.numpy())
    if _tensorflow_state() and (own := _tensorflow_state().global_generator):
        states["tensorflow"] = own.state.numpy()
    return states


def queued_seed(cuda: Any) -> int | None:
    """What CUDA's generators will be seeded with when it starts."""
    calls = cuda._lazy_seed_tracker.get_calls()
    held = [cell.cell_contents for call in calls if call for cell in call[0].__closure__ or ()]
    return next((each for each in reversed(held) if type(each) is int), None)


def set_generators(states: dict[str, Any]) -> None:
    if "keras" in states:
        own = importlib.import_module("keras.src.random.seed_generator").global_seed_generator()
        own.state.assign(states["keras"])
    if "tensorflow" in states:
        own = importlib.import_module("tensorflow").random.get_global_generator()
        own.state.assign(states["tensorflow"])
    if "torch" in states:
        torch = importlib.import_module("torch")
        torch.set_rng_state(states["torch"])
        if states.get("cuda seed") is not None:
            torch.cuda.manual_seed_all(states["cuda seed"])
        for name in states.keys() & _ACCELERATORS:
            _set_devices(getattr(torch, name), name, states[name])
    random.setstate(states["random"])
    UNSEEDED.setstate(states.get("unseeded") or UNSEEDED.getstate())
    np.random.set_state(states["numpy"])


def _set_devices(devices: Any, name: str, states: list[Any]) -> None:
    if not devices.device_count():
        raise UnsavableError(
            f"the checkpoint has the generator of a {name} device, and none is here"
        )
    # Until then torch only queues the state, and lets a queued seed overwrite it.
    devices.init()
    for device, state in enumerate(states[: devices.device_count()]):
        devices.set_rng_state(state, device)


def open_figures() -> list[Any]:
    """pyplot's, with the current one last. Unpickling one opens it again."""
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    return [it.canvas.figure for it in helpers.Gcf.get_all_fig_managers()] if helpers else []


def keep_open(figures: list[Any]) -> None:
    for figure in open_figures():
        if not any(figure is each for each in figures):
            sys.modules["matplotlib.pyplot"].close(figure)
    for figure in figures:
        importlib.import_module("matplotlib.pyplot").figure(figure)
