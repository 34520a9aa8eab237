"""`seeds`, `--seed`, and sweeps over a simulation's size or within one run."""

import pytest

from harness import Exit, report_in, write_app
from simulation.test_one_command import simulate
from studies.bowl import CLIENT, SERVER, Bowl


def test_a_seed_gives_the_same_figures_in_a_campaign_alone_and_on_real_nodes(sandbox):
    bowl = Bowl(sandbox).write("seeds = 2")
    bowl.run()
    first, second = (row["metrics"]["server.loss"] for row in bowl.rows())
    assert first != second
    for where in ("--simulate=3", "--local=3"):
        run = bowl.json("run", bowl.app, where, "--seed=2")["id"]
        curve = bowl.json("metrics", run, "--curves", "--metric=server.loss")
        assert curve[-1]["value"] == second


@pytest.mark.parametrize("runner", ["warm", "fresh"])
def test_what_both_sides_draw_at_import_is_the_same_everywhere(sandbox, runner):
    split = "SPLIT = [np.random.random(), random.random(), np.random.default_rng().random()]\n"
    client = "client.query()(lambda it, _: answer(it, split=SPLIT, drawn=np.random.random()))"
    server = "server.main()(lambda grid, _: report(split=SPLIT, all=ask(grid) + ask(grid)))"
    app = write_app(sandbox, split + client, split + server)
    done = simulate(sandbox, app, 2, "--seed=5", f"--runner={runner}").expect(0)
    facts = report_in(done.stdout)
    assert [each["split"] for each in facts["all"]] == [facts["split"]] * 4
    assert len({each["drawn"] for each in facts["all"]}) == 4
    assert "warning" not in done.stderr


def test_a_run_that_cannot_be_seeded_is_refused(sandbox):
    refused = (bowl := Bowl(sandbox)).umbel(
        "run", bowl.app, "--local=1", "--seed=1", "--runner=stock"
    )
    assert "only Umbel's own runner can seed an app" in refused.expect(Exit.FAILED).stderr


def test_the_table_says_when_the_app_overrides_the_seeds(sandbox):
    client = CLIENT.replace("    noise =", "    noise = 0  #")
    client = client.replace("10 + own}", '10 + own, "took": time.time() % 1}')
    bowl = Bowl(sandbox, client, f"np.random.seed(0)\n{SERVER}").write("seeds = [7, 9]")
    bowl.run()
    table = bowl.umbel("campaign", "results", "c.toml", "--over=seed").expect(0)
    assert "the app overrides them" in table.stderr


def test_the_number_of_nodes_and_one_runs_key_can_be_swept(sandbox):
    bowl = Bowl(sandbox).write("""
        config.rounds = 1
        sweep.simulation.num-supernodes = [2, 5]
        [[runs]]
        bottom = 1.0
        [[runs]]
        bottom = 2.0
        sweep.lr = [0.1, 0.2]
    """)
    bowl.run()
    found = [(it["config"]["bottom"], it["config"]["lr"], it["nodes"]) for it in bowl.rows()]
    assert found == [(*own, nodes) for own in [(1, 0.5), (2, 0.1), (2, 0.2)] for nodes in (2, 5)]


SEARCH = '[search]\ntrials = 3\nobjective = "min:server.loss"\n'


@pytest.mark.parametrize(
    ("body", "line", "cause"),
    [
        ("seeds = 0", 3, "a count from 1"),
        ("seeds = [1, -2]", 3, "a seed is a whole number"),
        ("seeds = [1, 1]", 3, "twice"),
        ("\nsweep.simulation.num-supernodes = [0]", 4, "whole number from 1"),
        ("sweep.simulation.backend = ['a']", 3, "only `num-supernodes` and `devices`"),
        (f"{SEARCH}space.lr = 'loguniform(0, 1)'", 6, "LOW must be above 0"),
        (f"{SEARCH}space.rl = 'uniform(0, 1)'", 6, "rl"),
        (f"{SEARCH}space.lr = 'choice(1)'\nhalving = {{ first = 1, factor = 1 }}", 7, "2 or more"),
        (f"{SEARCH.replace('min:', '')}space.lr = 'choice(1)'", 5, "max:METRIC or min:METRIC"),
        (f"sweep.lr = [1.0]\n{SEARCH}space.lr = 'uniform(0, 1)'", 7, "also under [sweep]"),
    ],
)
def test_a_mistake_is_refused_with_its_line(sandbox, body, line, cause):
    refusal = Bowl(sandbox).write(body).umbel("campaign", "run", "c.toml", "--local=3")
    assert f"c.toml, line {line}: " in refusal.expect(Exit.USAGE).stderr
    assert cause in refusal.stderr
