"""A search with halving, compared with the same search without."""

import math
import statistics

import pytest

from harness import Exit, Sandbox
from studies.bowl import SERVER, Bowl

SEARCH = """
seeds = 2
config.rounds = 5
policy.concurrency = 2
[search]
trials = {trials}
objective = "min:server.loss"
space.lr = "uniform(0.1, 2)"
"""
HALVING = "halving = { first = 1, factor = 2 }"


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """The curves of four trials that were never paused, by `lr` and `seed`."""
    with Sandbox(tmp_path_factory.mktemp("full")) as sandbox:
        bowl = Bowl(sandbox).write(SEARCH.format(trials=4))
        bowl.run()
        yield bowl.curves("server.loss", "lr", "seed")


def last_rounds(full):
    """By `lr`, how far halving should let it come."""

    def score(lr, rung):
        values = [full[lr, seed][rung] for seed in (1, 2)]
        return math.inf if None in values else statistics.mean(values)

    alive, ends = sorted({lr for lr, _ in full}), {}
    for rung in (1, 2):
        alive.sort(key=lambda lr: score(lr, rung))
        ends |= dict.fromkeys(alive[len(alive) // 2 :], rung)
        alive = alive[: len(alive) // 2]
    return ends | dict.fromkeys(alive, 5)


def expect_halved(bowl, full):
    ends = last_rounds(full)
    assert bowl.curves("server.loss", "lr", "seed") == {
        (lr, seed): {at: value for at, value in curve.items() if at <= ends[lr]}
        for (lr, seed), curve in full.items()
    }
    statuses = {(row["config"]["lr"], row["status"]) for row in bowl.rows()}
    assert statuses == {(lr, "completed" if end == 5 else "pruned") for lr, end in ends.items()}
    return ends


@pytest.mark.xdist_group("search")
def test_a_promoted_run_equals_an_unbroken_one_and_costs_no_round_twice(sandbox, full):
    bowl = Bowl(sandbox).write(SEARCH.format(trials=4) + HALVING)
    assert "takes no checkpoints" not in bowl.run().stderr
    ends = expect_halved(bowl, full)
    assert bowl.rounds_trained == 2 * sum(ends.values())
    (pooled,) = bowl.rows("--over=seed")
    assert (ends[pooled["lr"]], pooled["n"]) == (5, 2)


@pytest.mark.xdist_group("search")
def test_an_interrupted_search_ends_alike(sandbox, full):
    bowl = Bowl(sandbox).write(SEARCH.format(trials=4) + HALVING)
    driver = bowl.start("campaign", "run", "c.toml", "--local=3")
    driver.wait_for(lambda: driver.stderr.count("paused") >= 3, "some runs to pause")
    driver.kill_tree()
    bowl.run()
    expect_halved(bowl, full)


@pytest.mark.xdist_group("search")
def test_without_checkpoints_it_says_so_and_runs_promoted_configs_again(sandbox, full):
    bowl = Bowl(sandbox).write(f"policy.resume = false\n{SEARCH.format(trials=4)}{HALVING}")
    assert "takes no checkpoints" in bowl.run().stderr
    expect_halved(bowl, full)
    assert bowl.rounds_trained == 2 * (4 * 1 + 2 * 2 + 5)


OWN_LOOP = """
import pickle

@server.main()
def main(grid, context):
    saved = Path(os.environ["UMBEL_CHECKPOINT_DIR"], "state")
    done, model = pickle.loads(saved.read_bytes()) if saved.exists() else (0, np.zeros(100))
    for number in range(done + 1, context.run_config["rounds"] + 1):
        content = RecordDict({"arrays": ArrayRecord([model])})
        message = Message(content, random.choice(grid.get_node_ids()), "train")
        (reply,) = grid.send_and_receive([message])
        model = reply.content["arrays"]["0"].numpy()
        with Path(os.environ["UMBEL_RUN_DIR"], "metrics.jsonl").open("a") as file:
            print(json.dumps({"round": number, "loss": ((model - 1) ** 2).mean()}), file=file)
        saved.write_bytes(pickle.dumps((number, model)))
"""


def test_an_app_that_saves_itself_starts_over_and_so_equals_an_unbroken_one(sandbox):
    bowl, search = (
        Bowl(sandbox, server=OWN_LOOP),
        SEARCH.format(trials=2).replace("= 2\nc", "= 1\nc"),
    )
    bowl.write(search, name="full").run(name="full")
    assert "takes no checkpoints" in bowl.write(search + HALVING).run().stderr
    full, halved = (bowl.curves("server.loss", "lr", name=name) for name in ("full", "c"))
    assert max(halved.values(), key=len) in full.values()


def test_configs_that_a_round_cannot_tell_apart_all_go_on(sandbox):
    late = SERVER.replace(
        "        return Metric", "        loss = loss if number > 1 else 1.0\n        return Metric"
    )
    bowl = Bowl(sandbox, server=late).write(
        SEARCH.format(trials=2).replace("seeds = 2", "") + HALVING
    )
    bowl.run()
    assert sorted(map(max, bowl.curves("server.loss", "lr").values())) == [2, 5]


def test_more_trials_begin_with_the_same_ones(sandbox):
    def drawn(trials):
        bowl = Bowl(sandbox).write(SEARCH.format(trials=trials).replace("seeds = 2", ""))
        listed = bowl.run("--dry-run").stdout
        return [line.split()[1] for line in listed.splitlines()[1:]]

    assert len(set(more := drawn(9))) == 9
    assert drawn(4) == more[:4]


def test_an_objective_that_no_run_has_fails_the_search_at_its_first_rung(sandbox):
    search = SEARCH.format(trials=2).replace("server.loss", "los").replace("seeds = 2", "")
    failed = Bowl(sandbox).write(search + HALVING).umbel("campaign", "run", "c.toml", "--local=3")
    assert "no run of its search has los by round 1" in failed.expect(Exit.FAILED).stderr
