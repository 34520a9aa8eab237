"""Real apps on stock SuperNodes: Umbel's figures are theirs, and its verdicts are true."""

import re

import pytest

from harness import Exit, Server, Umbel
from results.printed import CLASSIC, MEASURED, assert_exact, assert_final_model, run_campaign

KEYS = ["z.weight", "file", "a/bias"]


def campaign(cluster, app, name, body="", expected=0):
    fab = cluster.flwr.build(app)
    return run_campaign(cluster.sandbox, cluster.umbel, fab, name, body, expected)


def outputs(cluster, row):
    return cluster.server.dir / "outputs" / row["run"]


def test_a_strategys_own_weights_and_central_evaluation(cluster):
    row = campaign(cluster, MEASURED, "weighted")
    figures = assert_exact(cluster.umbel, "weighted", row)
    assert {r for _, r, name in figures if name == "server.accuracy"} == {0, 1, 2}
    assert (row["round"], row["details"]) == (2, "")
    assert {"train.loss", "evaluate.loss"}.isdisjoint(row["umbel_means"])
    log = cluster.umbel.logs(row["run"])
    assert_final_model(outputs(cluster, row) / "umbel_final_model.npz", log, KEYS)


def test_two_trainings_of_a_subclassed_strategy_stay_apart(cluster):
    row = campaign(cluster, MEASURED, "twice", '[config]\nway = "twice"')
    figures = assert_exact(cluster.umbel, "twice", row)
    assert figures[1, 1, "train.loss"] > 100 * row["metrics"]["train.loss"]
    # Only the first training had a central evaluation.
    assert (row["round"], "server.accuracy" in row["metrics"]) == (1, False)
    replies = [reply for reply in cluster.umbel.json("metrics", row["run"]) if reply["node"]]
    assert [(r["training"], r["round"]) for r in replies[::2]] == [(1, 1), (1, 2), (2, 1)]

    folder, log = outputs(cluster, row), cluster.umbel.logs(row["run"])
    assert (folder / "umbel_final_model.npz").read_text() == "the app's own"
    assert_final_model(folder / "umbel_final_model_2.npz", log, KEYS)

    report = cluster.sandbox.path / "twice.html"
    cluster.umbel.call("campaign", "report", "twice", "--output", report).expect(0)
    assert "server.accuracy (training 1)" in report.read_text()


def test_two_trainings_inside_one_start_stay_apart(cluster):
    row = campaign(cluster, MEASURED, "nested", '[config]\nway = "nested"')
    assert_exact(cluster.umbel, "nested", row)
    assert (row["round"], row["details"]) == (1, "")


def test_a_server_fn_app(cluster):
    row = campaign(cluster, CLASSIC, "classic")
    names = {name for _, _, name in assert_exact(cluster.umbel, "classic", row)}
    assert names == {
        "train.loss",
        "evaluate.loss",
        "evaluate.hits",
        "server.loss",
        "server.accuracy",
    }
    model = outputs(cluster, row) / "umbel_final_model.npz"
    assert_final_model(model, cluster.umbel.logs(row["run"]), [str(n) for n in range(11)])


def test_a_loop_by_hand_that_asks_one_node_after_another(cluster):
    row = campaign(cluster, MEASURED, "by-hand", '[config]\nway = "by_hand"')
    assert_exact(cluster.umbel, "by-hand", row)
    replies = re.findall(r"reply (\d) (\S+)", cluster.umbel.logs(row["run"]))
    assert row["metrics"]["train.loss"] == sum(int(n) * float(loss) for n, loss in replies) / 4
    assert "train.loss" in row["umbel_means"]
    assert "line 3 of metrics.jsonl was left out" in row["details"]


@pytest.fixture
def stuck(cluster, sandbox):
    """For the run config of an app whose second node does not answer."""
    path = sandbox.path / "stuck"
    path.touch()
    yield path
    path.unlink()
    cluster.umbel.wait_for_ready_nodes(2)


def test_messages_that_an_asynchronous_app_leaves_open_do_not_count(cluster, stuck):
    run = cluster.umbel.wait(cluster.submit(MEASURED, way="asynchronous", stuck=stuck))
    assert run["short"] is None


def test_a_straggler_makes_a_run_short(cluster, stuck):
    run = cluster.umbel.wait(cluster.submit(MEASURED, way="impatient", stuck=stuck))
    assert "the ServerApp stopped waiting for" in run["short"]


def test_a_straggler_fails_a_campaigns_run(cluster, stuck):
    body = f'[config]\nway = "impatient"\nstuck = "{stuck}"\n[policy]\nretries = 0'
    row = campaign(cluster, MEASURED, "impatient", body, Exit.FAILED)
    assert (row["status"], row["metrics"]) == ("failed", {})
    assert "`require-all-nodes = false`" in row["details"]


def test_errors_show_and_a_run_without_a_usable_reply_fails(cluster):
    some = cluster.umbel.wait(cluster.submit(MEASURED, way="once", failing=1))
    assert some["error_replies"] == 1
    assert "this node has no data" in some["client_error"]
    assert "completed (1 error)" in cluster.umbel.call("runs").expect(0).stdout

    fab = cluster.flwr.build(MEASURED)
    waited = cluster.umbel.call("run", fab, "--wait", "--run-config", 'way="once" failing=2')
    assert re.search("no reply was usable.*this node has no data", waited.expect(1).stderr, re.S)
    run = cluster.umbel.wait(next(iter(cluster.umbel.runs())), Exit.FAILED)
    assert (run["error_replies"], run["blame"]) == (2, "app")


@pytest.mark.slow
@pytest.mark.parametrize("with_ray", ["1.28.0", "1.42.0"], indirect=True)
def test_a_simulation(sandbox, with_ray):
    server = Server(sandbox, with_ray, "--engine=ray").start()
    umbel = Umbel(sandbox, server.dir, with_ray)
    simulated = "[simulation]\nnum-supernodes = 2\nclient-resources-num-cpus = 1\n"
    for name, app, keys in [("new", MEASURED, KEYS), ("old", CLASSIC, list(map(str, range(11))))]:
        row = run_campaign(sandbox, umbel, app, name, simulated)
        assert_exact(umbel, name, row)
        model = server.dir / "outputs" / row["run"] / "umbel_final_model.npz"
        assert_final_model(model, umbel.logs(row["run"]), keys)

    raising = ["--run-config", 'way="once" failing=2']
    waited = umbel.call("run", MEASURED, "--simulate", 2, "--wait", *raising)
    assert "no reply was usable" in waited.expect(Exit.FAILED).stderr
