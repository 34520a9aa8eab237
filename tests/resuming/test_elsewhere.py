"""Runs resume under --local, in a simulation, on an executor and on another replica."""

import shutil
import signal

import pytest

from failover.replicas import Replicas
from harness import RELEASES, Cluster, Exit, Flwr, Umbel, start_executor, start_node, wait_until
from harness.apps import run_config_flags
from resuming.props import SLOWLY, TENACIOUS, Desk, outcome, resumed, unbroken

OLD, NEW = RELEASES


@pytest.mark.parametrize(
    ("flags", "how"),
    [
        *((["--local", 4], how) for how in ("killed", "stopped", "warned")),
        (["--simulate", 20], "killed"),
    ],
    ids=["local-killed", "local-stopped", "local-warned", "simulated-killed"],
)
def test_a_run_with_a_server_of_its_own_gets_that_again(sandbox, flags, how):
    umbel = Umbel(sandbox, sandbox.path / "state", OLD)
    fab, desk = Flwr(sandbox, OLD, "127.0.0.1:1").build(TENACIOUS), Desk(sandbox, "client-6")
    expected = outcome(umbel, umbel.json("run", fab, *flags)["id"])
    command = umbel.start("run", fab, *flags, *run_config_flags({"desk": desk.path, **SLOWLY}))
    run = command.wait_for_output(r"run (\d+) submitted")[1]
    desk.wait_for("client-6")
    if how == "killed":
        command.kill_tree()
    elif how == "stopped":
        command.send(signal.SIGTERM)
        assert f"`umbel resume {run}` goes on after round" in command.expect(Exit.STOPPED).stderr
    else:
        command.send(signal.SIGUSR1)
        wait_until(lambda: list(sandbox.path.glob("state/local/*/apps/*/warned")), "the warning")
    desk.release("client-6")
    if how == "warned":
        assert f"`umbel resume {run}` goes on after round 6" in command.expect(Exit.FAILED).stderr

    last = umbel.json("resume", run)
    assert (last["status"], last["resumed"]["run"]) == ("completed", run)
    assert last["resumed"]["messages_matched"]
    assert outcome(umbel, last["id"]) == expected
    assert not list((sandbox.path / "state").glob("local/*/umbel.checkpoints/*"))


@pytest.mark.parametrize("store", ["disk", pytest.param("s3", marks=pytest.mark.s3)])
def test_another_executor_goes_on_from_a_killed_ones_checkpoint(request, sandbox, store):
    bucket = request.getfixturevalue("bucket") if store == "s3" else None
    flags = bucket.flags if bucket else []
    cluster = Cluster(sandbox, NEW, *flags, nodes=4, isolation="process")
    expected, desk = unbroken(cluster), Desk(sandbox, "server-6")
    run = cluster.submit(TENACIOUS, desk=desk.path, **SLOWLY)
    desk.wait_for("server-6")
    cluster.executor.kill_tree()
    ended = cluster.umbel.json("stop", run)
    desk.release("server-6")
    start_executor(sandbox, NEW, cluster.server.address)

    last = resumed(cluster.umbel, ended)
    assert last["resumed"]["round"] == ended["checkpoint"] > 0
    assert outcome(cluster.umbel, last["id"]) == expected
    wait_until(lambda: not list(cluster.server.dir.glob("umbel.checkpoints/*")), "them to be freed")
    if bucket:
        wait_until(lambda: not bucket.keys("state/umbel.checkpoints"), "the bucket to lose them")


@pytest.mark.s3
@pytest.mark.postgres
def test_a_replica_that_takes_over_resumes_a_campaigns_run_from_the_bucket(
    sandbox, postgres_url, bucket
):
    owner, follower = Replicas(sandbox, postgres_url, bucket).pair(release=OLD)
    for number in range(4):
        start_node(sandbox, OLD, follower.address, number, 4)
    umbel, desk = follower.umbel, Desk(sandbox, "server-6")
    umbel.wait_for_ready_nodes(4)
    fab = Flwr(sandbox, OLD, follower.address).build(TENACIOUS)
    umbel.wait(twin := umbel.submit(fab))
    file = sandbox.path / "moved.toml"
    file.write_text(f'name = "moved"\napp = "{fab}"\n[config]\nlead = 6.0\ndesk = "{desk.path}"')
    umbel.json("campaign", "run", file, "--detach")
    desk.wait_for("server-6")
    assert any("/rounds/" in key for key in bucket.keys("state/umbel.checkpoints"))
    owner.process.kill_tree()
    shutil.rmtree(owner.dir)
    desk.release("server-6")
    follower.wait_to_own()

    (row,) = umbel.json("campaign", "run", file)
    assert row["resumed_after"] > 0
    assert outcome(umbel, row["run"]) == outcome(umbel, twin)
    wait_until(
        lambda: not bucket.keys("state/umbel.checkpoints"), "the bucket to lose its checkpoints"
    )
