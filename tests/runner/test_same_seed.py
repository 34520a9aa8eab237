"""The same seed gives the same model on a new fleet, in whatever order the replies arrive."""

import pytest

from harness import RELEASES, UMBEL, Cluster, Sandbox, model_digest, report_in, write_app

TRAINING = """
    def train(weights, partition):
        # Unseeded, so that each run has another order of arrival.
        time.sleep(random.random() / 20)
        seed = [partition, int(weights[0] * 1e6) % 1000]
        noise = np.random.default_rng(seed).random(weights.size)
        return weights * 0.9 + noise * 10.0**partition
"""
REPORTING = """
    import hashlib
    random.seed(3)

    def show(weights):
        print("final model", hashlib.sha256(weights.tobytes()).hexdigest())
"""
MESSAGES = (
    """
    @client.train()
    def on_train(message, context):
        partition = context.node_config["partition-id"]
        arrays = ArrayRecord([train(message.content["arrays"].to_numpy_ndarrays()[0], partition)])
        metrics = MetricRecord({"num-examples": 7 + partition})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
    """,
    """
    from flwr.serverapp.strategy import FedAvg

    @server.main()
    def main(grid, context):
        strategy = FedAvg(fraction_train=0.75, fraction_evaluate=0.0, min_available_nodes=4)
        show(strategy.start(grid, ArrayRecord([np.ones(100)]), 6).arrays.to_numpy_ndarrays()[0])
    """,
)
LEGACY = (
    """
    from flwr.client import NumPyClient

    class Client(NumPyClient):
        def __init__(self, partition):
            self.partition = partition

        def fit(self, parameters, config):
            return [train(parameters[0], self.partition)], 7 + self.partition, {}

    client = ClientApp(lambda context: Client(context.node_config["partition-id"]).to_client())
    """,
    """
    from flwr.common import ndarrays_to_parameters
    from flwr.server import ServerAppComponents, ServerConfig
    from flwr.server.strategy import FedAvg

    def server_fn(context):
        strategy = FedAvg(
            fraction_fit=0.75,
            fraction_evaluate=0.0,
            min_available_clients=4,
            initial_parameters=ndarrays_to_parameters([np.ones(100)]),
            evaluate_fn=lambda number, arrays, _: show(arrays[0]) if number == 6 else None,
        )
        return ServerAppComponents(strategy=strategy, config=ServerConfig(6))

    server = ServerApp(server_fn=server_fn)
    """,
)


def test_two_fleets_give_the_same_bits(sandbox):
    digests = []
    # These also differ in all else that must not matter.
    for release, runner in zip(RELEASES, ("fresh", "warm"), strict=True):
        with Sandbox(sandbox.dir(runner)) as own:
            cluster = Cluster(own, release, nodes=4, runner=runner)
            apps = [write_app(own, TRAINING + c, REPORTING + s) for c, s in (MESSAGES, LEGACY)]
            digests.append([model_digest(cluster.train(app)) for app in apps])
    assert digests[0] == digests[1]


@pytest.mark.parametrize("runner", ["fresh", pytest.param("stock", marks=pytest.mark.slow)])
def test_the_nodes_of_a_job_have_the_same_ids_each_time(sandbox, runner):
    server = """
        @server.main()
        def main(grid, context):
            report(ids=list(grid.get_node_ids()))
    """
    command = [UMBEL, "run", write_app(sandbox, server=server), "--local", 2, "--runner", runner]
    logs = [sandbox.run("umbel", command, release=RELEASES[0]).expect(0).stdout for _ in range(2)]
    first, second = (report_in(log)["ids"] for log in logs)
    assert first == second
    assert len(set(first)) == 2
    assert f"runner: {runner}" in logs[0]
