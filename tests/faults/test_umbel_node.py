"""What `umbel node` does besides mending faults."""

import re
import shutil
import stat

import pytest

from faults.site import ROLLCALL, Site, start_supervisor
from harness import UMBEL, Exit, Flwr, Server, Umbel, start_supernode, wait_until


def test_name_and_id_outlast_the_supervisor_and_nothing_outlasts_its_sigkill(sandbox, release):
    site = Site(sandbox, release, supervised=True, nodes=1)
    node, first_id = site.victim, site.victim.id
    assert stat.S_IMODE((sandbox.path / ".umbel/nodes/worker-0.key").stat().st_mode) == 0o600
    twin = start_supervisor(sandbox, release, node.name).expect(Exit.FAILED)
    assert "another `umbel node`" in twin.stderr

    assert node.process.terminate() == 0
    assert node.process.descendants() == []
    assert node.record["state"] == "offline"

    node.start("--label", "gpu=a100")
    node.wait_until_joined()
    assert list(site.umbel.nodes("--all")) == [first_id]
    record = node.record
    assert (record["name"], record["labels"]) == (node.name, {"gpu": "a100"})
    assert record["supervised"]

    node.process.kill()
    wait_until(lambda: not node.process.descendants(), "the SuperNode to end with its supervisor")


@pytest.mark.slow
def test_recycle_gives_each_run_a_new_process_and_spares_a_run_under_way(sandbox, release):
    site = Site(sandbox, release, supervised=True, nodes=0)
    site.add_node("--recycle").wait_until_joined()
    for finished in (1, 2):
        before = site.victim.program("flower-supernode")
        assert site.expect_whole(site.submit(rounds=2))["short"] is None
        wait_until(lambda before=before: not before.is_running(), "the SuperNode to be replaced")
        assert site.victim.restarts == finished


@pytest.mark.slow
def test_it_waits_for_the_server_follows_it_and_joins_a_new_one(sandbox, release):
    server = Server(sandbox, release)
    umbel = Umbel(sandbox, server.dir, release)
    fab = Flwr(sandbox, release, server.address).build(ROLLCALL)
    node = start_supervisor(sandbox, release, "follower", "--dir", server.dir)
    node.wait_for_output("waiting for the server")
    server.start()
    (first_id,) = umbel.wait_for_ready_nodes(1)

    server.kill()
    server.port = sandbox.reserve_port()
    server.start()
    run = umbel.submit(fab)
    umbel.wait(run)
    assert f'"asked": ["{first_id}"]' in umbel.logs(run)
    assert "ending the SuperNode" not in node.stderr

    server.stop()
    for path in server.dir.glob("umbel.*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    server.start()
    umbel.wait(umbel.submit(fab))
    assert [record["name"] for record in umbel.nodes().values()] == ["follower"]
    assert "no longer accepts this node" in node.stderr


@pytest.mark.slow
def test_it_takes_the_commands_own_address_and_admits_no_other_supernode(sandbox, release):
    server = Server(sandbox, release).start()
    umbel = Umbel(sandbox, server.dir)
    # By its full path, with its environment missing from PATH.
    command = [release.bin / "flower-supernode", "--superlink", server.address, "--insecure"]
    node = start_supervisor(sandbox, None, "own", command=command)
    ids = umbel.wait_for_ready_nodes(1)

    (child,) = node.descendants("flower-supernode")
    relay = re.search(r"--superlink (\S+)", " ".join(child.cmdline()))[1]
    stranger = start_supernode(sandbox, release, relay, 1, 2)
    node.wait_for_output("serves only the SuperNode that `umbel node` started")
    stranger.kill_tree()
    assert list(umbel.nodes("--all")) == ids
    assert "ending the SuperNode" not in node.stderr


@pytest.mark.parametrize(
    ("words", "status", "complaint"),
    [
        ("--server 127.0.0.1:1 --root-certificates absent.pem -- true", Exit.USAGE, "absent.pem"),
        ("--root-certificates ca.pem -- true --superlink a:1 --insecure", Exit.USAGE, "disagree"),
        ("--server nowhere --insecure -- true", Exit.USAGE, "not a HOST:PORT"),
        ("--server 127.0.0.1:1 --insecure -- true --superlink 127.0.0.1:2", Exit.USAGE, "disagree"),
        ("--name 42 -- true", Exit.USAGE, "not all digits"),
        ("--label gpu -- true", Exit.USAGE, "KEY=VALUE"),
        ("-- true --root-certificates ca.pem", Exit.USAGE, "to `umbel node`, before the --"),
        ("--name a -- no-such-program", Exit.FAILED, "cannot start no-such-program"),
        ("--name a -- true", Exit.FAILED, "is not flower-supernode"),
    ],
)
def test_a_command_that_cannot_work_is_refused(sandbox, words, status, complaint):
    assert complaint in sandbox.run("node", [UMBEL, "node", *words.split()]).expect(status).stderr


def test_it_gives_up_on_a_supernode_that_never_gets_going(sandbox):
    script = 'case "$*" in *--help*) echo --superlink;; *) exit 7;; esac'
    flags = ("--server", f"127.0.0.1:{sandbox.reserve_port()}", "--insecure")
    node = start_supervisor(sandbox, None, "a", *flags, command=["sh", "-c", script, "sh"])
    assert re.search("giving up.*exited with status 7", node.expect(Exit.FAILED).stderr)
