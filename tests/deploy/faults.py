"""Faults for `Training.through`."""

import contextlib

from deploy.docker import docker


@contextlib.contextmanager
def restarted(*containers):
    """Down while the node replies, and then restarted once more as the next round begins."""
    ids = [container.id for container in containers]
    docker("stop", "--time=60", *ids)
    assert [container.wait() for container in containers] == [0] * len(ids)
    yield
    docker("start", *ids)
    for container in containers:
        container.wait_for_health()
    docker("restart", "--time=60", *ids)


@contextlib.contextmanager
def cut_off(container, network):
    aliases = container.details["NetworkSettings"]["Networks"][network]["Aliases"] or []
    docker("network", "disconnect", network, container.id)
    yield
    docker("network", "connect", *(f"--alias={name}" for name in aliases), network, container.id)
