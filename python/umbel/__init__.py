"""Runs Flower apps and campaigns with Umbel, and reads their results into pandas frames.

import umbel

run = umbel.run("app", config={"lr": 0.1}, simulate=10).wait()
umbel.campaign("mia.toml", local=10).wait().results(over="seed")
"""

from .command import (
    RunFailed,
    RunStopped,
    ServerUnreachable,
    UmbelError,
    UmbelWarning,
    UsageError,
    WaitTimedOut,
)
from .handles import Campaign, Run, campaign, run
from .reading import metrics, results

__all__ = [
    "Campaign",
    "Run",
    "RunFailed",
    "RunStopped",
    "ServerUnreachable",
    "UmbelError",
    "UmbelWarning",
    "UsageError",
    "WaitTimedOut",
    "campaign",
    "metrics",
    "results",
    "run",
]
