"""Gives the app's threads their turns, and makes their waits for one another simulated.

Events, queues, semaphores and futures all wait in `Condition.wait`. So it is enough to replace
that, and the locks that the app makes.
"""

from __future__ import annotations

import _thread
import collections
import concurrent.futures
import contextlib
import functools
import math
import queue
import sys
import threading
import time
import types
from collections.abc import Callable
from typing import Any

from ..channel.clock import Clock
from ..channel.locks import SimulatedLock, reentrant
from ..compat.wrapping import Method, wrap

_MAKE_LOCKS_FOR_CALLERS = ("threading", "queue", "concurrent.futures._base")
_FLOWERS_POOLS = "flwr.server.server"


def _is_simulated(condition: Any) -> bool:
    return isinstance(getattr(condition._lock, "_block", condition._lock), SimulatedLock)


def _follow_locks(clock: Clock, is_own: Callable[[str], bool]) -> None:
    real_lock, real_reentrant = threading.Lock, threading.RLock

    def is_for_app() -> bool:
        frame: Any = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") in _MAKE_LOCKS_FOR_CALLERS:
            frame = frame.f_back
        return is_own(frame.f_code.co_filename)

    class LockType(type):
        """From Python 3.13, `threading.Lock` is a class."""

        def __call__(cls) -> Any:
            return SimulatedLock(clock) if is_for_app() else real_lock()

        def __instancecheck__(cls, thing: object) -> bool:
            return isinstance(thing, (SimulatedLock, _thread.LockType))

    @functools.wraps(real_reentrant)
    def make_reentrant() -> Any:
        return reentrant(clock) if is_for_app() else real_reentrant()

    def wait(method: Method, condition: Any, /, timeout: float | None = None) -> Any:
        if not (turn := clock.turns.mine()):
            return method(condition, timeout)
        began, is_notified = (clock.now, time.monotonic()), False
        if is_simulated := _is_simulated(condition) and clock.turns.has_several:
            (waiter := SimulatedLock(clock)).acquire()
            condition._waiters.append(waiter)
            state = condition._release_save()
            try:
                is_notified = waiter.acquire(True, -1 if timeout is None else max(timeout, 0))
            finally:
                condition._acquire_restore(state)
                with contextlib.suppress(ValueError):
                    condition._waiters.remove(waiter)
        else:
            is_notified = method(condition, timeout)
        spent = (clock.now - began[0]) / 1e6 if is_simulated else time.monotonic() - began[1]
        # The callers' loops must find that no time is left, in spite of rounding.
        turn.seconds_waited += spent if is_notified else max(timeout or 0, 0) + 1e-7
        return is_notified

    def seconds_waited() -> float:
        """Python's own loops around `wait` work out from this how much time is left."""
        return turn.seconds_waited if (turn := clock.turns.mine()) else time.monotonic()

    lock = LockType("Lock", (), {"__module__": "threading"})
    vars(threading).update(Lock=lock, RLock=make_reentrant, _time=seconds_waited)
    vars(queue)["time"] = seconds_waited
    vars(concurrent.futures._base)["time"] = types.SimpleNamespace(monotonic=seconds_waited)
    wrap(threading.Condition, "wait", wait)


def _start(clock: Clock, thread: Any, start: Callable[[], object], *, is_background: bool) -> None:
    turn, run = clock.turns.add(is_background=is_background), thread.run
    (running := SimulatedLock(clock)).acquire()

    def run_in_turn() -> None:
        try:
            clock.turns.enter(turn)
            run()
        finally:
            running.release()
            clock.turns.leave(turn)

    thread.run, thread._umbel_running = run_in_turn, running
    try:
        with clock.turns.unseen():
            start()
    except BaseException:
        clock.turns.leave(turn)
        raise


def _follow_threads(clock: Clock, is_own: Callable[[str], bool]) -> None:
    def runs_app_code(thread: Any) -> bool:
        for code in (type(thread).run, *map(vars(thread).get, ("_target", "function"))):
            while isinstance(code, functools.partial):
                code = code.func
            module = sys.modules.get(getattr(code, "__module__", None) or "")
            if is_own(getattr(module, "__file__", None) or ""):
                return True
        return False

    def start(method: Method, thread: Any, /) -> None:
        if clock.can_wait() and runs_app_code(thread):
            _start(clock, thread, lambda: method(thread), is_background=thread.daemon)
        else:
            with clock.turns.unseen():
                method(thread)

    def join(method: Method, thread: Any, /, timeout: float | None = None) -> None:
        if running := vars(thread).get("_umbel_running"):
            if not running.acquire(True, -1 if timeout is None else max(timeout, 0)):
                return
            running.release()
            timeout = None
        method(thread, timeout)

    def is_alive(method: Method, thread: Any, /) -> Any:
        running = vars(thread).get("_umbel_running")
        if running and running.locked():
            clock.read()
        return running.locked() if running else method(thread)

    for name, hook in {"start": start, "join": join, "is_alive": is_alive}.items():
        wrap(threading.Thread, name, hook)


class _Pool:
    """Does the tasks of a `ThreadPoolExecutor`, whose own threads wait where Python cannot see."""

    def __init__(self, clock: Clock, most: int | None, first: tuple[Any, Any]) -> None:
        """`first` is what each thread calls first, with its arguments."""
        self._clock, self._first = clock, first
        # The default follows the host's cores, which must not decide a result.
        self._room = most or math.inf
        self.tasks: collections.deque[tuple[Any, Callable[[], object]]] = collections.deque()
        self.threads: dict[threading.Thread, None] = {}

    def submit(self, call: Callable[[], object]) -> Any:
        future: Any = concurrent.futures.Future()
        future._condition = threading.Condition(reentrant(self._clock))
        self.tasks.append((future, call))
        if self._room:
            self._room -= 1
            thread = threading.Thread(target=self._work, daemon=True)
            self.threads[thread] = None
            _start(self._clock, thread, thread.start, is_background=False)
        return future

    def _work(self) -> None:
        initializer, arguments = self._first
        while self.tasks:
            future, call = self.tasks.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    if initializer:
                        initializer(*arguments)
                        initializer = None
                    result = call()
                except BaseException as error:
                    future.set_exception(error)
                else:
                    future.set_result(result)
        self._room += 1
        del self.threads[threading.current_thread()]


def _follow_pools(clock: Clock, is_own: Callable[[str], bool]) -> None:
    base: Any = concurrent.futures._base
    stock_waiter = base._create_and_install_waiters

    def init(
        method: Method,
        executor: Any,
        /,
        max_workers: int | None = None,
        thread_name_prefix: str = "",
        initializer: object = None,
        initargs: object = (),
    ) -> None:
        method(executor, max_workers, thread_name_prefix, initializer, initargs)
        # The frame in between is that of `wrap`.
        frame = sys._getframe(2)
        if is_own(frame.f_code.co_filename) or frame.f_globals.get("__name__") == _FLOWERS_POOLS:
            executor._umbel_pool = _Pool(clock, max_workers, (initializer, initargs))

    def submit(
        method: Method, executor: Any, function: Method, /, *args: Any, **kwargs: Any
    ) -> Any:
        pool = vars(executor).get("_umbel_pool")
        # An event loop waits where Python cannot see, and so would keep the turn for ever.
        has_loop = "asyncio" in sys.modules and sys.modules["asyncio"]._get_running_loop()
        if not pool or executor._shutdown or has_loop or not clock.can_wait():
            return method(executor, function, *args, **kwargs)
        return pool.submit(functools.partial(function, *args, **kwargs))

    def shutdown(
        method: Method, executor: Any, /, wait: bool = True, *, cancel_futures: bool = False
    ) -> None:
        method(executor, wait, cancel_futures=cancel_futures)
        if pool := vars(executor).get("_umbel_pool"):
            for future, _ in list(pool.tasks) if cancel_futures else []:
                future.cancel()
            for thread in list(pool.threads) if wait else []:
                thread.join()

    def make_waiter(futures: Any, return_when: object) -> Any:
        waiter = stock_waiter(futures, return_when)
        is_simulated = any(_is_simulated(each._condition) for each in futures)
        waiter.event._cond = threading.Condition(
            reentrant(clock) if is_simulated else _thread.RLock()
        )
        return waiter

    def done(method: Method, future: Any, /) -> Any:
        if _is_simulated(future._condition):
            clock.read()
        return method(future)

    executors = concurrent.futures.ThreadPoolExecutor
    wrap(executors, "__init__", init)
    wrap(executors, "submit", submit)
    wrap(executors, "shutdown", shutdown)
    wrap(concurrent.futures.Future, "done", done)
    base._create_and_install_waiters = make_waiter


def install(clock: Clock, is_own_file: Callable[[str], bool]) -> None:
    """Comes before the app is imported."""
    is_own = functools.cache(is_own_file)
    for follow in (_follow_locks, _follow_threads, _follow_pools):
        follow(clock, is_own)
