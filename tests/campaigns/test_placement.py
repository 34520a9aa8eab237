"""Placement and federations, through stock `flwr` and `umbel run`."""

import pytest

from campaigns.lab import PLAYED, Lab
from harness import RELEASES, Exit, Flwr, Server, Umbel
from harness.wire import Refused, Wire, WireApp, WireControl, WireNode

OLD, NEW = RELEASES


@pytest.fixture
def server(sandbox):
    return Server(sandbox, None, *PLAYED).start()


def test_stock_flwr_run_takes_the_placement_from_pyproject(sandbox, server, release):
    def connect():
        return Wire(sandbox, release, server.address)

    umbel, lab = Umbel(sandbox, server.dir), Lab(sandbox, release)
    with (lab.path / "pyproject.toml").open("a") as project:
        project.write('[tool.umbel.placement]\nlabels = { site = "a" }\n')
    outsider = WireNode(connect()).join()
    run = Flwr(sandbox, release, server.address).submit(lab.path)
    server.kill()
    server.start()
    assert umbel.runs()[run]["details"].endswith("0 of 1 ready; no node has the labels site=a")

    outsider.wire = connect()
    outsider.heartbeat()
    member = WireNode(connect()).join()
    umbel.call("nodes", "label", member.id, "site=a").expect(0)
    app = WireApp(connect(), int(run))
    assert app.nodes() == [member.id]
    message = app.message_to(outsider.id, b"model")
    app.push(message)
    envelope, _ = app.receive(message.id)
    assert "outside the run's placement" in envelope.error.reason


def test_umbel_run_fails_when_its_nodes_do_not_come(sandbox, server):
    lab = Lab(sandbox, state=server.dir)
    words = ["run", "app.fab", "--wait", "--nodes", "gpu-05", "--wait-for-nodes", "1s"]
    failed = lab.start(*words).expect(Exit.FAILED)
    assert "did not come within 1 s: 0 of 1 ready; gpu-05 never seen" in failed.stderr

    for tail, complaint in [
        ("[tool.umbel.placement]\nmin_nodes = 2", "unknown field `min_nodes`"),
        ("[tool.umbel.placment]\nmin-nodes = 2", "unknown field `placment`"),
        ('[tool.umbel.placement]\nfederation = "south"', "no federation `south`"),
    ]:
        lab.pack(tail)
        assert complaint in lab.start("run", "app.fab").expect(Exit.USAGE).stderr


@pytest.mark.full
def test_runs_on_two_federations_go_side_by_side(sandbox, server):
    def connect():
        return Wire(sandbox, NEW, server.address)

    def federation(*words):
        command = ["flwr", "federation", *words, "under-test", "--format", "json"]
        stdout = sandbox.run("flwr", command, release=NEW).json()
        assert stdout.get("success", True), stdout
        return stdout

    flwr, control = Flwr(sandbox, NEW, server.address), WireControl(connect())
    north, south = (WireNode(connect()).join() for _ in range(2))
    assert federation("create", "north")["federation-id"] == "@none/north"
    control.call("CreateFederation", federation_name="south")
    for node in (north, south):
        federation("add-supernode", node.id, "@none/north")
    federation("remove-supernode", south.id, "@none/north")
    waiting = control.start_run(federation="@none/south")

    answer = flwr.run(Lab(sandbox, NEW).path, "--federation", "@none/north", "--format", "json")
    assert answer.json()["federation-id"] == "@none/north"
    first = WireApp(connect(), int(answer.json()["run-id"]))
    control.call("AddNodeToFederation", federation_name="south", node_id=south.id)
    second = WireApp(connect(), waiting)
    assert (first.nodes(), second.nodes()) == ([north.id], [south.id])

    shown = federation("list", "--federation", "@none/north")["federation"]
    assert [node["node_id"] for node in shown["nodes"]] == [str(north.id)]
    assert [run["run_id"] for run in shown["runs"]] == [str(first.run)]
    federation("archive", "@none/north")
    listed = [(each["id"], each["archived"]) for each in federation("list")["federations"]]
    assert listed == [("@none/default", False), ("@none/north", True), ("@none/south", False)]
    with pytest.raises(Refused, match="is archived"):
        control.start_run(federation="@none/north")
    with pytest.raises(Refused, match="already"):
        control.call("CreateFederation", federation_name="south")
