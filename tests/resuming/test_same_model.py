"""A run that is killed at random moments ends with the bits and figures of an unbroken one."""

import itertools
import os
import random
import signal
import time

import pytest

from harness import Cluster, Exit, Release, wait_until
from resuming.props import SLOWLY, TENACIOUS, Desk, interrupted, outcome, resumed, unbroken


@pytest.fixture(scope="module")
def cluster(shared_sandbox, release):
    return Cluster(shared_sandbox, release, nodes=4)


def expect_same_after_kills(cluster, seed, **config):
    umbel, chance = cluster.umbel, random.Random(seed)
    expected = unbroken(cluster, **config)
    stops = [f"server-{number}" for number in (chance.randint(3, 5), chance.randint(8, 10), 12)]
    desk = Desk(cluster.sandbox, *stops)
    run = first = cluster.submit(TENACIOUS, desk=desk.path, **SLOWLY, **config)
    for stop, next_stop in itertools.pairwise(stops):
        pid = desk.wait_for(stop)
        desk.release(stop)
        time.sleep(chance.uniform(0, 0.3))
        os.kill(pid, signal.SIGKILL)
        ended = umbel.wait(run, Exit.FAILED)
        assert (ended["blame"], ended["no_checkpoint"]) == ("infrastructure", None)
        desk.hold(next_stop)
        run = umbel.json("resume", first)["id"]
    desk.release("server-12")

    last = umbel.wait(run)
    # The kill may fall between the writing of a checkpoint and the news of it.
    assert 0 < ended["checkpoint"] <= last["resumed"]["round"] <= ended["checkpoint"] + 1
    assert False not in (last["resumed"]["messages_matched"], last["resumed"]["replies_matched"])
    assert (last["details"], last["short"], last["started_over"]) == ("", None, None)
    assert outcome(umbel, run) == expected
    states = cluster.sandbox.path / "node-state/nodes"
    leftovers = [
        cluster.server.dir / "umbel.checkpoints" / first,
        *states.glob(f"*.states/{first}"),
    ]
    wait_until(lambda: not any(path.exists() for path in leftovers), "its checkpoints to be freed")


@pytest.mark.parametrize("api", ["strategy", "server_fn", "workflow"])
def test_fedadam_on_stateful_nodes_survives_kills(cluster, api):
    expect_same_after_kills(cluster, f"{cluster.release} {api}", api=api)


@pytest.mark.slow
@pytest.mark.parametrize("api", ["strategy", "server_fn"])
def test_so_does_an_app_with_a_pytorch_model_and_optimizer(sandbox, release, api):
    cluster = Cluster(sandbox, Release(f"{release}+torch").installed(), nodes=4)
    expect_same_after_kills(cluster, f"{release} {api}", api=api, torch=True)


def test_the_second_of_two_trainings_is_resumed(cluster):
    last = resumed(cluster.umbel, interrupted(cluster, api="twice"))
    assert last["resumed"]["training"] == 2
    assert outcome(cluster.umbel, last["id"]) == unbroken(cluster, api="twice")
