"""An app without any seeding code, whose clients walk noisily towards the bottom of a bowl."""

import json
from textwrap import dedent

from harness import RELEASES, UMBEL, write_app

CLIENT = """
@client.train()
def train(message, context):
    own, config = context.node_config["partition-id"], context.run_config
    (model,) = message.content["arrays"].to_numpy_ndarrays()
    context.state["visits"] = visits = context.state.get("visits", MetricRecord({"n": 0}))
    visits["n"] += 1
    noise = np.random.normal(size=100) + np.random.default_rng().normal() + random.random()
    model = model - config["lr"] * (model - config["bottom"] + noise / visits["n"] / 10)
    metrics = MetricRecord({"num-examples": 10 + own})
    with open(config["tally"], "a") as tally:
        tally.write("." * (own == 0))
    return Message(RecordDict({"arrays": ArrayRecord([model]), "m": metrics}), reply_to=message)

@client.evaluate()
def evaluate(message, context):
    (model,) = message.content["arrays"].to_numpy_ndarrays()
    own = context.node_config["partition-id"]
    loss = float(((model - context.run_config["bottom"] - own / 100) ** 2).mean())
    metrics = MetricRecord({"num-examples": 1, "loss": loss})
    return Message(RecordDict({"m": metrics}), reply_to=message)
"""
SERVER = """
from flwr.serverapp.strategy import FedAvg

@server.main()
def main(grid, context):
    config = context.run_config
    def evaluate(number, arrays):
        (model,) = arrays.to_numpy_ndarrays()
        loss = float(((model - config["bottom"]) ** 2).mean())
        loss = float("nan") if config["lr"] > 1.7 else loss
        return MetricRecord({"loss": loss, "accuracy": 1 / (1 + loss)})
    first = ArrayRecord([np.random.normal(size=100)])
    FedAvg().start(grid, first, config["rounds"], evaluate_fn=evaluate)
"""
SIMULATION = "[simulation]\nnum-supernodes = 3\nclient-resources-num-cpus = 1\n"


class Bowl:
    def __init__(self, sandbox, client=CLIENT, server=SERVER):
        self._sandbox, self.path = sandbox, sandbox.dir("bowl")
        self._tally = sandbox.path / "tally"
        config = {"lr": 0.5, "bottom": 1.0, "rounds": 3, "tally": self._tally}
        self.app = write_app(sandbox, client, server, config=config)

    def write(self, body, name="c", simulation=SIMULATION):
        head = f"name = {json.dumps(name)}\napp = {json.dumps(str(self.app))}\n"
        (self.path / f"{name}.toml").write_text(f"{head}{dedent(body)}\n{simulation}")
        return self

    def start(self, *words):
        return self._sandbox.start("umbel", [UMBEL, *words], release=RELEASES[0], cwd=self.path)

    def umbel(self, *words):
        return self._sandbox.run("umbel", [UMBEL, *words], release=RELEASES[0], cwd=self.path)

    def run(self, *words, name="c"):
        return self.umbel("campaign", "run", f"{name}.toml", *words, "--local=3").expect(0)

    def json(self, *words):
        return self.umbel(*words, "--format=json").expect(0).json()

    def rows(self, *flags, name="c"):
        return self.json("campaign", "results", f"{name}.toml", *flags)

    def curves(self, metric, *keys, name="c"):
        """By the values of these keys, and then by round."""
        curves = {}
        for row in self.json("campaign", "metrics", f"{name}.toml", "--metric", metric):
            curves.setdefault(tuple(row[key] for key in keys), {})[row["round"]] = row["value"]
        return curves

    @property
    def rounds_trained(self):
        return self._tally.stat().st_size
