"""All that the runner takes from flwr to call an app, under names that suit every release."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import sys
from typing import TYPE_CHECKING, Any, Union

import numpy as np


def _find(name: str, *modules: str) -> Any:
    """From the first of the modules that has it."""
    for module in modules:
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(f"flwr.{module}"), name)
    raise ImportError(f"this release of flwr has no {name} in {' or '.join(modules)}")


# An environment that is broken should say so in its own words.
_VERSION = str(importlib.import_module("flwr").__version__)
# The second number of the version. A copy that pip has not installed counts as new.
RELEASE = int(_VERSION.split(".")[1]) if _VERSION.startswith("1.") else sys.maxsize
# Only scripts run on earlier releases, whose messages are of another kind, or which have none.
HAS_MESSAGES = RELEASE >= 18

if TYPE_CHECKING:
    from flwr.app import Array as Array
    from flwr.app import ArrayRecord as ArrayRecord
    from flwr.app import ConfigRecord as ConfigRecord
    from flwr.app import Context as Context
    from flwr.app import Error as Error
    from flwr.app import Message as Message
    from flwr.app import Metadata as Metadata
    from flwr.app import MetricRecord as MetricRecord
    from flwr.app import RecordDict as RecordDict
    from flwr.clientapp import ClientApp as ClientApp
    from flwr.common import ndarray_to_bytes as ndarray_to_bytes
    from flwr.serverapp import Grid as Grid
    from flwr.serverapp import ServerApp as ServerApp
    from flwr.supercore.run import Run as Run
elif not HAS_MESSAGES:
    from . import carriers

    _NAMES = "Array ArrayRecord ConfigRecord Context Error Grid Message Metadata MetricRecord"
    globals().update({it: getattr(carriers, it) for it in [*_NAMES.split(), "RecordDict", "Run"]})
    ndarray_to_bytes = _find("ndarray_to_bytes", "common")
else:
    Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict = (
        _find(name, "app", "common")
        for name in ("Array", "ArrayRecord", "ConfigRecord", "MetricRecord", "RecordDict")
    )
    Context, Error, Message, Metadata = (
        _find(name, "app", "common") for name in ("Context", "Error", "Message", "Metadata")
    )
    ClientApp = _find("ClientApp", "clientapp", "client")
    ServerApp, Grid = (_find(name, "serverapp", "server") for name in ("ServerApp", "Grid"))
    ndarray_to_bytes = _find("ndarray_to_bytes", "common")
    Run = _find("Run", "supercore.run", "common.typing")

# A list in 1.18, and later a tuple.
Shape: Any = type(Array(np.zeros(1)).shape) if HAS_MESSAGES else list
SERVER_NODE_ID = 1
# A node's or a run's.
Config = dict[str, Union[bool, float, int, str]]

_HAS_SERIES = "series_id" in inspect.signature(Context).parameters
try:
    _IDENTITY = _find("TaskIdentity", "supercore.task_identity")
except ImportError:
    _IDENTITY = None


def identify(run_id: int, node_id: int) -> None:
    """From 1.38, making a `Message` raises unless the process has been told whose it is."""
    if _IDENTITY:
        _IDENTITY.task_id, _IDENTITY.run_id, _IDENTITY.node_id = run_id, run_id, node_id


def context(
    run_id: int, node_id: int, node_config: Config, state: RecordDict, run_config: Config
) -> Context:
    """Each run is a series of its own."""
    series = {"series_id": run_id} if _HAS_SERIES else {}
    return Context(run_id, node_id, node_config, state, run_config, **series)


_CONTEXT_FIELDS = frozenset(vars(context(0, 0, {}, RecordDict(), {})))


def added_attributes(context: Context) -> dict[str, object]:
    """Those that the app has set on a context."""
    return {name: it for name, it in vars(context).items() if name not in _CONTEXT_FIELDS}


def set_metadata(message: Message, **fields: object) -> None:
    """These fields have no setters."""
    vars(message.metadata).update({f"_{name}": value for name, value in fields.items()})
