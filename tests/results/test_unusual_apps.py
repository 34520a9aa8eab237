"""Apps that stop early, train in steps, count by the clock or wait for too many nodes."""

import json

import numpy as np
import pytest

from harness import RELEASES, UMBEL, Exit, wait_until, write_app

OLD, NEW = RELEASES
CLIENT = """
@client.train()
def train(message, context):
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    content = {"arrays": ArrayRecord([weights + 1]), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)
"""
STRATEGY = """
from flwr.serverapp.strategy import FedAvg

START = ArrayRecord([np.zeros(1)])

def weight(arrays):
    return float(arrays.to_numpy_ndarrays()[0][0])
"""
CLASSIC = """
from flwr.server import History, Server, ServerAppComponents, ServerConfig, SimpleClientManager
from flwr.server.strategy import FedAvg
"""


class Study:
    def __init__(self, sandbox, server, client=CLIENT, body="[simulation]", release=OLD):
        self.sandbox, self.release = sandbox, release
        self.app = write_app(sandbox, client, server, config={"seed": 0})
        self.file = sandbox.path / "c.toml"
        self.file.write_text(f'name = "c"\napp = {json.dumps(str(self.app))}\n{body}')

    def umbel(self, *words):
        return self.sandbox.run("umbel", [UMBEL, *words], release=self.release)

    def campaign(self, verb, *words):
        return self.umbel("campaign", verb, self.file, *words)

    def run(self, *flags):
        return self.campaign("run", "--local", 2, "--format=json", *flags)


def stopping(status):
    return f"""{STRATEGY}
def judge(number, arrays):
    if number == 3:
        sys.exit({status})
    return MetricRecord({{"loss": 10 - number}})

@server.main()
def main(grid, context):
    FedAvg(fraction_evaluate=0.0).start(grid, START, 9, evaluate_fn=judge)
"""


@pytest.mark.parametrize("flags", [[], ["--serve-arg=--runner=stock"]], ids=["runner", "stock"])
def test_exit_0_is_an_early_stop_with_figures_and_a_model(sandbox, flags):
    study = Study(sandbox, stopping(0), body="", release=NEW)
    (row,) = study.run(*flags).expect(0).json()
    assert (row["metrics"]["server.loss"], row["round"], row["details"]) == (8, 3, "")
    pulled = study.umbel("pull", row["run"], "--to", "got").expect(0)
    assert "warning" not in pulled.stderr
    with np.load(sandbox.path / "got/umbel_final_model.npz") as model:
        assert model["0"].tolist() == [3]


def test_lines_that_are_buffered_or_written_at_exit_are_figures(sandbox):
    server = """
import atexit, threading

def log(**line):
    print(json.dumps({"round": 500, **line}), file=FILE)

@server.main()
def main(grid, context):
    global FILE
    FILE = open(Path(os.environ["UMBEL_RUN_DIR"], "metrics.jsonl"), "a")
    for number in range(1, 501):
        log(round=number, last=number)
    atexit.register(log, handler=1)
    threading.Thread(target=lambda: (threading.main_thread().join(), log(thread=2))).start()
"""
    study = Study(sandbox, f"import json\n{server}")
    (row,) = study.run().expect(0).json()
    assert (row["metrics"]["server.last"], row["metrics"]["server.handler"]) == (500, 1)
    (row,) = study.campaign("results", "--format=json").expect(0).json()
    assert row["metrics"]["server.thread"] == 2


def test_another_status_fails_and_both_pull_and_a_new_policy_say_so(sandbox):
    saving = 'Path(os.environ["UMBEL_RUN_DIR"], "final_model.pt").write_text("untrained")'
    study = Study(sandbox, f"{stopping(3)}\n{saving}")
    (row,) = study.run("--no-resume").expect(Exit.FAILED).json()
    assert f"run {row['run']} failed" in study.umbel("pull", row["run"]).expect(0).stderr

    study.file.write_text(study.file.read_text() + "\n[policy]\nrequire-all-nodes = false")
    again = study.run().expect(Exit.FAILED)
    assert again.json()[0]["attempts"] == row["attempts"]
    assert "`umbel campaign retry c`" in again.stderr


def test_the_best_round_of_a_training_in_steps_and_the_round_of_a_rare_test(sandbox):
    server = f"""{STRATEGY}
def judge(number, arrays):
    figures = {{"val": -abs(weight(arrays) - 2 - seeds[0])}}
    return MetricRecord(figures | ({{"test": weight(arrays)}} if weight(arrays) % 3 == 2 else {{}}))

seeds = []

@server.main()
def main(grid, context):
    seeds.append(context.run_config["seed"])
    arrays = START
    for _ in range(3):
        arrays = FedAvg(fraction_evaluate=0.0).start(grid, arrays, 2, evaluate_fn=judge).arrays
"""
    study = Study(sandbox, server, body="[sweep]\nseed = [0, 1]\n[simulation]")
    study.run().expect(0)
    best = ["results", "--best=max:server.val", "--format=json"]
    rows = study.campaign(*best).expect(0)
    assert [(row["round"], row["metrics"]["server.val"]) for row in rows.json()] == [(2, 0), (3, 0)]
    assert "in run 2, the best round has no server.test" in rows.stderr

    pooled = study.campaign(*best, "--over=seed", "--metric=server.test").expect(0)
    (row,) = pooled.json()
    assert (row["n"], row["server.test.mean"], "server.test.n" in row) == (2, 2, False)
    assert "in run 2, a round with a better server.val is passed over" in pooled.stderr

    last = study.campaign("results", "--over=seed", "--metric=server.test", "--format=markdown")
    assert "5.000 ± 0.000 (round 1)" in last.expect(0).stdout


STEPPED = {
    "own file": f"""{STRATEGY}
@server.main()
def main(grid, context):
    arrays = START
    for step in range(1, 5):
        arrays = FedAvg(fraction_evaluate=0.0).start(grid, arrays, 1).arrays
        with open(Path(os.environ["UMBEL_RUN_DIR"]) / "metrics.jsonl", "a") as file:
            line = {{"round": step, "loss": abs(weight(arrays) - 2), "weight": weight(arrays)}}
            print(json.dumps(line), file=file)
""",
    "fit": f"""{CLASSIC}
from flwr.common import ndarrays_to_parameters

def judge(number, arrays, config):
    return abs(arrays[0][0] - 2), {{"weight": arrays[0][0]}}

class Stepping(Server):
    def fit(self, num_rounds, timeout):
        self.parameters = ndarrays_to_parameters([np.zeros(1)])
        for _ in range(4):
            self.strategy = FedAvg(
                fraction_evaluate=0.0, initial_parameters=self.parameters, evaluate_fn=judge
            )
            answer = super().fit(1, timeout)
        return answer

def parts(context):
    return ServerAppComponents(Stepping(client_manager=SimpleClientManager()))

server = ServerApp(server_fn=parts)
""",
}
CLASSIC_CLIENT = """
from flwr.client import NumPyClient

class Adding(NumPyClient):
    def fit(self, parameters, config):
        return [parameters[0] + 1], 1, {}

client = ClientApp(lambda context: Adding().to_client())
"""


@pytest.mark.parametrize(
    ("loop", "client"), [("own file", CLIENT), ("fit", CLASSIC_CLIENT)], ids=STEPPED
)
def test_the_best_of_four_trainings_of_one_round_is_round_2(sandbox, loop, client):
    study = Study(sandbox, "import json\n" + STEPPED[loop], client)
    study.run().expect(0)
    best = study.campaign("results", "--best=min:server.loss", "--format=json").expect(0)
    (row,) = best.json()
    assert (row["round"], row["metrics"]["server.weight"]) == (2, 2)
    assert "the best round has no" not in best.stderr


@pytest.mark.parametrize(
    "adding",
    ["history.add_loss_centralized(now, loss)", "history.losses_centralized.append((now, loss))"],
    ids=["method", "list"],
)
def test_a_history_that_is_keyed_by_the_clock_keeps_every_point(sandbox, adding):
    server = f"""{CLASSIC}
class Clocked(Server):
    def fit(self, num_rounds, timeout):
        history = History()
        for loss in range(6):
            now = 1.8e9 + loss / 4
            {adding}
        return history, 0.0

def parts(context):
    return ServerAppComponents(Clocked(client_manager=SimpleClientManager()))

server = ServerApp(server_fn=parts)
"""
    study = Study(sandbox, server)
    (row,) = study.run().expect(0).json()
    assert "numbered in their order" in row["details"]
    points = study.campaign("metrics", "--format=json").expect(0).json()
    assert {(it["metric"], it["round"]): it["value"] for it in points} == {
        (name, loss + 1): value
        for loss in range(6)
        for name, value in [("server.loss", loss), ("server.clock", 1.8e9 + loss / 4)]
    }


WAITING = {
    "messages": f"""{STRATEGY}
@server.main()
def main(grid, context):
    FedAvg(min_available_nodes=5).start(grid, START, 1)
""",
    "classic": f"""{CLASSIC}
from flwr.common import ndarrays_to_parameters

def parts(context):
    start = ndarrays_to_parameters([np.zeros(1)])
    return ServerAppComponents(strategy=FedAvg(min_available_clients=5, initial_parameters=start))

server = ServerApp(server_fn=parts)
""",
}


@pytest.mark.parametrize(
    ("api", "flags", "release"),
    [
        ("messages", ["--simulate=2"], NEW),
        ("classic", ["--simulate=2"], OLD),
        ("messages", ["--local=2", "--runner=stock"], OLD),
    ],
    ids=["messages", "classic", "stock"],
)
def test_a_strategy_that_waits_for_more_nodes_than_there_are_fails(sandbox, api, flags, release):
    study = Study(sandbox, WAITING[api], release=release)
    run = study.umbel("run", study.app, *flags, "--format=json").expect(Exit.FAILED).json()
    assert "waits for 5 nodes" in run["details"]
    assert "has only 2" in run["details"]


def test_such_a_wait_in_a_job_is_not_retried(sandbox):
    (row,) = Study(sandbox, WAITING["classic"], body="").run().expect(Exit.FAILED).json()
    assert "waits for 5 nodes, but the run has only 2" in row["details"]
    assert len(row["attempts"]) == 1


def test_a_loop_that_waits_for_more_nodes_than_there_are_fails(sandbox):
    server = """
import logging, time
from flwr.common import log

@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < 5:
        log(logging.INFO, "%d nodes", len(nodes))
        time.sleep(0.5)
"""
    study = Study(sandbox, server)
    run = study.umbel("run", study.app, "--simulate=2", "--format=json").expect(Exit.FAILED).json()
    assert "waits in a loop for more nodes, but the simulation has only 2" in run["details"]


def test_a_mean_that_is_read_in_the_middle_of_a_simulated_round_gets_the_late_reply(sandbox):
    client = f"""
@client.train()
def train(message, context):
    while message.content["config"]["is_held"] and not Path("{sandbox.path}/go").exists():
        time.sleep(0.02)
    return Message(RecordDict({{"m": MetricRecord({{"num-examples": 1}})}}), reply_to=message)
"""
    server = """
@server.main()
def main(grid, context):
    contents = [RecordDict({"config": ConfigRecord({"is_held": it})}) for it in (True, False)]
    nodes = grid.get_node_ids()
    ids = grid.push_messages([Message(*pair, "train") for pair in zip(contents, nodes)])
    for each in reversed(ids):
        while not grid.pull_messages([each]):
            time.sleep(0.02)
"""
    head = "import time\nfrom flwr.app import ConfigRecord\n"
    study = Study(sandbox, head + server, head + client)
    command = [UMBEL, "campaign", "run", study.file, "--local=2", "--format=json"]
    running = sandbox.start("umbel", command, release=OLD)
    wait_until(
        lambda: "train.num-examples" in study.campaign("results").stdout, "the second node's reply"
    )
    (sandbox.path / "go").touch()
    (row,) = running.expect(0).json()
    assert row["metrics"] == {"train.num-examples": 2}
