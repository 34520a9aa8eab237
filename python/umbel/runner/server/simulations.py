"""Flower's `start_simulation` and `run_simulation`, on Umbel's workers."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..app import programs
from ..channel import fields
from ..channel.grid import RunnerGrid
from ..compat import drivers, entry_points, flower
from ..compat.legacy_calls import LegacyClients
from .proxies import ScriptProxy
from .seeds import NodeSeeds

_GPUS = "CUDA_VISIBLE_DEVICES"
_IN_CHILD = (
    "a child process of the script cannot simulate; let the script do one simulation after another,"
    " or make it a campaign with `concurrency`"
)
_STOCK_ACTORS = ("ClientAppActor", "DefaultActor")


def _whole(count: Any) -> int | None:
    """Ray takes fractions of a core, and a worker here has at least one."""
    return None if count is None else math.ceil(count)


def _grow_tensorflow_gradually() -> None:
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"


def _keep_registered(manager: Any, proxies: list[ScriptProxy], grid: RunnerGrid) -> None:
    """Where devices go offline, the manager is brought up to date whenever it is asked."""
    registered: set[int] = set()

    def update() -> None:
        online = set(grid.get_node_ids())
        for proxy in proxies if online != registered else []:
            if proxy.node_id in online - registered:
                manager.register(proxy)
            elif proxy.node_id in registered and proxy.node_id not in online:
                manager.unregister(proxy)
        registered.clear()
        registered.update(online)

    def updating(method: Any) -> Any:
        return lambda *args, **kwargs: update() or method(*args, **kwargs)  # type: ignore[func-returns-value]

    for name in ("all", "num_available", "sample"):
        setattr(manager, name, updating(getattr(manager, name)))
    update()


class Simulations:
    def __init__(
        self, grid: RunnerGrid, seeds: NodeSeeds, context: flower.Context, folder: Path
    ) -> None:
        """`folder` takes the ClientApps, and the workers' hosts must see it."""
        self._grid, self._seeds, self._context, self.folder = grid, seeds, context, folder
        self.inherited = dict(os.environ)
        self.count = 0
        self._numbers = itertools.count()
        self._is_running = False
        self._pid = os.getpid()
        self.warn: Callable[[str], object] = lambda _: None
        self.on_begin: list[Callable[[fields.Simulation], object]] = []

    @contextlib.contextmanager
    def _simulating(
        self,
        app: object,
        nodes: int,
        each: Mapping[str, Any],
        whole: Mapping[str, Any],
        first_call: Callable[[], object] | None,
    ) -> Iterator[None]:
        """`each` has a client's resources, and `whole` the arguments for `ray.init`."""
        grid = self._grid
        if os.getpid() != self._pid:
            self.warn(_IN_CHILD)
            raise RuntimeError(_IN_CHILD)
        if self._is_running:
            raise RuntimeError("a script can have only one simulation at a time")
        if not 1 <= nodes <= 1_000_000:
            raise ValueError(f"a simulation has 1 to 1,000,000 clients, and not {nodes}")
        folder = self.folder / f"programs-{os.getpid()}-{next(self._numbers)}"
        gpus = os.environ.get(_GPUS)
        wish = fields.Wish(
            nodes=int(nodes),
            cpus=max(_whole(each.get("num_cpus")) or 1, 1),
            gpus=float(each.get("num_gpus") or 0),
            most_cpus=_whole(whole.get("num_cpus")),
            most_gpus=_whole(whole.get("num_gpus")),
            visible_gpus=None if gpus == self.inherited.get(_GPUS) else gpus,
        )
        sender = programs.Sender(folder, app, self.inherited, first_call)
        with contextlib.ExitStack() as stack:
            stack.callback(sender.close)
            stack.callback(self._end)
            self._is_running, self.count = True, self.count + 1
            simulation = grid.server.call("pool", {"simulate": wish})
            grid.begin_simulation(simulation)
            for tell in self.on_begin:
                tell(simulation)
            try:
                sender.current(keeps_old=False)
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                text = "the client function holds something that cannot be sent to a worker"
                raise TypeError(f"{text}: {error}") from error
            grid.program = lambda: sender.current(keeps_old=grid.has_open_messages)
            try:
                yield
            except Exception as error:
                # If the script goes on, its figures must not pass for those of a whole simulation.
                self.warn(f"simulation {self.count} has ended early, with {error!r:.200}")
                self._end_workers()
                raise
            self._end_workers()

    def _end_workers(self) -> None:
        """The script may go on to read the files that they write on their way out."""
        self._grid.server.call("pool", {"end_simulation": {}})

    def _end(self) -> None:
        self._is_running, self._grid.program = False, None
        self._seeds.end_simulation()

    def start_simulation(
        self,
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
        cids = None if clients_ids is None else list(clients_ids)
        if cids is not None and flower.RELEASE >= 10:
            raise ValueError("from flwr 1.10, start_simulation takes no `clients_ids`")
        count = num_clients if cids is None else len(cids)
        if count is None or num_clients not in (None, count):
            raise ValueError("give `num_clients` or `clients_ids`, or both with the same number")
        if actor_type and actor_type.__name__ not in _STOCK_ACTORS:
            raise ValueError("an `actor_type` of the script's own needs Ray")
        server, config = entry_points.init_defaults(
            server=server, config=config, strategy=strategy, client_manager=client_manager
        )
        app, grid = LegacyClients(client_fn, cids), self._grid
        first_call = (actor_kwargs or {}).get("on_actor_init_fn")
        with self._simulating(app, count, client_resources or {}, ray_init_args or {}, first_call):
            usual = map(str, grid.roster.ids if flower.RELEASE >= 10 else range(count))
            proxies = [ScriptProxy(cid, grid, at) for at, cid in enumerate(cids or usual)]
            if grid.simulation and grid.simulation["has_availability"]:
                _keep_registered(server.client_manager(), proxies, grid)
            else:
                for proxy in proxies:
                    server.client_manager().register(proxy)
            return entry_points.run_rounds(server, config)

    def run_simulation(
        self,
        server_app: Any,
        client_app: Any,
        num_supernodes: int,
        backend_name: str = "ray",
        backend_config: Mapping[str, Any] | None = None,
        enable_tf_gpu_growth: bool = False,
        verbose_logging: bool = False,
    ) -> None:
        config = {key.replace("-", "_"): it for key, it in (backend_config or {}).items()}
        each = config.get("client_resources") or {"num_cpus": 2}
        each = {key.replace("-", "_"): it for key, it in each.items()}
        first_call = _grow_tensorflow_gradually if enable_tf_gpu_growth else None
        app = client_app if flower.HAS_MESSAGES else drivers.OldClientApp(client_app)
        with self._simulating(app, num_supernodes, each, config.get("init_args") or {}, first_call):
            self._context.state = flower.RecordDict()
            if flower.HAS_MESSAGES:
                server_app(self._grid, self._context)
            else:
                server_app(drivers.Driver(self._grid), drivers.own_context(self._context, {}))
