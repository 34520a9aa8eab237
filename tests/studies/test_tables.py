"""A paper's tables, compared with what is worked out here from the curves."""

import statistics

import numpy as np
import pytest

from harness import Sandbox
from studies.bowl import Bowl

pytestmark = pytest.mark.xdist_group("tables")
RESULTS = ["campaign", "results", "c.toml"]
SELECT = ["--over=seed", "--select=min:evaluate.loss", "--among=lr"]
# Of 100 doubles, as NumPy saves them.
MODEL_BYTES = 928


@pytest.fixture(scope="module")
def bowl(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("tables")) as sandbox:
        bowl = Bowl(sandbox).write("""
            seeds = 2
            policy.concurrency = 2
            sweep = { bottom = [1.0, 9.0], lr = [0.1, 0.9] }
        """)
        bowl.run()
        yield bowl


def mean(curves, bottom, lr, at):
    return statistics.mean(curves[bottom, lr, seed][at] for seed in (1, 2))


def test_the_winner_on_validation_is_reported_with_its_other_figures(bowl):
    tested = bowl.curves("server.accuracy", "bottom", "lr", "seed")
    table = bowl.umbel(*RESULTS, *SELECT, "--format=json").expect(0)
    assert [(it["bottom"], it["lr"], it["server.accuracy.mean"]) for it in table.json()] == [
        (bottom, 0.9, pytest.approx(mean(tested, bottom, 0.9, 3))) for bottom in (1, 9)
    ]
    assert "for bottom=9.0, the best lr is 0.9, the highest that was tried" in table.stderr


def test_columns_have_their_best_in_bold_and_can_be_from_any_round(bowl):
    losses = bowl.curves("server.loss", "bottom", "lr", "seed")
    flags = ["--over=seed", "--columns=bottom", "--at-round=1", "--metric=server.loss"]
    lines = bowl.umbel(*RESULTS, *flags, "--format=markdown").expect(0).stdout.splitlines()
    assert lines[0] == "| lr | n | bottom=1.0 server.loss | bottom=9.0 server.loss |"
    for line, lr, mark in zip(lines[2:], (0.1, 0.9), ("", "**"), strict=True):
        cells = [cell.partition(" ±")[0] for cell in line.split(" | ")[2:]]
        assert cells == [f"{mark}{mean(losses, bottom, lr, 1):.3f}" for bottom in (1, 9)]


def test_reach_adds_up_the_rounds_until_the_target(bowl):
    keys = "bottom", "lr", "seed"
    accuracies, seconds = (bowl.curves(it, *keys) for it in ("server.accuracy", "round.seconds"))
    table = bowl.umbel(*RESULTS, "--reach=server.accuracy=0.9", "--format=json").expect(0)
    for row in table.json():
        own = tuple(row["config"][key] for key in keys)
        first = next((at for at, value in accuracies[own].items() if value >= 0.9), None)
        assert row["metrics"].get("reach.rounds") == first
        if first:
            spent = sum(seconds[own][at] for at in range(1, first + 1))
            assert row["metrics"]["reach.seconds"] == pytest.approx(spent)
            # Each of three nodes gets the model twice, and returns it once.
            assert row["metrics"]["reach.bytes"] == first * 3 * 3 * MODEL_BYTES
    assert "4 of 8 completed runs never reached" in table.stderr


def test_costs_appear_only_when_asked_for(bowl):
    assert not any(name.startswith("round.") for name in bowl.rows()[0]["metrics"])
    asked = bowl.rows("--metric=round.bytes-sent", "--metric=round.bytes-received")[0]["metrics"]
    assert asked == {"round.bytes-sent": 6 * MODEL_BYTES, "round.bytes-received": 3 * MODEL_BYTES}


def test_per_node_describes_the_clients_own_figures(bowl):
    row = bowl.rows("--per-node", "--metric=evaluate.loss")[0]
    replies = [it for it in bowl.json("metrics", row["run"]) if it["node"] and it["round"] == 3]
    own = [it["values"]["loss"] for it in replies if it["type"] == "evaluate"]
    expected = {".worst": max(own), ".p10": np.percentile(own, 10), ".spread": np.std(own, ddof=1)}
    found = {ending: row["metrics"][f"evaluate.loss{ending}"] for ending in expected}
    assert found == pytest.approx(expected)


def test_real_nodes_have_costs_too_and_two_campaigns_share_a_table(bowl):
    bowl.write("config.rounds = 2", name="real", simulation="").run(name="real")
    (sent,) = bowl.curves("round.bytes-sent", name="real").values()
    assert list(sent) == [1, 2]
    assert all(6 * MODEL_BYTES < each < 6 * (MODEL_BYTES + 1500) for each in sent.values())
    rows = bowl.json(*RESULTS, "real.toml", "--over=seed")
    assert [(row["campaign"], row["n"]) for row in rows] == [("c", 2)] * 4 + [("real", 1)]
