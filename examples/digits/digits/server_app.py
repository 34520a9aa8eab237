"""Averages the nodes' models, and tests the result after every round."""

from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from digits.data import load_test_set
from digits.model import Model, accuracy, untrained

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    test_set = load_test_set()

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        score = accuracy(Model(*arrays.to_numpy_ndarrays()), test_set)
        print(f"round {server_round}: test accuracy {score:.1%}")
        return MetricRecord({"accuracy": score})

    nodes = int(context.run_config["nodes"])
    strategy = FedAvg(min_train_nodes=nodes, min_available_nodes=nodes, fraction_evaluate=0.0)
    strategy.start(
        grid,
        ArrayRecord(list(untrained())),
        num_rounds=int(context.run_config["rounds"]),
        evaluate_fn=evaluate,
    )
