"""Under a SuperExec, Umbel sees only messages. The test plays the ServerApp and the nodes."""

import re

import pytest

from campaigns.played import Site, metrics
from harness import Exit, wait_until
from harness.wire import WireNode
from security.credentials import KeyFiles

LENIENT = "[policy]\nrequire-all-nodes = false"


@pytest.fixture
def site(sandbox):
    return Site(sandbox)


def result(site, app):
    app.finish()
    (row,) = site.lab.campaign("run", "--format", "json").expect(0).json()
    return row


def test_the_mean_is_marked_and_leaves_out_replies_that_the_app_never_collected(site):
    site.submit("")
    app, (first, second) = site.app(1), site.nodes
    site.exchange(app, first, metrics(loss=1.0), group_id="1")
    site.exchange(app, second, metrics(loss=9.0), group_id="1", collect=False)
    row = result(site, app)
    assert (row["metrics"], row["umbel_means"]) == ({"train.loss": 1.0}, ["train.loss"])
    table = site.lab.campaign("results").expect(0)
    assert re.search(r" 1(\.0+)?\*", table.stdout)
    assert "Umbel's mean" in table.stderr
    assert [reply["collected"] for reply in site.umbel.json("metrics", app.run)] == [True, False]


def test_nodes_that_are_asked_one_after_another_make_one_round(site):
    site.submit("")
    app = site.app(1)
    for node, loss in zip(site.nodes * 2, (9.0, 7.0, 1.0, 2.0), strict=True):
        site.exchange(app, node, metrics(loss=loss))
    row = result(site, app)
    assert (row["metrics"], row["round"]) == ({"train.loss": 1.5}, 2)
    rounds = site.umbel.json("why", app.run)["rounds"]
    assert [(it["round"], len(it["participants"])) for it in rounds] == [(1, 2), (2, 2)]


def test_results_come_from_the_last_training(site):
    site.submit("")
    app = site.app(1)
    for group, loss in [("1", 9.0), ("2", 8.0), ("1", 3.0), ("2", 2.0)]:
        site.exchange(app, site.nodes[0], metrics(loss=loss), group_id=group)
    assert result(site, app)["metrics"] == {"train.loss": 2.0}
    assert [reply["training"] for reply in site.umbel.json("metrics", app.run)] == [1, 1, 2, 2]
    assert [it["training"] for it in site.umbel.json("why", app.run)["rounds"]] == [1, 1, 2, 2]


def test_a_figure_from_an_earlier_round_says_so(site):
    site.submit("")
    app = site.app(1)
    site.exchange(app, site.nodes[0], metrics(loss=2.0, rare=7.0), group_id="1")
    site.exchange(app, site.nodes[0], metrics(loss=1.0), group_id="2")
    assert result(site, app)["rounds"] == {"train.loss": 2, "train.rare": 1}
    assert "(round 1)" in site.lab.campaign("results").expect(0).stdout
    assert "round.train.rare" in site.lab.campaign("results", "--format", "csv").stdout


def test_a_failed_runs_figures_are_no_result(site):
    site.submit("")
    app = site.app(1)
    site.exchange(app, site.nodes[0], metrics(loss=0.001))
    app.call("PushTaskOutput", sub_status="failed", details="its own fault")
    (row,) = site.lab.campaign("run", "--format", "json").expect(Exit.FAILED).json()
    assert (row["metrics"], row["round"]) == ({}, None)
    assert site.umbel.json("metrics", app.run)[0]["values"] == {"loss": 0.001}


def test_a_reply_that_the_app_waited_for_in_vain_makes_the_run_short(sandbox):
    site = Site(sandbox, "--reply-hold", "0")
    site.submit("[policy]\nretries = 0")
    app = site.app(1)
    message = app.message_to(site.nodes[0].id, b"model")
    app.push(message)
    assert not app.pull(message.id).messages_list
    app.finish()
    (row,) = site.lab.campaign("run", "--format", "json").expect(Exit.FAILED).json()
    assert "stopped waiting" in row["details"]
    assert "`require-all-nodes = false`" in row["details"]


def test_messages_that_a_polling_app_leaves_open_do_not_count(site):
    site.submit("")
    app = site.app(1)
    messages = [app.message_to(node.id, b"model") for node in site.nodes]
    for message in messages:
        app.push(message)
    assert not app.pull(*(message.id for message in messages)).messages_list
    assert result(site, app)["details"] == ""


def test_a_named_node_that_has_just_left_is_missed_until_it_is_removed(site):
    gone = WireNode(site.connect())
    key = KeyFiles(site.sandbox, "gone", gone.key).public
    site.umbel.call("nodes", "add", key, "--name", "gpu-04").expect(0)
    gone.id = gone.call("ActivateNode", public_key=gone.public_key, heartbeat_interval=30).node_id
    gone.call("DeactivateNode", node_id=gone.id)

    site.submit(LENIENT)
    app = site.app(1)
    assert "it started without gpu-04" in result(site, app)["details"]
    assert site.umbel.runs()[str(app.run)]["absent"] == ["gpu-04"]
    assert "completed (1 absent)" in site.umbel.call("runs").expect(0).stdout

    site.submit("[sweep]\nseed = [0, 1]")
    waiting = str(site.lab.attempt(2))
    details = site.umbel.runs()[waiting]["details"]
    assert "gpu-04" in details
    assert "umbel nodes remove" in details
    assert not app.wire.call("Runtime/AcquireTask", supported_task_types=["flwr-serverapp"]).token
    site.umbel.call("nodes", "remove", "gpu-04").expect(0)
    site.app(2).finish()
    wait_until(lambda: site.lab.status()["status"] == "completed", "the campaign")
    assert site.umbel.runs()[waiting]["absent"] == []


def test_a_sum_of_examples_is_not_called_a_mean(site):
    site.submit("")
    app = site.app(1)
    for node in site.nodes:
        site.exchange(app, node, metrics(**{"num-examples": 20.0}), group_id="1")
    row = result(site, app)
    assert (row["umbel_means"], row["umbel_sums"]) == ([], ["train.num-examples"])
    table = site.lab.campaign("results").expect(0)
    assert re.search(r" 40(\.0+)? \(sum\)", table.stdout)
    assert "mean" not in table.stderr


def test_a_reply_with_a_key_for_each_class_keeps_its_accuracy(site):
    site.submit("")
    app = site.app(1)
    by_class = {f"c{number}": 0.5 for number in range(1000)}
    site.exchange(app, site.nodes[0], metrics(**by_class, top_accuracy=0.9))
    row = result(site, app)
    assert row["metrics"]["train.top_accuracy"] == 0.9
    assert "a reply's metric c999 was left out" in row["details"]


@pytest.mark.parametrize("lost", [{"scores": [0.5] * 6000}, {"k" * 201: 0.5}], ids=["list", "key"])
def test_a_metric_that_a_reply_has_no_room_for_is_named(site, lost):
    site.submit("")
    app = site.app(1)
    record = {
        key: {"double_list": {"vals": it}} if isinstance(it, list) else {"double": it}
        for key, it in lost.items()
    }
    site.exchange(app, site.nodes[0], {"metrics": ("MetricRecord", record)})
    assert f"a reply's metric {next(iter(lost))[:6]}" in result(site, app)["details"]
