"""What a user does with one release of flwr, against Umbel."""

from harness import SEEDED, Cluster, Exit, Gate, model_digest
from seeded.model import expected_digest

STEPS = ("train", "ls", "log", "restart", "figures", "stop", "other commands")
# Who starts the ServerApp, and what calls the apps.
MODES = {
    "runner": ("subprocess", "fresh"),
    "subprocess": ("subprocess", "stock"),
    "process": ("process", "stock"),
}


def exercise(sandbox, release, mode):
    """Yield the name of each step once it has passed."""
    isolation, runner = MODES[mode]
    cluster = Cluster(sandbox, release, isolation=isolation, runner=runner)
    flwr, umbel, gate = cluster.flwr, cluster.umbel, Gate(sandbox)

    gate.hold(2, 0)
    run = flwr.submit(SEEDED, gate=gate.path)
    gate.wait_for(2, 0)
    yield "train"

    assert flwr.runs()[run]["status"] == "running"
    yield "ls"

    umbel.wait_for_log(run, "[ROUND 1/2]")
    assert "[ROUND 1/2]" in flwr.log(run).output
    yield "log"

    cluster.server.kill()
    cluster.server.start()
    gate.release(2, 0)
    umbel.wait(run)
    assert model_digest(umbel.logs(run)) == expected_digest()
    yield "restart"

    # They are whole although the server was killed. Only a launched ServerApp has its own figures.
    rows = [(row["round"], row["node"] is None) for row in umbel.json("metrics", run)]
    senders = [False, False, True] if isolation == "subprocess" else [False, False]
    assert rows == [(number, is_own) for number in (1, 2) for is_own in senders]
    assert (umbel.runs()[run]["short"], umbel.runs()[run]["details"]) == (None, "")
    yield "figures"

    gate = Gate(sandbox, "second-gate")
    gate.hold(1, 0)
    run = cluster.submit(SEEDED, gate=gate.path)
    gate.wait_for(1, 0)
    flwr.stop(run).expect(0)
    umbel.wait(run, Exit.STOPPED)
    yield "stop"

    check_other_commands(cluster, run)
    yield "other commands"


def check_other_commands(cluster, run):
    flwr, minor, nodes = cluster.flwr, cluster.release.minor, cluster.umbel.nodes()
    assert list(flwr.runs("--run-id", run)) == [run]
    if minor >= 22:
        assert "has no outputs" in flwr.pull(run).output
    if minor >= 23:
        listed = flwr.ask("supernode", "list", "--format", "json").json()["nodes"]
        assert {str(node["node-id"]): node["status"] for node in listed} == dict.fromkeys(
            nodes, "online"
        )
    if minor >= 24:
        assert "default" in flwr.ask("federation", "list").expect(0).output
