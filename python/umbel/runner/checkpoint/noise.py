"""Makes privacy noise new while a round is repeated on other data, whatever seed the app gives.

An app that seeds each round or message would otherwise add the noise of the first time again, and
subtracting the two releases would cancel it. Other draws, such as those that make a data set, must
keep their seed. So only these count as noise: flwr's, Opacus's, and those of a function or a module
that is named for it.
"""

from __future__ import annotations

import functools
import re
import sys
from typing import Any

import numpy as np
import numpy.random

_NOISE_MAKERS = re.compile(r"^flwr\.|^opacus\.|nois|privac|perturb|(\b|_)l?dp(\b|_)", re.IGNORECASE)


def _from_numpy(name: str, *args: object, **kwargs: object) -> Any:
    return getattr(np.random.RandomState(), name)(*args, **kwargs)


def _from_torch(name: str, *args: Any, **kwargs: Any) -> Any:
    torch = sys.modules["torch"]
    tensors = (each.device for each in (*args, *kwargs.values()) if torch.is_tensor(each))
    generator = torch.Generator(kwargs.get("device") or next(tensors, "cpu"))
    generator.seed()
    return getattr(torch, name).__wrapped__(*args, **{**kwargs, "generator": generator})


_SOURCES = [
    *(("numpy.random", name, _from_numpy) for name in ("normal", "laplace", "randn")),
    *(("torch", name, _from_torch) for name in ("normal", "randn")),
]


class FreshNoise:
    def __init__(self) -> None:
        self._originals: dict[tuple[str, str], Any] = {}

    def switch(self, *, is_on: bool) -> None:
        for module, name, draw in _SOURCES:
            if is_on and module in sys.modules and (module, name) not in self._originals:
                self._originals[module, name] = original = getattr(sys.modules[module], name)
                setattr(sys.modules[module], name, _hooked(original, functools.partial(draw, name)))
            elif not is_on and (module, name) in self._originals:
                setattr(sys.modules[module], name, self._originals.pop((module, name)))


def _hooked(original: Any, draw: Any) -> Any:
    @functools.wraps(original)
    def hooked(*args: object, **kwargs: object) -> object:
        caller: Any = sys._getframe(1)
        # A comprehension has a frame of its own.
        while caller.f_code.co_name in ("<listcomp>", "<dictcomp>", "<genexpr>") and caller.f_back:
            caller = caller.f_back
        is_noise = _NOISE_MAKERS.search(
            f"{caller.f_globals.get('__name__')}.{caller.f_code.co_name}"
        )
        return (draw if is_noise else original)(*args, **kwargs)

    return hooked
