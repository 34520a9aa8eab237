"""Makes a ServerApp's waits follow the simulated clock: for its threads' tasks, and for nodes."""

from __future__ import annotations

import concurrent.futures
import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

from ..channel.clock import NEVER, Clock
from ..channel.grid import RunnerGrid
from ..compat import on_demand
from ..compat.wrapping import Method, wrap

_SECOND = 1_000_000
_LONGEST_WAIT_FOR_NODES = 366 * 86_400 * _SECOND
_CALLBACK = (
    "a callback follows the tasks of a thread pool, so it sees them in this host's order and not"
    " in that of simulated time; use as_completed"
)


class _Task:
    def __init__(self, began: int) -> None:
        self.began = self.ended = began
        self.has_callback = False


def _end_of(future: Any) -> int:
    """0 for a future of another kind of executor."""
    return int(future._umbel_task.ended) if hasattr(future, "_umbel_task") else 0


def _follow_tasks(clock: Clock) -> None:
    """A task begins at the time of its submission, and whoever waits for it gets to its end."""
    futures: Any = concurrent.futures
    stock_wait, stock_as_completed = futures.wait, futures.as_completed

    def submit(method: Method, pool: Any, function: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not clock.can_wait():
            return method(pool, function, *args, **kwargs)
        task = _Task(clock.now)

        def run() -> Any:
            clock.begin_task(task.began)
            try:
                return function(*args, **kwargs)
            finally:
                task.ended = clock.end_task()
                vars(pool)["_umbel_end"] = max(vars(pool).get("_umbel_end", 0), task.ended)
                if task.has_callback and task.ended > task.began:
                    clock.warn(_CALLBACK)

        future = method(pool, run)
        future._umbel_task = task
        return future

    def join(method: Method, future: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(future, *args, **kwargs)
        finally:
            if future.done() and clock.can_wait():
                clock.move_to(_end_of(future))

    def shutdown(method: Method, pool: Any, /, wait: bool = True, **kwargs: Any) -> None:
        method(pool, wait, **kwargs)
        if wait and clock.can_wait():
            clock.move_to(vars(pool).get("_umbel_end", 0))

    def add_callback(method: Method, future: Any, /, fn: object) -> None:
        if task := getattr(future, "_umbel_task", None):
            task.has_callback = True
            if task.ended > task.began:
                clock.warn(_CALLBACK)
        method(future, fn)

    def are_simulated(all_futures: list[Any]) -> bool:
        return clock.can_wait() and all(hasattr(each, "_umbel_task") for each in all_futures)

    def deadline_of(timeout: float | None) -> int:
        return NEVER if timeout is None else clock.now + round(min(timeout * _SECOND, NEVER))

    def wait(fs: Iterable[Any], timeout: Any = None, return_when: str = "ALL_COMPLETED") -> Any:
        if not are_simulated(fs := list(fs)) or not fs:
            return stock_wait(fs, timeout, return_when)
        kind, ends = type(stock_wait(fs)), list(map(_end_of, fs))
        failed = [end for end, it in zip(ends, fs) if it._exception]
        wanted = {"FIRST_COMPLETED": ends, "FIRST_EXCEPTION": failed}.get(return_when)
        clock.move_to(min(*wanted or [max(ends)], deadline_of(timeout)))
        done = {each for each in fs if _end_of(each) <= clock.now}
        return kind(done, set(fs) - done)

    def as_completed(fs: Iterable[Any], timeout: Any = None) -> Iterator[Any]:
        if not are_simulated(fs := list(dict.fromkeys(fs))):
            yield from stock_as_completed(fs, timeout)
            return
        deadline, _ = deadline_of(timeout), stock_wait(fs)
        for each in sorted(fs, key=_end_of):
            clock.move_to(min(_end_of(each), deadline))
            if _end_of(each) > deadline:
                raise futures.TimeoutError
            yield each

    wrap(futures.ThreadPoolExecutor, "submit", submit)
    wrap(futures.ThreadPoolExecutor, "shutdown", shutdown)
    wrap(futures.Future, "result", join)
    wrap(futures.Future, "exception", join)
    wrap(futures.Future, "add_done_callback", add_callback)
    futures.wait, futures.as_completed = wait, as_completed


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


def install(grid: RunnerGrid, clock: Clock) -> None:
    _follow_tasks(clock)
    if grid.simulation and grid.simulation["has_availability"]:
        _follow_waits_for_nodes(grid, clock)
