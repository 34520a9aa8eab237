"""What cannot be resumed whole is said, and begins again."""

import pytest

from harness import RELEASES, Cluster, Exit, report_in, start_supernode, write_app
from resuming.props import (
    SLOWLY,
    TENACIOUS,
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
        step = {step}
        arrays = ArrayRecord([message.content["arrays"].to_numpy_ndarrays()[0] + step])
        metrics = MetricRecord({{"num-examples": 1}})
        return Message(RecordDict({{"arrays": arrays, "metrics": metrics}}), reply_to=message)
"""
SERVER = """
    from flwr.serverapp.strategy import FedAvg

    @server.main()
    def main(grid, context):
        first = os.environ["UMBEL_ATTEMPT"] == "1"
        afford_every_checkpoint()
        {before}

        def evaluate(number, arrays):
            time.sleep(0.1)
            {during}
            if number == 4 and first:
                os.kill(os.getpid(), 9)

        start = FedAvg(fraction_evaluate=0).start
        result = start(grid, ArrayRecord([np.zeros(1)]), 5, evaluate_fn=evaluate)
        report(model=result.arrays.to_numpy_ndarrays()[0].tolist(), wandb=os.getenv("WANDB_RUN_ID"))
"""


@pytest.fixture(scope="module", params=[OLD], ids=str)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def cluster(shared_sandbox, release):
    return Cluster(shared_sandbox, release, nodes=4)


@pytest.fixture(scope="module")
def expected(cluster):
    return unbroken(cluster)


def killed(cluster, before="", during="", step="1"):
    client, server = CLIENT.format(step=step), SERVER.format(before=before, during=during)
    app = write_app(cluster.sandbox, client, server)
    return cluster.umbel.wait(cluster.submit(app), Exit.FAILED)


def test_two_checkpoints_are_kept_and_a_damaged_one_gives_way_to_the_other(cluster, expected):
    run = interrupted(cluster, at=9)
    older, newer = checkpoints(cluster.server.dir, run)
    assert {path.stat().st_mode & 0o77 for path in (older, older.parent)} == {0}
    damage(newer)
    last = resumed(cluster.umbel, run)
    assert last["resumed"]["round"] == int(older.name.split("-")[1]) < run["checkpoint"]
    assert (last["resumed"]["messages_matched"], last["resumed"]["replies_matched"]) == (True, True)
    log = cluster.umbel.logs(last["id"])
    assert f"the checkpoint {newer.name} is damaged" in log
    assert f"resuming after round {last['resumed']['round']} of run {run['id']}" in log
    assert "matched the interrupted attempt's" in log
    assert outcome(cluster.umbel, last["id"]) == expected


@pytest.mark.parametrize(
    ("before", "during", "cause"),
    [
        ("steps = (n for n in range(99))", "next(steps)", "evaluate_fn.steps cannot be saved"),
        ("made = []", "made.append(n for n in made)", "evaluate_fn.made cannot be saved"),
        (
            "fixed = np.zeros(1); fixed.flags.writeable = False",
            "fixed.flags.writeable = True; fixed[0] += 1",
            "cannot be restored in place",
        ),
    ],
    ids=["generator", "made in a round", "read-only"],
)
def test_state_that_cannot_be_saved_is_named_at_once_and_again_later(
    cluster, before, during, cause
):
    run = killed(cluster, before, during)
    assert run["checkpoint"] is None
    assert cause in run["no_checkpoint"]
    last = resumed(cluster.umbel, run)
    assert last["started_over"] == run["no_checkpoint"]
    facts = report_in(cluster.umbel.logs(last["id"]))
    assert facts == {"model": [5], "wandb": f"umbel-{last['id']}"}


def test_a_resumed_run_continues_the_same_run_of_wandb(cluster):
    run = killed(cluster)
    last = resumed(cluster.umbel, run)
    assert report_in(cluster.umbel.logs(last["id"])) == {
        "model": [5],
        "wandb": f"umbel-{run['id']}",
    }


def test_a_loss_before_the_checkpoint_stays_with_the_run(cluster):
    step = (
        "1 / (message.content['config']['server-round'] + context.node_config['partition-id'] - 1)"
    )
    last = resumed(cluster.umbel, killed(cluster, step=step))
    assert last["resumed"]
    assert last["error_replies"] == 1
    assert "ZeroDivisionError" in last["client_error"]


def test_a_disk_that_takes_no_writes_costs_only_the_checkpoint(sandbox):
    (sandbox.dir("node-state/nodes") / "node-1.states").write_text("in the way")
    cluster = Cluster(sandbox, OLD, nodes=2)
    run = cluster.umbel.wait(cluster.submit(TENACIOUS, rounds=3, **SLOWLY))
    assert run["no_checkpoint"].startswith("node node-1 cannot store its context.state in ")
    assert (run["checkpoint"], run["short"]) == (None, None)


@pytest.mark.full
def test_a_stock_supernode_counts_only_for_an_app_that_is_declared_stateless(sandbox):
    cluster = Cluster(sandbox, OLD, nodes=1)
    start_supernode(sandbox, OLD, cluster.server.address, 1, 2)
    cluster.umbel.wait_for_ready_nodes(2)
    assert "is Flower's own SuperNode" in killed(cluster)["no_checkpoint"]

    server = SERVER.format(before="", during="")
    app = write_app(sandbox, CLIENT.format(step=1), server, tail="[tool.umbel]\nstateless = true\n")
    last = resumed(cluster.umbel, cluster.umbel.wait(cluster.submit(app), Exit.FAILED))
    assert last["resumed"]["messages_matched"]
    assert report_in(cluster.umbel.logs(last["id"]))["model"] == [5]


OWN_LOOP = """
    @server.main()
    def main(grid, context):
        saved = Path(os.environ["UMBEL_CHECKPOINT_DIR"]) / "round"
        attempt, done = int(os.environ["UMBEL_ATTEMPT"]), []
        for number in range(int(saved.read_text()) + 1 if saved.exists() else 1, 5):
            content = RecordDict({"arrays": ArrayRecord([np.zeros(1)])})
            nodes, group = grid.get_node_ids(), str(number)
            grid.send_and_receive([Message(content, n, "train", group_id=group) for n in nodes])
            if (attempt, number) == (1, 3):
                os.kill(os.getpid(), 9)
            done.append(number)
            with (Path(os.environ["UMBEL_RUN_DIR"]) / "metrics.jsonl").open("a") as file:
                print(json.dumps({"round": number, "accuracy": number / 10}), file=file)
            if context.run_config["saves"]:
                saved.write_text(str(number))
        report(attempt=attempt, done=done)
"""


@pytest.mark.parametrize(("saves", "done"), [(True, [3, 4]), (False, [1, 2, 3, 4])])
def test_an_app_with_its_own_loop_goes_on_from_what_it_has_saved(cluster, saves, done):
    app = write_app(cluster.sandbox, CLIENT.format(step=1), OWN_LOOP, config={"saves": saves})
    run = cluster.umbel.wait(cluster.submit(app), Exit.FAILED)
    assert ("a loop of its own" in (run["no_checkpoint"] or "")) != saves
    last = resumed(cluster.umbel, run)
    assert report_in(cluster.umbel.logs(last["id"])) == {"attempt": 2, "done": done}
    assert bool(last["started_over"]) != saves
    rows = [row for row in cluster.umbel.json("metrics", last["id"]) if row["type"] == "server"]
    assert [(row["training"], row["round"]) for row in rows] == [(1, n) for n in range(1, 5)]
