"""Runs the twins of many apps."""

import functools
import subprocess
from concurrent.futures import ThreadPoolExecutor

from harness import UMBEL
from twins.judge import Kind, Verdict
from twins.lab import Lab
from twins.pairs import RunFailed

# Each attempt unpacks the whole FAB, and each new FAB costs the nodes a fork server.
APPS_IN_A_FAB = 25


def play(sandbox, release, pair, apps, jobs, *, binary=UMBEL, first_binary=None, cache=None):
    """Yield a verdict for each app. With `first_binary`, that one begins every pair."""
    lab = Lab(sandbox, release, apps)
    batches = [apps[at : at + APPS_IN_A_FAB] for at in range(0, len(apps), APPS_IN_A_FAB)]
    for batch in batches:
        lab.pack(batch)
    pairs = [pair(lab, app, cache) for app in apps]
    pool = ThreadPoolExecutor(jobs)
    try:
        if first_binary:
            lab.start(first_binary)
            failures = list(pool.map(functools.partial(_take, ["begin"]), pairs))
            yield from filter(None, failures)
            pairs = [each for each, failure in zip(pairs, failures, strict=True) if not failure]
        lab.start(binary)
        steps = ["finish"] if first_binary else ["begin", "finish"]
        yield from pool.map(functools.partial(_take, steps), pairs)
    finally:
        pool.shutdown(cancel_futures=True)


def _take(steps, pair):
    """Return the verdict, if the steps lead to one. One app's failure does not end the others."""
    try:
        for step in steps:
            verdict = getattr(pair, step)()
    except (RunFailed, AssertionError, subprocess.TimeoutExpired) as error:
        return Verdict(pair.app, Kind.FAILED, str(error))
    return verdict
