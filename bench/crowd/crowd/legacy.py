"""The same app with `server_fn` and `NumPyClient`. It has `client_app` and `server_app`."""

from typing import Any

import torch
from flwr.client import Client, ClientApp, NumPyClient
from flwr.common import Context, ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg

from . import task


def weights_of(model: Any) -> list[Any]:
    return [tensor.cpu().numpy() for tensor in model.state_dict().values()]


class Trainer(NumPyClient):
    def __init__(self, work: task.Work, data: tuple[Any, Any]) -> None:
        self.work, self.model, self.data = work, work.model(), data

    def fit(self, parameters: list[Any], config: Any) -> Any:
        tensors = zip(self.model.state_dict(), map(torch.tensor, parameters), strict=True)
        self.model.load_state_dict(dict(tensors))
        loss = task.train(self.model, self.work, *self.data)
        return weights_of(self.model), len(self.data[1]), {"loss": loss}


def client_fn(context: Context) -> Client:
    work = task.config_work(context.run_config.get("work"))
    return Trainer(work, task.load_data(work, int(context.node_config["partition-id"]))).to_client()


def components(work: task.Work) -> ServerAppComponents:
    rounds, stopwatch = task.WARM_UP_ROUNDS + work.rounds, task.Stopwatch()

    def mean_of_all(replies: list[tuple[int, Any]]) -> dict[str, Any]:
        if len(replies) != work.sampled:
            raise RuntimeError("a round lacked a reply")
        total = sum(count * metrics["loss"] for count, metrics in replies)
        return {"loss": total / sum(count for count, _ in replies)}

    def note_end(number: int, *_: object) -> None:
        if number:
            stopwatch.end_round()
        if number == rounds:
            stopwatch.report()

    strategy = FedAvg(
        fraction_fit=1e-9,
        fraction_evaluate=0.0,
        min_fit_clients=work.sampled,
        min_evaluate_clients=0,
        min_available_clients=work.nodes,
        initial_parameters=ndarrays_to_parameters(weights_of(work.model())),
        evaluate_fn=note_end,
        fit_metrics_aggregation_fn=mean_of_all,
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(rounds))


def server_fn(context: Context) -> ServerAppComponents:
    return components(task.config_work(context.run_config.get("work")))


client_app = ClientApp(client_fn)
server_app = ServerApp(server_fn=server_fn)
