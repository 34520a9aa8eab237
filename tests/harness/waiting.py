"""Tests wait for conditions, never for a length of time."""

import time

# Seconds after which a wait gives up. Far more than anything takes on an idle machine.
PATIENCE = 180


def wait_until(condition, what, timeout=PATIENCE):
    """Return the first true value of `condition()`."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.02
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up after {timeout} s of waiting for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)
    return value
