"""An attempt that cannot go on from its checkpoint says why, and keeps the checkpoints."""

import csv
import json
import os
import shutil
import signal
import zipfile

import pytest

from harness import RELEASES, Cluster, Exit, Umbel, report_in, start_node, wait_until, write_app
from resuming.props import (
    TENACIOUS,
    Desk,
    checkpoints,
    damage,
    interrupted,
    outcome,
    resumed,
    unbroken,
)

OLD = RELEASES[0]
CLIENT = """
    @client.train()
    def train(message, context):
        arrays = ArrayRecord([message.content["arrays"].to_numpy_ndarrays()[0] + 1])
        metrics = MetricRecord({"num-examples": 1})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
"""
SERVER = """
    from flwr.serverapp.strategy import FedAvg

    @server.main()
    def main(grid, context):
        first = os.environ["UMBEL_ATTEMPT"] == "1"
        afford_every_checkpoint()
        print("hash", hash("text"))
        saved = Path(os.environ["UMBEL_CHECKPOINT_DIR"], "saved")
        if first and context.run_config["forgets"]:
            saved.touch()
        kept = [[]] if first or not context.run_config["forgets"] else []

        def evaluate(number, arrays):
            time.sleep(0.1)
            len(kept)
            Path(os.environ["UMBEL_RUN_DIR"], f"first-{first}").touch()
            if number == 4 and first:
                os.kill(os.getpid(), 9)

        start = FedAvg(fraction_evaluate=0).start
        result = start(grid, ArrayRecord([np.zeros(1)]), 5, evaluate_fn=evaluate)
        model = result.arrays.to_numpy_ndarrays()[0].tolist()
        report(model=model, nodes=len(list(grid.get_node_ids())), has_saved=saved.exists())
"""


@pytest.fixture(scope="module", params=[OLD], ids=str)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def cluster(shared_sandbox, release):
    return Cluster(shared_sandbox, release, nodes=4)


def app_of(cluster):
    return write_app(cluster.sandbox, CLIENT, SERVER, config={"forgets": False})


def killed(cluster, *flags):
    run = cluster.umbel.json("run", app_of(cluster), *flags)
    return cluster.umbel.wait(run["id"], Exit.FAILED)


def refused(cluster, run):
    """Return the cause. The person who typed the command must hear of it, without --wait."""
    folder = cluster.server.dir / "umbel.checkpoints" / run["id"]

    def saved():
        return {path: path.read_bytes() for path in folder.glob("[rf]*/*")}

    before = saved()
    command = cluster.umbel.call("resume", run["id"], "--format", "json").expect(Exit.FAILED)
    attempt = command.json()
    assert attempt["cannot_resume"] in attempt["details"]
    assert "--start-over" in command.stderr
    assert (attempt["status"], attempt["started_over"]) == ("failed", None)
    wait_until(lambda: not (cluster.server.dir / "apps" / attempt["id"]).exists(), "its end")
    assert saved() == before != {}
    return attempt["cannot_resume"]


def rewrite_headers(cluster, run, **fields):
    """Return what the files held before."""
    originals = {path: path.read_bytes() for path in checkpoints(cluster.server.dir, run)}
    for path in originals:
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        members["header.json"] = json.dumps(json.loads(members["header.json"]) | fields)
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    return originals


def facts(cluster, run):
    return report_in(cluster.umbel.logs(run["id"]))


def send_away(cluster, number):
    cluster.nodes[number].terminate()
    cluster.umbel.wait_for_ready_nodes(len(cluster.nodes) - 1)


def bring(cluster, number, count=3):
    return start_node(cluster.sandbox, OLD, cluster.server.address, number, count)


@pytest.mark.parametrize("harm", ["remove", "damage"])
def test_a_node_that_lacks_its_state_is_named(cluster, harm):
    run = interrupted(cluster)
    folders = sorted((cluster.sandbox.path / "node-state/nodes").glob(f"*.states/{run['id']}"))
    files = [path for path in folders[0].rglob("*") if path.is_file()]
    assert {path.stat().st_mode & 0o77 for path in [folders[0], *files]} == {0}
    for folder in folders:
        for path in list(folder.glob("[0-9]*/*")):
            shutil.rmtree(path.parent, True) if harm == "remove" else damage(path)
    cause = refused(cluster, run)
    assert cause.startswith("node node-")
    assert "cannot restore its context.state" in cause

    last = resumed(cluster.umbel, run, Exit.COMPLETED, "--start-over")
    assert (last["resumed"], last["started_over"]) == (None, "--start-over was given")
    assert last["details"] == "it started over, because --start-over was given"
    assert outcome(cluster.umbel, last["id"]) == unbroken(cluster)


def test_other_software_and_damage_are_refused_until_they_are_gone(cluster):
    run = killed(cluster)
    originals = rewrite_headers(cluster, run, software="flwr 0.1, Python 2.7")
    assert "the checkpoint is of flwr 0.1, Python 2.7, and this is flwr" in refused(cluster, run)
    for path, content in originals.items():
        path.write_bytes(content[:100])
    assert f"the checkpoint {path.name} is damaged" in refused(cluster, run)
    for path, content in originals.items():
        path.write_bytes(content)

    last = resumed(cluster.umbel, run)
    assert last["resumed"]["round"] == run["checkpoint"]
    assert facts(cluster, last)["model"] == [5]


@pytest.mark.parametrize("isolation", ["subprocess", "process"])
def test_an_app_that_does_not_make_its_objects_again_starts_over_only_when_told_to(
    sandbox, isolation
):
    cluster = Cluster(sandbox, OLD, isolation=isolation)
    run = killed(cluster, "-c", "forgets=true")
    assert "has not made the list evaluate_fn.kept[0] again" in refused(cluster, run)
    last = resumed(cluster.umbel, run, Exit.COMPLETED, "--start-over")
    assert last["resumed"] is None
    assert facts(cluster, last) == {"model": [5], "nodes": 2, "has_saved": False}
    assert not (cluster.server.dir / "outputs" / last["id"] / "first-True").exists()
    logs = [cluster.umbel.logs(each["id"]).splitlines() for each in (run, last)]
    assert len({line for log in logs for line in log if line.startswith("hash ")}) == 1


def test_a_checkpoint_of_rounds_in_which_every_client_failed_is_none(cluster):
    run = killed(cluster)
    rewrite_headers(
        cluster, run, losses=json.dumps({"error_replies": 8, "has_usable_reply": False})
    )
    last = resumed(cluster.umbel, run)
    assert last["started_over"] == "the last attempt got only errors from its nodes"
    assert (last["error_replies"], facts(cluster, last)["model"]) == (0, [5])


def test_only_a_run_that_was_cut_short_is_resumed(cluster):
    umbel, desk = cluster.umbel, Desk(cluster.sandbox, "server-3")
    fab = cluster.flwr.build(TENACIOUS)
    run = umbel.json("run", fab, "--no-resume", "-c", f'lead=2.0 desk="{desk.path}"')["id"]
    pid = desk.wait_for("server-3")
    assert "it has not ended" in umbel.call("resume", run).expect(Exit.USAGE).stderr
    assert not list(cluster.sandbox.path.rglob(f"*.states/{run}"))
    assert not (cluster.server.dir / "umbel.checkpoints" / run).exists()
    os.kill(pid, signal.SIGKILL)
    umbel.wait(run, Exit.FAILED)
    assert "--no-resume" in umbel.call("resume", run).expect(Exit.USAGE).stderr
    umbel.wait(run := cluster.submit(TENACIOUS, rounds=1))
    assert "it has completed" in umbel.call("resume", run).expect(Exit.USAGE).stderr


@pytest.mark.parametrize("flags", [[], ["--min-nodes", 3]], ids=["anywhere", "placed"])
def test_a_site_that_is_away_is_named_and_one_that_has_joined_is_left_out(sandbox, flags):
    cluster = Cluster(sandbox, OLD, nodes=3)
    run = killed(cluster, *flags)
    send_away(cluster, 2)
    assert "node-2" in refused(cluster, run)

    bring(cluster, 2), bring(cluster, 3)
    cluster.umbel.wait_for_ready_nodes(4)
    last = resumed(cluster.umbel, run)
    assert (last["resumed"]["round"], last["details"]) == (run["checkpoint"], "")
    assert facts(cluster, last) == {"model": [5], "nodes": 3, "has_saved": False}
    assert "leaving out node node-3" in cluster.umbel.logs(last["id"])
    assert f"resumed after round {run['checkpoint']}" in cluster.umbel.call("runs").stdout


def test_going_on_with_other_sites_is_a_choice_that_the_result_names(sandbox):
    cluster = Cluster(sandbox, OLD, nodes=3)
    run = killed(cluster, "--nodes", "node-0,node-1,node-2")
    send_away(cluster, 2)
    last = resumed(cluster.umbel, run, Exit.COMPLETED, "--with-other-nodes")
    assert last["other_nodes"].startswith("without node node-2 (")
    choice, repeated = last["details"].split("; ")
    assert choice == f"it was resumed with other nodes: {last['other_nodes']}"
    assert repeated.startswith("round 4 had to be done again, and other nodes took part")
    assert last["resumed"]["round"] == run["checkpoint"]
    assert facts(cluster, last) == {"model": [5], "nodes": 2, "has_saved": False}


def test_a_campaign_starts_over_after_a_refusal_and_says_why(cluster):
    file = cluster.sandbox.path / "forgetful.toml"
    lines = ['name = "forgetful"', f'app = "{app_of(cluster)}"', "[policy]", "retries = 1"]
    file.write_text("\n".join([*lines, "[config]", "forgets = true"]))
    (row,) = cluster.umbel.json("campaign", "run", file)
    assert (row["status"], len(row["attempts"]), row["resumed_after"]) == ("completed", 3, None)
    assert row["details"].startswith(f"it started over, because run {row['attempts'][1]} could not")
    assert "has not made the list" in row["details"]


def test_a_campaigns_run_is_left_to_its_campaign_whose_tables_show_where_it_was_resumed(sandbox):
    umbel, file = Umbel(sandbox, sandbox.path / "state", OLD), sandbox.path / "mia.toml"
    app = write_app(sandbox, CLIENT, SERVER, config={"forgets": False})
    file.write_text(f'name = "mia"\napp = "{app}"\n[policy]\nretries = 1')
    (row,) = umbel.json("campaign", "run", file, "--local", 2)
    said = umbel.call("resume", row["attempts"][0]).expect(Exit.USAGE).stderr
    assert "belongs to campaign mia" in said
    assert "`umbel campaign run`" in said

    (cells,) = csv.DictReader(
        umbel.call("campaign", "results", file, "--format", "csv").stdout.splitlines()
    )
    assert int(cells["resumed_after"]) == row["resumed_after"] > 0
    assert "resumed_after" in umbel.call("campaign", "results", file).stdout.lower()
    assert f"resumed after round {row['resumed_after']}" in umbel.call("wait", row["run"]).stdout
