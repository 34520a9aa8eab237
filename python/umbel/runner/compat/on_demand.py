"""The parts of flwr that the runner hooks, or that only some releases have.

Each is imported only when it is asked for, and raises `ImportError` then if this release lacks it.
So import them inside the function that needs them. Unlike `flower.py`, this module also loads with
releases in which the runner cannot call apps.
"""

import contextlib
import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flwr import __version__ as version
    from flwr.common import ArrayRecord, Code, Message, Parameters
    from flwr.compat.common.recorddict_compat import arrayrecord_to_parameters
    from flwr.proto.node_pb2 import NodeInfo
    from flwr.server import Grid, History, LegacyContext, Server, ServerApp, SimpleClientManager
    from flwr.server import server as server_module
    from flwr.server.compat.grid_client_proxy import GridClientProxy
    from flwr.server.strategy import Strategy as LegacyStrategy
    from flwr.server.strategy import aggregate as aggregation
    from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow, default_workflows
    from flwr.serverapp.strategy import Result, Strategy, strategy_utils

    __all__ = [
        "ArrayRecord",
        "Code",
        "DefaultWorkflow",
        "Grid",
        "GridClientProxy",
        "History",
        "LegacyContext",
        "LegacyStrategy",
        "Message",
        "NodeInfo",
        "Parameters",
        "Result",
        "SecAggPlusWorkflow",
        "Server",
        "ServerApp",
        "SimpleClientManager",
        "Strategy",
        "aggregation",
        "arrayrecord_to_parameters",
        "default_workflows",
        "has_message_strategies",
        "server_module",
        "strategy_utils",
        "version",
    ]

# A name that has moved has several places.
_PLACES = {
    "version": "flwr:__version__",
    "ArrayRecord": "flwr.common:ArrayRecord",
    "Code": "flwr.common:Code",
    "Message": "flwr.common:Message",
    "Parameters": "flwr.common:Parameters",
    "arrayrecord_to_parameters": (
        "flwr.compat.common.recorddict_compat:arrayrecord_to_parameters"
        " flwr.common.recorddict_compat:arrayrecord_to_parameters"
    ),
    "NodeInfo": "flwr.proto.node_pb2:NodeInfo",
    "Grid": "flwr.server:Grid",
    "History": "flwr.server:History",
    "LegacyContext": "flwr.server:LegacyContext",
    "Server": "flwr.server:Server",
    "ServerApp": "flwr.server:ServerApp",
    "SimpleClientManager": "flwr.server:SimpleClientManager",
    "server_module": "flwr.server:server",
    "GridClientProxy": "flwr.server.compat.grid_client_proxy:GridClientProxy",
    "aggregation": "flwr.server.strategy:aggregate",
    "LegacyStrategy": "flwr.server.strategy:Strategy",
    "DefaultWorkflow": "flwr.server.workflow:DefaultWorkflow",
    "SecAggPlusWorkflow": "flwr.server.workflow:SecAggPlusWorkflow",
    "default_workflows": "flwr.server.workflow:default_workflows",
    "Result": "flwr.serverapp.strategy:Result",
    "Strategy": "flwr.serverapp.strategy:Strategy",
    "strategy_utils": "flwr.serverapp.strategy:strategy_utils",
}


def has_message_strategies() -> bool:
    """`Strategy`, `Result` and `strategy_utils` came with flwr 1.21."""
    return all(map(importlib.util.find_spec, ["flwr.serverapp", "flwr.serverapp.strategy"]))


# With this in sight, mypy would accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _PLACES:
            raise AttributeError(name)
        *others, last = _PLACES[name].split()
        for place in others:
            with contextlib.suppress(ImportError):
                return globals().setdefault(name, _import(place))
        return globals().setdefault(name, _import(last))

    def _import(place: str) -> object:
        module, _, attribute = place.partition(":")
        try:
            return getattr(__import__(module, fromlist=[attribute]), attribute)
        except AttributeError as error:
            raise ImportError(f"cannot import name {attribute!r} from {module!r}") from error
