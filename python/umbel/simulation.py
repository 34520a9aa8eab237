"""Flower's `run_simulation` and `start_simulation`, on Umbel's workers and without Ray.

from umbel.simulation import run_simulation

They take Flower's arguments, and work in a notebook with functions that its cells define.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import command

__all__ = ["run_simulation", "start_simulation"]


@contextlib.contextmanager
def _simulations() -> Iterator[Any]:
    """Under `umbel run`, the run has workers already, and flwr's own functions lead to them."""
    if "_umbel_runner.server.script" in sys.modules:
        yield sys.modules["flwr.simulation"]
        return
    from .runner.server.standalone import PoolLost

    try:
        with _standalone().open(command.program(), command.environment()) as simulations:
            yield simulations
    except PoolLost as loss:
        raise command.UmbelError(f"the simulation cannot go on: {loss}") from None


@functools.cache
def _standalone() -> Any:
    from .runner.server.standalone import Standalone

    return Standalone()


def run_simulation(
    server_app: Any,
    client_app: Any,
    num_supernodes: int,
    backend_name: str = "ray",
    backend_config: Mapping[str, Any] | None = None,
    enable_tf_gpu_growth: bool = False,
    verbose_logging: bool = False,
) -> None:
    """Runs a `ServerApp` in this process, and a `ClientApp` for each node on the workers."""
    arguments = dict(locals())
    with _simulations() as simulations:
        simulations.run_simulation(**arguments)


def start_simulation(
    *,
    client_fn: Callable[[Any], Any],
    num_clients: int | None = None,
    clients_ids: list[str] | None = None,
    client_resources: Mapping[str, float] | None = None,
    server: Any = None,
    config: Any = None,
    strategy: Any = None,
    client_manager: Any = None,
    ray_init_args: Mapping[str, Any] | None = None,
    keep_initialised: bool | None = False,
    actor_type: type | None = None,
    actor_kwargs: Mapping[str, Any] | None = None,
    actor_scheduling: object = "DEFAULT",
) -> Any:
    """Trains with the strategy or the server, and returns the `History`."""
    arguments = dict(locals())
    with _simulations() as simulations:
        return simulations.start_simulation(**arguments)


# The seeds that are given from here on decide the clients' numbers too.
if "_umbel_runner.server.script" not in sys.modules:
    _standalone()
