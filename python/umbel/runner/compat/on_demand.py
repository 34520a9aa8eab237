"""The parts of flwr that the runner hooks, or that only some releases have.

Each is imported only when it is asked for, and raises `ImportError` then if this release lacks it.
So import them inside the function that needs them. Unlike `flower.py`, this module also loads with
releases in which the runner cannot call apps.
"""

import contextlib
import importlib.util
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flwr import __version__ as version
    from flwr.clientapp import ClientApp
    from flwr.common import ArrayRecord, Code, Message, Parameters
    from flwr.compat.common.recorddict_compat import arrayrecord_to_parameters
    from flwr.proto.node_pb2 import NodeInfo
    from flwr.server import Grid, History, LegacyContext, Server, ServerApp, SimpleClientManager
    from flwr.server import server as server_module
    from flwr.server.client_proxy import ClientProxy
    from flwr.server.compat.grid_client_proxy import GridClientProxy
    from flwr.server.strategy import Strategy as LegacyStrategy
    from flwr.server.strategy import aggregate as aggregation
    from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow, default_workflows
    from flwr.serverapp.strategy import Result, Strategy, strategy_utils

    __all__ = [
        "ArrayRecord",
        "ClientApp",
        "ClientProxy",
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
        "require_all",
        "server_module",
        "strategy_utils",
        "version",
    ]

# A name that has moved has several places.
_PLACES = {
    "version": "flwr:__version__",
    "ArrayRecord": "flwr.app:ArrayRecord flwr.common:ArrayRecord",
    "ClientApp": "flwr.clientapp:ClientApp flwr.client:ClientApp",
    "Code": "flwr.common:Code",
    "Message": "flwr.app:Message flwr.common:Message",
    "Parameters": "flwr.common:Parameters",
    "arrayrecord_to_parameters": (
        "flwr.compat.common.recorddict_compat:arrayrecord_to_parameters"
        " flwr.common.recorddict_compat:arrayrecord_to_parameters"
    ),
    "ClientProxy": "flwr.server.client_proxy:ClientProxy",
    "NodeInfo": "flwr.proto.node_pb2:NodeInfo",
    "Grid": "flwr.serverapp:Grid flwr.server:Grid",
    "History": "flwr.server:History flwr.server.history:History",
    "LegacyContext": "flwr.server:LegacyContext",
    "Server": "flwr.server:Server flwr.server.server:Server",
    "ServerApp": "flwr.serverapp:ServerApp flwr.server:ServerApp",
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
# What the runner hooks or calls in those. A hook on a method that is gone would do nothing.
_MEMBERS = {
    "ClientApp": "__call__",
    "DefaultWorkflow": "__call__",
    "History": (
        "add_loss_centralized add_loss_distributed add_metrics_centralized"
        " add_metrics_distributed add_metrics_distributed_fit"
    ),
    "LegacyStrategy": "configure_fit evaluate",
    "SecAggPlusWorkflow": "unmask_stage",
    "Server": "_get_initial_parameters client_manager evaluate_round fit fit_round",
    "ServerApp": "__call__",
    "SimpleClientManager": "__init__ wait_for",
    "Strategy": "aggregate_evaluate aggregate_train configure_evaluate configure_train start",
    "default_workflows": "default_centralized_evaluation_workflow default_init_params_workflow",
    "server_module": "evaluate_clients fit_clients",
    "strategy_utils": "sample_nodes",
}


def require_all() -> None:
    """For a release that is newer than any known. Raises `ImportError` for a name that it lacks."""
    for name in _PLACES:
        found = getattr(sys.modules[__name__], name)
        owners = getattr(found, "__mro__", [found, object])[:-1]
        for member in _MEMBERS.get(name, "").split():
            if not any(member in vars(owner) for owner in owners):
                raise ImportError(f"flwr's {found.__name__} has no {member}")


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
