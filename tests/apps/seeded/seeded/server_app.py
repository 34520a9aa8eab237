from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from seeded import model

app = ServerApp()


class TrainOnly(FedAvg):
    """In flwr 1.21, fraction_evaluate=0 still evaluates."""

    def configure_evaluate(self, *_, **__):
        return []

    def aggregate_evaluate(self, *_, **__):
        return None


@app.main()
def main(grid, context):
    config = context.run_config
    nodes = config["nodes"]
    strategy = TrainOnly(min_train_nodes=nodes, min_available_nodes=nodes)
    arrays = model.initial(config["seed"], config["size"], config["copies"], config["zeros"])
    result = strategy.start(grid, ArrayRecord(arrays), num_rounds=config["rounds"])
    print("final model", model.digest(result.arrays.to_numpy_ndarrays()))
