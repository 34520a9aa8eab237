"""Has Weights & Biases continue the same runs in each attempt."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from typing import Any

_VARIABLES = {"WANDB_RUN_ID", "WANDB_RESUME", "WANDB_RESUME_FROM", "WANDB_FORK_FROM"}


class Tracking:
    def __init__(self) -> None:
        self._id: str | None = None
        self._is_watching = False

    def begin(self, first_run: int) -> None:
        """W&B drops the steps that a run has had before, so one that starts over has a new id."""
        if _VARIABLES.isdisjoint(os.environ):
            self._id = f"umbel-{first_run}"
            os.environ.update(WANDB_RUN_ID=self._id, WANDB_RESUME="allow")

    def watch(self) -> None:
        """Give each further `wandb.init` an id of its own. This does not import wandb itself."""
        wandb: Any = sys.modules.get("wandb")
        if self._is_watching or not self._id or not hasattr(wandb, "init"):
            return
        self._is_watching = True
        init, numbers = wandb.init, itertools.count(2)

        @functools.wraps(init)
        def hooked(*args: object, **kwargs: object) -> object:
            if not kwargs.get("id") and os.environ.get("WANDB_RUN_ID") == self._id:
                kwargs["id"] = f"{self._id}-{next(numbers)}"
            return init(*args, **kwargs)

        wandb.init = hooked
