"""Scripts as researchers write them, which run on every release that has their functions."""

from textwrap import dedent

from harness import RELEASES, UMBEL

HEAD = """
import json, os, random, sys, time
from pathlib import Path

import flwr as fl
import numpy as np

MINOR = int(fl.__version__.split(".")[1])

def report(**facts):
    print(f"report {json.dumps(facts)} end of report", flush=True)

class Client(fl.client.NumPyClient):
    def __init__(self, own, data):
        self.own, self.data = own, data

    def get_parameters(self, config):
        return [np.zeros(2)]

    def fit(self, parameters, config):
        # No other message may see this.
        self.data += 1
        step = self.data.mean() + config.get("noise", 0) * np.random.random()
        return [parameters[0] + step], self.own + 1, {"own": self.own}

    def evaluate(self, parameters, config):
        return float(parameters[0][0]), 1, {}

def clients(shards):
    def make(own):
        client = Client(own, shards[own])
        return client.to_client() if MINOR >= 7 else client
    if MINOR >= 10:
        return lambda context: make(int(context.node_config["partition-id"]))
    return lambda cid: make(int(cid))

def load(count, scale=1.0):
    return [np.full(2000, scale * own) for own in range(count)]

def simulate(shards, rounds=2, strategy=None):
    history = fl.simulation.start_simulation(
        client_fn=clients(shards), num_clients=len(shards), strategy=strategy,
        config=fl.server.ServerConfig(num_rounds=rounds), client_resources={"num_cpus": 1})
    return [loss for _, loss in history.losses_distributed]
"""
TWO_SIMULATIONS = """
class Noting(fl.server.strategy.FedAvg):
    seen = []

    def aggregate_fit(self, server_round, results, failures):
        self.seen.append(sorted([res.metrics["own"], proxy.cid] for proxy, res in results))
        # The next round's clients get this.
        for shard in shards:
            shard *= 2
        return super().aggregate_fit(server_round, results, failures)

shards = load(3)
first = simulate(shards, strategy=Noting())
report(first=first, second=simulate(load(4)), seen=Noting.seen, words=sys.argv[1:],
       folder=os.getcwd(), has_ray="ray" in sys.modules)
"""
SERVER_APP = """
models = []
def evaluate(server_round, parameters, config):
    models.append(parameters[0][0])
strategy = fl.server.strategy.FedAvg(evaluate_fn=evaluate, min_available_clients=3)
config = fl.server.ServerConfig(num_rounds=2)
client = fl.client.ClientApp(client_fn=clients(load(3)))
server = fl.server.ServerApp(config=config, strategy=strategy)
fl.simulation.run_simulation(server_app=server, client_app=client, num_supernodes=3)
report(models=models)
"""


def step(count, scale=1.0):
    """What a round of FedAvg adds to the model."""
    return sum((scale * own + 1) * (own + 1) for own in range(count)) / sum(range(count + 1))


def write(sandbox, body, name="main.py"):
    (path := sandbox.dir("project") / name).parent.mkdir(exist_ok=True)
    path.write_text(HEAD + dedent(body))
    return name


def umbel(sandbox, *words, release=RELEASES[0], env=None, before=()):
    command = [*before, UMBEL, *words]
    return sandbox.run("umbel", command, release=release, cwd=sandbox.dir("project"), env=env)
