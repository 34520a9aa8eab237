"""The oldest and the newest release, and several in one run. scripts/matrix has them all."""

import re

import pytest

from harness import (
    RELEASES,
    SEEDED,
    UMBEL,
    Flwr,
    Release,
    Server,
    Umbel,
    model_digest,
    start_supernode,
)
from releases.exercise import STEPS, exercise
from releases.matrix import NIGHTLY, SERVED
from seeded.model import possible_digests

OLD, NEW = RELEASES
MIDDLE = Release("1.32.1")


@pytest.mark.parametrize("release", [SERVED[0], SERVED[-1]], ids=str)
def test_a_user_trains_watches_and_stops_through_a_restart(sandbox, release):
    assert tuple(exercise(sandbox, release, "subprocess")) == STEPS


@pytest.mark.parametrize(
    "submitter",
    [MIDDLE, *(pytest.param(release, marks=pytest.mark.slow) for release in RELEASES)],
    ids=str,
)
def test_nodes_of_three_releases_train_one_model(sandbox, submitter):
    server = Server(sandbox, None, "--app-env", f"lab={submitter.bin.parent}").start()
    umbel = Umbel(sandbox, server.dir)
    for partition, release in enumerate([OLD, MIDDLE, NEW]):
        start_supernode(sandbox, release, server.address, partition, 3)
    umbel.wait_for_ready_nodes(3)
    releases = sorted(node["release"] for node in umbel.nodes().values())
    assert releases == ["1.22 or older", "1.32.1", "1.42.0"]
    assert "1.32.1" in umbel.call("nodes").expect(0).stdout

    run = Flwr(sandbox, submitter, server.address).submit(SEEDED, nodes=3)
    ended = umbel.wait(run)
    assert (ended["app_env"], ended["flwr"]) == ("lab", submitter.version)
    assert model_digest(umbel.logs(run)) in possible_digests(3)


@pytest.mark.slow
@pytest.mark.parametrize("release", [*SERVED, NIGHTLY], ids=str)
def test_every_flag_of_its_server_is_known(sandbox, release):
    command = ["flower-superlink", "--help"]
    usage = sandbox.run("help", command, release=release.installed()).stdout.split("\n\n")[0]
    flags = set(re.findall(r"--[a-z-]+", usage))
    assert "--database" in flags
    for flag in flags - {"--version"}:
        # The second flag keeps it from starting.
        error = sandbox.run("umbel", [UMBEL, "serve", flag, "--invented"]).stderr
        assert f"unexpected argument '{flag}'" not in error
