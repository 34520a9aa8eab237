"""Gives generators new entropy, so that noise for privacy is not drawn twice."""

from __future__ import annotations

import gc
import random
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.random

from .objects.kind import names_of


def renew(objects: Iterable[Any]) -> None:
    """Give new entropy to the shared generators, and to those among the objects, seeded or not."""
    random.seed()
    np.random.seed()
    torch = sys.modules.get("torch")
    for thing in objects:
        cls = type(thing)
        if issubclass(cls, np.random.RandomState):
            # This drops the second of a pair of normal numbers, which it may be holding.
            thing._bit_generator.__init__()
            thing.set_state({**thing.get_state(legacy=False), "has_gauss": 0})
        elif issubclass(cls, (np.random.BitGenerator, np.random.SeedSequence)):
            thing.__init__()
        elif issubclass(cls, random.Random) or (torch and issubclass(cls, torch.Generator)):
            thing.seed()
        elif names_of(cls) & {"keras.SeedGenerator", "tensorflow.Generator"}:
            state = np.asarray(thing.state.numpy())
            thing.state.assign(np.random.randint(2**31, size=state.shape).astype(state.dtype))
    if torch:
        torch.seed()
    if tensorflow := sys.modules.get("tensorflow"):
        tensorflow.random.set_seed(random.getrandbits(31))


def all_objects() -> list[Any]:
    """With torch's generators, which the garbage collector knows only through their holders."""
    objects, torch = gc.get_objects(), sys.modules.get("torch")
    held = gc.get_referents(*objects) if torch else []
    return objects + [each for each in held if torch and type(each) is torch.Generator]
