"""A campaign on a server that stays. The test plays the ServerApps and the nodes."""

import csv
import io
import math
import sys

import pytest

from campaigns.lab import Lab
from campaigns.played import Site, metrics
from harness import RELEASES, UMBEL, Exit

OLD, NEW = RELEASES


@pytest.fixture
def site(sandbox):
    return Site(sandbox)


def test_a_campaign_outlives_its_server_and_gives_a_results_table(sandbox, database_flags):
    site = Site(sandbox, *database_flags)
    site.lab.write('[sweep]\nnote = ["=cmd()", "b"]')
    follower = site.lab.start("campaign", "run", "mia.toml", "--format", "csv")
    follower.wait_for_output("run 1 .* starts")
    app, (first, second) = site.app(1), site.nodes
    same = metrics(loss=9.0, **{"num-examples": 1.0})
    site.exchange(app, first, same, group_id="1")
    site.crash()
    app.wire = site.connect()
    # The server has these objects already, so they are not uploaded again.
    site.exchange(app, second, same, group_id="1")
    site.exchange(app, first, metrics(loss=1.0, **{"num-examples": 1.0}), group_id="2")
    site.exchange(app, second, metrics(loss=5.0, **{"num-examples": 3.0}), group_id="2")
    app.finish()
    app = site.app(2)
    site.exchange(app, first, metrics(loss=math.nan))
    app.finish()

    rows = list(csv.DictReader(io.StringIO(follower.expect(0).stdout)))
    shown = [(row["note"], row["train.loss"], row["nodes"], row["status"]) for row in rows]
    assert shown == [("'=cmd()", "4.0", "2", "completed"), ("b", "NaN", "2", "completed")]
    site.server.stop()
    replies = site.umbel.json("metrics", rows[0]["run"], *database_flags)
    assert [(r["round"], int(r["node"]), r["values"]["loss"]) for r in replies] == [
        (1, first.id, 9),
        (1, second.id, 9),
        (2, first.id, 1),
        (2, second.id, 5),
    ]


def test_metrics_of_the_older_strategy_api_and_of_several_records_are_kept(site):
    site.submit("")
    app = site.app(1)
    records = {
        "evaluateres.loss": ("MetricRecord", {"loss": {"double": 0.5}}),
        "evaluateres.metrics": (
            "ConfigRecord",
            {"hits": {"sint64": -3}, "loss": {"double": 0.25}, "by": {"string": "x"}},
        ),
        "other": ("MetricRecord", {"loss": {"uint64": 2}, "curve": {"sint_list": {"vals": [1]}}}),
        "secrets": ("ConfigRecord", {"share": {"uint64": 1}}),
    }
    site.exchange(app, site.nodes[0], records)
    (reply,) = site.umbel.json("metrics", app.run)
    assert reply["values"] == {"loss": 0.5, "metrics.loss": 0.25, "other.loss": 2, "hits": -3}
    assert reply["lists"] == {"curve": {"values": [1]}}


def test_no_record_metrics_keeps_none(sandbox):
    site = Site(sandbox, "--no-record-metrics")
    site.submit("")
    app = site.app(1)
    site.exchange(app, site.nodes[0], metrics(loss=1.0))
    assert site.umbel.json("metrics", app.run) == []


def test_a_run_that_loses_a_node_is_retried_and_waits_for_as_many_as_it_had(site):
    site.submit("")
    app = site.app(1)
    lost = site.nodes[1]
    lost.call("DeactivateNode", node_id=lost.id)
    retry = str(site.lab.attempt(1, 2))
    runs = site.umbel.runs()
    assert runs[str(app.run)]["details"].startswith(f"require-all-nodes: node {lost.id}")
    assert runs[retry]["details"].endswith(f"1 of 2 ready; {lost.id} offline")
    lost.heartbeat()
    site.app(1, 2).finish()
    site.lab.campaign("run").expect(0)


def test_pause_cancel_resume_retry_and_forget(site):
    lab = site.lab
    site.submit("[sweep]\nseed = [1, 2, 3]")
    app = site.app(1)
    lab.campaign("pause").expect(0)
    app.call("PushTaskOutput", sub_status="failed", details="its own fault")
    follower = lab.start("campaign", "logs", "mia", 1, "--follow")
    assert "its own fault" in follower.expect(0).stdout
    assert site.statuses()[1:] == [("queued", 0)] * 2

    follower = lab.start("campaign", "run", "mia.toml")
    app = site.app(2)
    assert "cancel it first" in lab.campaign("forget").expect(Exit.USAGE).stderr
    lab.campaign("cancel").expect(0)
    follower.expect(Exit.STOPPED)
    assert site.umbel.runs()[str(app.run)]["status"] == "stopped"
    assert site.statuses() == [("failed", 1), ("queued", 1), ("queued", 0)]

    lab.campaign("resume").expect(0)
    site.app(2, 2).finish()
    site.app(3).finish()
    lab.campaign("run").expect(Exit.FAILED)
    lab.campaign("retry").expect(0)
    site.app(1, 2).finish()
    lab.campaign("run").expect(0)
    lab.campaign("forget").expect(0)
    assert "no campaign `mia`" in lab.campaign("status").expect(Exit.USAGE).stderr


def test_a_changed_app_is_reported_and_mixed_in_only_on_request(site):
    lab = site.lab
    site.submit("[sweep]\nseed = [1]")
    site.app(1).finish()
    lab.campaign("run").expect(0)
    lab.pack(**{"task.py": "new"})
    lab.write("[sweep]\nseed = [1, 2]")
    assert "began, in task.py" in lab.campaign("run").expect(Exit.USAGE).stderr
    assert site.statuses() == [("completed", 1)]

    lab.campaign("run", "--detach", "--changed-app", "keep").expect(0)
    site.app(2).finish()
    site.submit("[sweep]\nseed = [1, 2, 3]", "--changed-app", "mix")
    site.app(3).finish()
    assert "not all runs used the same app" in lab.campaign("run").expect(0).stderr
    first, kept, mixed = (row["fab_hash"] for row in lab.results())
    assert first == kept != mixed


def test_a_terminal_gets_a_bar_with_the_time_left(site):
    site.lab.write("[sweep]\nseed = [1, 2]")
    words = [UMBEL, "campaign", "run", site.lab.path / "mia.toml", "--dir", site.server.dir]
    on_terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])", *words]
    terminal = site.sandbox.start("terminal", on_terminal, env={"TERM": "xterm"})
    terminal.wait_for_output("0/2 running")
    site.app(1).finish()
    terminal.wait_for_output(r"█.* 1/2 running; about \d+ s left")


def test_a_dry_run_needs_no_server_and_a_mistake_names_its_line(sandbox):
    lab = Lab(sandbox)
    lab.write("[sweep]\nseed = [1, 2]")
    planned = lab.campaign("run", "lr=0.1,0.01", "--dry-run", "--format", "json").expect(0).json()
    assert [(c["seed"], c["lr"]) for c in planned] == [(1, 0.1), (1, 0.01), (2, 0.1), (2, 0.01)]
    assert "--local N or --slurm" in lab.campaign("run").expect(Exit.UNREACHABLE).stderr

    lab.write("[sweep]\nsede = [1, 2]")
    mistake = lab.campaign("run", "--dry-run").expect(Exit.USAGE).stderr
    assert "mia.toml, line 6: run config key `sede` is not in the app's" in mistake
    (lab.path / "mia.toml").write_text('app = "."\nname = "../up"')
    assert "line 2: a campaign's name" in lab.campaign("run").expect(Exit.USAGE).stderr
    assert not lab.state.exists()
