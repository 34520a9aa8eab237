"""Which loops around `get_node_ids` count as stuck. This needs no flwr, and no time passes."""

import functools
import sys

import pytest
from umbel.runner.record.polling import LONG_PATIENCE_SECONDS, PATIENCE_SECONDS, PollWatch

HEAD = "import logging, os, queue, threading, time\nfrom pathlib import Path\n"


class Over(BaseException):
    pass


def stuck_after(loop):
    """The seconds until the loop counts as stuck, or `None`. Each poll takes five."""
    now = 0
    watch = PollWatch(lambda: now)

    def ask():
        nonlocal now
        now += 5
        if now > 2 * LONG_PATIENCE_SECONDS:
            raise Over(None)
        return [1, 2]

    def end(count):
        assert count == 2
        raise Over(now)

    own = {"__name__": "app", "nodes": functools.partial(watch.poll, ask, end)}
    try:
        exec(HEAD + loop, own)
    except Over as over:
        return over.args[0]
    finally:
        sys.setprofile(None)
        if "done" in own:
            own["done"].set()
            own["thread"].join()


@pytest.mark.parametrize(
    "loop",
    [
        "while len(list(nodes())) < 5: time.sleep(0)",
        "while len(ids := sorted(nodes())) < 5: logging.info('%s', ids); print(ids)",
        "def count(): return len(nodes())\nwhile count() < 5: pass",
    ],
)
def test_a_loop_that_only_polls_is_stuck_soon(loop):
    assert PATIENCE_SECONDS <= stuck_after(loop) <= 2 * PATIENCE_SECONDS


@pytest.mark.parametrize(
    "loop",
    [
        "for attempt in range(10**6): nodes()",
        "for step in map(complex, range(10**6)): nodes()",
        "end = time.time() + 1e6\nwhile len(nodes()) < 5 and time.time() < end: pass",
        "done = threading.Event()\n(thread := threading.Thread(target=done.wait)).start()\n"
        "while not done.is_set(): nodes()",
    ],
)
def test_a_loop_that_may_end_by_itself_gets_hours(loop):
    assert stuck_after(loop) >= LONG_PATIENCE_SECONDS


@pytest.mark.parametrize(
    "loop",
    [
        "while not Path('/no/such/file').exists(): nodes()",
        "jobs = queue.Queue()\nwhile jobs.empty(): nodes()",
        "for step in range(10**6):\n nodes()\n if step % 100 == 0: os.listdir('.')",
    ],
)
def test_a_loop_that_looks_at_something_else_is_never_stuck(loop):
    assert stuck_after(loop) is None


def test_polls_that_are_in_no_loop_are_not_stuck():
    assert stuck_after("nodes()\n" * 20) is None
