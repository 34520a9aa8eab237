"""Puts hooks around the methods of flwr's classes, and of the app's subclasses of them."""

import functools
import inspect
import operator
from typing import Any, Callable

# A function of flwr or of the app, which a hook calls with the arguments that it was given.
Method = Callable[..., Any]
# It is given the method, and then the arguments of the call, with the object first.
Hook = Callable[..., Any]


class StandIn:
    """Passes for one of the app's callables in every way, but calls `hooked` in its place."""

    def __init__(self, original: Any, hooked: Hook) -> None:
        vars(self).update(_original=original, _hooked=hooked)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._hooked(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._original, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._original], 0)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._original.__class__


def wrap(cls: type, name: str, hook: Hook, *, again: bool = False) -> None:
    """Hook the method where it is defined, which may be in a mixin.

    One that has a hook is left alone, unless the new one comes `again`. Such a hook in turn keeps
    no later one away.
    """
    owner = next((each for each in cls.__mro__ if name in vars(each)), None)
    method = vars(owner)[name] if owner else None
    is_hooked = getattr(method, "_umbel_hook", None) is method
    if not inspect.isfunction(method) or (is_hooked and not again and not _is_extra(method)):
        return

    @functools.wraps(method)
    def hooked(*args: object, **kwargs: object) -> object:
        # `loops.py` puts a hook of its own there.
        return hook(hooked.__wrapped__, *args, **kwargs)

    # A decorator of the app's may copy this mark, so the mark names the function that it is on.
    hooked._umbel_hook = hooked  # type: ignore[attr-defined]
    vars(hooked)["_umbel_extra"] = again and (not is_hooked or _is_extra(method))
    setattr(owner, name, hooked)


def _is_extra(method: object) -> bool:
    return bool(getattr(method, "_umbel_extra", False))


def unhooked(method: Any) -> Any:
    """Without the hooks that `wrap` has put around it."""
    while hasattr(method, "_umbel_hook") and method._umbel_hook is method:
        method = method.__wrapped__
    return method


def wrap_family(base: Any, hooks: dict[str, Hook]) -> None:
    """Hook these methods in a class and in all its subclasses, present and future."""

    def watch(cls: Any) -> None:
        for name, hook in hooks.items():
            wrap(cls, name, hook)
        for subclass in cls.__subclasses__():
            watch(subclass)

    def subclassed(cls: Any, /, **kwargs: object) -> None:
        super(base, cls).__init_subclass__(**kwargs)
        watch(cls)

    watch(base)
    base.__init_subclass__ = classmethod(subclassed)
