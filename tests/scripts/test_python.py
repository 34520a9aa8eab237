"""`import umbel`: handles, and simulations in a real notebook."""

import json
import os
import re
from textwrap import dedent

import pytest

from harness import ROOT, UMBEL, Release, report_in
from scripts.samples import HEAD, step
from studies.bowl import Bowl

# Executes cells in a kernel, and prints what each has shown.
EXECUTE = """
import json, sys
import nbclient, nbformat

cells = [nbformat.v4.new_code_cell(source) for source in json.loads(sys.argv[1])]
notebook = nbformat.v4.new_notebook(cells=cells)
nbclient.NotebookClient(notebook, allow_errors=True).execute()
shown = [[it.get("text") or it.get("ename", "") for it in cell.outputs] for cell in cells]
print(json.dumps(list(map("".join, shown))))
"""


@pytest.fixture(scope="module")
def lab():
    return Release("1.42.0+ipykernel+nbclient+optuna+pandas").installed()


def python(sandbox, lab, code, *words, cwd=None):
    env = {"PYTHONPATH": str(ROOT / "python"), "PATH": f"{lab.bin}:{UMBEL.parent}:{os.defpath}"}
    env["HOME"] = str(sandbox.dir("home"))
    command = [lab.bin / "python", "-c", dedent(code), *words]
    return sandbox.run("python", command, env=env, cwd=cwd).expect(0).stdout


def test_a_notebook_simulates_is_interrupted_and_simulates_again(sandbox, lab):
    cells = [
        HEAD + "import psutil, umbel.simulation\nfl.simulation = umbel.simulation",
        "report(losses=simulate(load(3)))",
        """
            kernel = os.getpid()
            def interrupt(self, parameters, config):
                self.own or os.kill(kernel, 2)
                time.sleep(600)
            fit, Client.fit = Client.fit, interrupt
            simulate(load(3))
        """,
        "report(children=len(psutil.Process().children(recursive=True)))",
        """
            Client.fit, models = fit, []
            strategy = fl.server.strategy.FedAvg(
                evaluate_fn=lambda number, arrays, config: models.append(arrays[0][0]))
            server = fl.server.ServerApp(strategy=strategy, config=fl.server.ServerConfig(1))
            client = fl.client.ClientApp(client_fn=clients(load(4)))
            umbel.simulation.run_simulation(server, client, num_supernodes=4)
            report(models=models)
        """,
        "simulate(load(1))",
    ]
    shown = json.loads(python(sandbox, lab, EXECUTE, json.dumps(list(map(dedent, cells)))))
    assert report_in(shown[1]) == {"losses": pytest.approx([step(3), 2 * step(3)])}, shown
    assert re.search(r"[█░]{20} \d/\d", shown[1])
    assert shown[2].endswith("KeyboardInterrupt")
    assert report_in(shown[3]) == {"children": 0}
    assert report_in(shown[4]) == {"models": pytest.approx([0, step(4)])}
    assert shown[5].endswith("ValueError")


def test_a_runs_handle_has_its_figures_its_model_and_typed_errors(sandbox, lab):
    code = """
        import sys, umbel

        def error_of(call):
            try:
                call()
            except umbel.UmbelError as error:
                return type(error)

        app = sys.argv[1]
        run = umbel.run(app, config={"lr": 0.25, "rounds": 2}, simulate=3, seed=1).wait()
        (model,) = run.model().values()
        assert run.status == "completed" and "ROUND 2/2" in run.logs()
        assert run.results().loc["server.loss", "value"] == ((model - 1) ** 2).mean()
        assert list(run.metrics("round.bytes-sent")["round"]) == [1, 2]
        assert run.node_metrics().query("type == 'evaluate'")["node"].str[0].eq("v").sum() == 6

        assert error_of(lambda: umbel.run(app, config={"rl": 1}, simulate=3)) is umbel.UsageError
        assert error_of(umbel.run(app, config={"rounds": 0.5}, simulate=3).wait) is umbel.RunFailed
        long = umbel.run(app, config={"rounds": 10**6}, simulate=3)
        assert error_of(lambda: long.wait(0.1)) is umbel.WaitTimedOut
        long.stop()
        assert error_of(long.wait) is umbel.RunStopped
        print("done")
    """
    assert python(sandbox, lab, code, Bowl(sandbox).app) == "done\n"


def test_a_campaign_from_a_dict_takes_further_configs(sandbox, lab):
    code = """
        import sys, umbel

        plan = {"name": "c", "app": sys.argv[1], "seeds": 2, "simulation": {"num-supernodes": 3}}
        campaign = umbel.campaign(plan, local=3, start=False)
        campaign.add([{"lr": 0.1}]).wait()
        table = campaign.add([{"lr": 0.9}]).wait().results(over="seed")
        assert campaign.status == "completed"
        assert table[["lr", "n"]].values.tolist() == [[0.1, 2], [0.9, 2]]
        (model,) = campaign.model(3).values()
        assert campaign.results()["server.loss"][2] == ((model - 1) ** 2).mean()
        print("done")
    """
    assert python(sandbox, lab, code, Bowl(sandbox).app) == "done\n"


def test_the_manuals_optuna_example_finds_its_best_mean(sandbox, lab):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/search.md").read_text(), re.S)[1]
    bowl = Bowl(sandbox)
    code = code.replace('"app": "app"', f'"app": "{bowl.app}"')
    found = tuple(map(float, python(sandbox, lab, code, cwd=bowl.path).split()))
    rows = bowl.json("campaign", "results", "tuning", "--over=seed")
    assert [row["n"] for row in rows] == [2] * 4
    assert found[::-1] == min((row["server.loss.mean"], row["lr"]) for row in rows)
