"""State that earlier releases wrote opens whole: as it lies, and by way of a backup."""

import pytest

from campaigns.lab import Lab
from harness import Exit, Server, Umbel
from harness.wire import Wire, WireApp, WireControl
from storage.make_fixture import MODEL, known_node
from storage.props import FIXTURES, pulled, unpack
from survival.props import HTTP_RELEASE

FORMATS = sorted(int(path.name.removeprefix("format-")) for path in FIXTURES.iterdir())


class ReturningApp(WireApp):
    def __init__(self, wire, run, token):
        self.wire, self.run, self.token = wire, run, token
        self._by_token, self.service = True, "Runtime"


def known_part(new, old):
    """A later release may add fields, also to a run inside another record."""
    return {
        key: known_part(new[key], it) if key == "run" and isinstance(it, dict) else new[key]
        for key, it in old.items()
    }


def assert_has(now, then):
    assert [known_part(new, old) for new, old in zip(now, then, strict=False)] == then


def assert_results(umbel, facts):
    """Format 4 showed no defaults in a row's config."""
    defaults = {"desk": "", "lr": 1.0, "note": ""}
    rows = umbel.json("campaign", "results", "mia")
    # Format 5 listed the sums of examples among the means.
    rows = [row | {"umbel_means": sorted(row["umbel_means"] + row["umbel_sums"])} for row in rows]
    assert_has(rows, [row | {"config": defaults | row["config"]} for row in facts["results"]])
    assert rows[0]["metrics"]["train.loss"] == 0.125
    assert "train.loss" in rows[0]["umbel_means"]


def assert_real_run(sandbox, umbel, real):
    run = real["run"]
    assert_has([umbel.json("show", run)], [real["show"]])
    assert_has(umbel.json("metrics", run), real["metrics"])
    assert {"accuracy": 0.5} in [row["values"] for row in real["metrics"]]
    printed = umbel.call("logs", run, "--node", "west").expect(0).stdout
    assert printed.count("trained on the node") == 2
    assert pulled(sandbox, umbel, run)["nodes/west/note.txt"] == b"of the node"


def assert_whole(sandbox, directory, database_flags, facts):
    server = Server(sandbox, None, "--isolation", "process", *database_flags)
    server.dir = directory
    server.start()
    umbel, wire = Umbel(sandbox, directory), Wire(sandbox, HTTP_RELEASE, server.address)

    runs = umbel.runs()
    # It tells what the run waits for now.
    del facts["runs"][str(facts["running"])]["details"]
    assert_has(runs.values(), list(facts["runs"].values()))
    for status in ("completed", "failed", "stopped", "running"):
        assert runs[str(facts[status])]["status"] == status
    assert runs[str(facts["failed"])]["details"] == "out of memory"
    assert "rate = 0.25" in runs[str(facts["completed"])]["config"]
    assert "round 3: accuracy 0.91 ✓\n" in umbel.logs(facts["completed"])
    assert_has(umbel.json("events", "--limit", "0"), facts["events"])
    (token,) = umbel.json("token", "list")
    assert_has([token], facts["tokens"])
    assert (token["uses_left"], token["labels"]) == (3, {"site": "south"})
    assert umbel.nodes()[str(facts["node"])]["labels"] == {"site": "north"}
    assert pulled(sandbox, umbel, facts["completed"]) == {"models/final.pt": MODEL}
    campaign = umbel.json("campaign", "status", "mia")
    assert (campaign["status"], campaign["name"]) == ("paused", "mia")
    assert [run["status"] for run in campaign["runs"]] == ["completed", "stopped", "queued"]
    assert_results(umbel, facts)
    # Format 4 stored nothing of what the runner reports.
    if "real" in facts:
        assert_real_run(sandbox, umbel, facts["real"])
    (reply,) = umbel.json("metrics", facts["attempt"])
    assert reply["values"] == {"loss": 0.125, "num-examples": 40}
    listing = WireControl(wire).call("ShowFederation", federation_name="north")
    assert [node.node_id for node in listing.federation.nodes] == [facts["node"]]

    # The run that was under way goes on, with the same node key and ServerApp token.
    app, node = ReturningApp(wire, facts["running"], facts["app_token"]), known_node(wire)
    node.id = facts["node"]
    assert MODEL[::-1] in b"".join(app.receive(facts["answered"])[1].values())
    assert MODEL in b"".join(node.receive()[1].values())
    fab_hash = runs[str(app.run)]["fab_hash"]
    fab = node.call("GetFab", node={"node_id": node.id}, run_id=app.run, hash_str=fab_hash).fab
    assert fab.content.startswith(b"PK")
    app.finish()
    assert umbel.wait(app.run)["short"] is None


@pytest.mark.parametrize("stored_format", FORMATS)
def test_it_opens(sandbox, database_flags, stored_format):
    folder, facts = unpack(sandbox, stored_format, database_flags)
    assert_whole(sandbox, folder / "state", database_flags, facts)


@pytest.mark.parametrize("stored_format", FORMATS)
def test_it_is_read_without_a_server_and_keeps_its_format(sandbox, stored_format):
    folder, facts = unpack(sandbox, stored_format, [])
    umbel = Umbel(sandbox, folder / "state")
    assert list(umbel.runs()) == list(facts["runs"])
    assert "round 3: accuracy 0.91 ✓\n" in umbel.logs(facts["completed"])
    assert_results(umbel, facts)
    assert umbel.json("backup", folder / "new.tar")["format"] == stored_format


@pytest.mark.parametrize("stored_format", FORMATS)
def test_its_backup_restores(sandbox, database_flags, stored_format):
    folder, facts = unpack(sandbox, stored_format, [])
    backup, target = folder / "backup.tar", sandbox.path / "restored"
    assert (
        Umbel(sandbox, target).json("restore", backup, *database_flags)["format"] == stored_format
    )
    assert_whole(sandbox, target, database_flags, facts)


@pytest.mark.parametrize("stored_format", FORMATS)
def test_its_campaign_goes_on_only_with_the_same_app(sandbox, stored_format):
    folder, facts = unpack(sandbox, stored_format, [])
    server = Server(sandbox, None, "--isolation", "process")
    server.dir = folder / "state"
    server.start()
    lab = Lab(sandbox, state=server.dir)
    (lab.path / "mia.toml").write_text('name = "mia"\napp = "app.fab"\n[sweep]\nseed = [1, 4]')
    lab.campaign("run", "--detach").expect(0)
    server.stop()
    server.start()
    rows = lab.results()
    assert [(row["config"]["seed"], row["listed"]) for row in rows] == [
        (1, True),
        (2, False),
        (4, True),
    ]
    assert (rows[0]["run"], rows[0]["metrics"]["train.loss"]) == (str(facts["attempt"]), 0.125)
    assert rows[0]["fingerprint"] == rows[2]["fingerprint"]
    lab.pack(**{"task.py": "new"})
    assert "in task.py" in lab.campaign("run").expect(Exit.USAGE).stderr
