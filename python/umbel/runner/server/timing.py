"""Makes a ServerApp's waits for nodes follow the simulated clock."""

from __future__ import annotations

import contextlib
import math
import re
from typing import Any

from ..channel.clock import NEVER, Clock
from ..channel.grid import RunnerGrid
from ..compat import flower, on_demand
from ..compat.wrapping import Method, wrap

_SECOND = 1_000_000
_LONGEST_WAIT_FOR_NODES = 366 * 86_400 * _SECOND
_DURATION = re.compile("time|duration|elapsed|latency|seconds", re.IGNORECASE)
# Of a ClientApp that has only read the clock before and after its work.
_MOST_TICKS = 1e-3


def _follow_waits_for_nodes(grid: RunnerGrid, clock: Clock) -> None:
    """flwr asks again each second. Here the clock goes straight to the next change."""
    waiting_since = last_end = -1

    def sleep_until_change(limit: int = NEVER) -> None:
        nonlocal waiting_since, last_end
        waiting_since = waiting_since if clock.now == last_end else clock.now
        until = min(clock.online(grid.server)[1], limit)
        if until - waiting_since > _LONGEST_WAIT_FOR_NODES:
            raise RuntimeError("the strategy waits for more nodes than are ever online together")
        clock.sleep(min(math.ceil((until - clock.now) / _SECOND) * _SECOND, limit - clock.now))
        last_end = clock.now

    def wait_for(method: Method, manager: Any, num_clients: int, timeout: Any = None) -> Any:
        is_endless = timeout is None or timeout >= 86_400
        limit = NEVER if is_endless else clock.now + round(timeout * _SECOND)
        if num_clients > len(grid.roster.ids) and is_endless:
            return method(manager, num_clients)
        while manager.num_available() < num_clients and clock.now < limit:
            sleep_until_change(limit)
        return len(manager.clients) >= num_clients

    wrap(on_demand.SimpleClientManager, "wait_for", wait_for, again=True)
    # These came with flwr 1.21.
    with contextlib.suppress(ImportError):
        vars(on_demand.strategy_utils)["sleep"] = lambda _: sleep_until_change()


def _watch_durations(clock: Clock) -> None:
    kinds: set[str] = set()

    def look_at(reply: flower.Message) -> None:
        if reply.metadata.message_type in kinds or not reply.has_content():
            return
        kinds.add(reply.metadata.message_type)
        for record in reply.content.values():
            for name, value in () if isinstance(record, flower.ArrayRecord) else record.items():
                if type(value) is float and 0 < value < _MOST_TICKS and _DURATION.search(name):
                    clock.warn(
                        f"its clients' `{name}` is next to nothing, since a device's work takes its"
                        " time only when the ClientApp has returned; measure it in the ServerApp"
                    )

    clock.on_reply = look_at


def install(grid: RunnerGrid, clock: Clock) -> None:
    _watch_durations(clock)
    if grid.simulation and grid.simulation["has_availability"]:
        _follow_waits_for_nodes(grid, clock)
