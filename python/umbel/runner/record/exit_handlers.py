"""Runs the app's own exit handlers early, since a run's result is taken before its process ends."""

import atexit
import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

from ..app.sources import is_standard
from ..files.scope import is_installed


class ExitHandlers:
    """Those of libraries stay where they are, since flwr may still need what they take down."""

    def __init__(self) -> None:
        self._own: list[functools.partial[None]] = []
        usual_register, usual_unregister = atexit.register, atexit.unregister

        def register(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
            caller = sys._getframe(1).f_code.co_filename
            if not (is_standard(caller) or is_installed(caller)):
                self._own.append(functools.partial(_call, function, args, kwargs))
            return usual_register(function, *args, **kwargs)

        def unregister(function: Callable[..., object], /) -> None:
            self._own = [each for each in self._own if each.args[0] != function]
            usual_unregister(function)

        vars(atexit).update(register=register, unregister=unregister)

    def run(self) -> None:
        due = self._own[::-1]
        for handler in due:
            atexit.unregister(handler.args[0])
        for handler in due:
            handler()


def _call(function: Callable[..., object], args: Any, kwargs: Any) -> None:
    try:
        function(*args, **kwargs)
    except (Exception, SystemExit):
        traceback.print_exc()
