"""`python -m crowd.elsewhere WAY LIBRARY STEPS ROUNDS` does the same work without Umbel."""

import multiprocessing
import sys
from typing import Any

from . import task

WORKERS = 2


def ray(library: str, steps: int, rounds: int) -> None:
    from flwr.app import Context
    from flwr.serverapp import Grid, ServerApp
    from flwr.simulation import run_simulation

    from . import client_app, server_app

    server = ServerApp()

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        """This way of starting the engine takes no run config."""
        context.run_config = {"library": library, "steps": steps, "rounds": rounds}
        server_app.app(grid, context)

    start = {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "num_cpus": WORKERS}
    resources = {"num_cpus": 1, "num_gpus": 0}
    settings: Any = {"client_resources": resources, "init_args": start}
    run_simulation(server, client_app.app, task.SAMPLED, backend_config=settings)


def _sum_of_share(library: str, weights: task.Weights, worker: int, steps: int) -> Any:
    share = range(worker, task.SAMPLED, WORKERS)
    return sum(task.train(library, weights, partition, steps) for partition in share)


def loop(library: str, steps: int, rounds: int) -> None:
    """Each process gets the model once a round, and returns only a sum."""
    weights, stopwatch = task.initial(), task.Stopwatch()
    with multiprocessing.Pool(WORKERS) as pool:
        for _ in range(task.WARM_UP_ROUNDS + rounds):
            shares = [(library, weights, worker, steps) for worker in range(WORKERS)]
            first, *others = pool.starmap(_sum_of_share, shares)
            weights = sum(others, first) / task.SAMPLED
            stopwatch.end_round()
    stopwatch.report()


def calibrate(library: str, steps: int, rounds: int) -> None:
    """Reports how long one node trains."""
    stopwatch = task.Stopwatch()
    for partition in range(task.WARM_UP_ROUNDS + rounds):
        task.train(library, task.initial(), partition, steps)
        stopwatch.end_round()
    stopwatch.report()


def pfl(_library: str, steps: int, rounds: int) -> None:
    """Under torchrun, which starts it once for each worker."""
    import torch
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import FederatedDataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    stopwatch = task.Stopwatch()

    class Timing(TrainingProcessCallback):  # type: ignore[misc]
        def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Any]:
            stopwatch.end_round()
            return False, Metrics()

    layer = torch.nn.Linear(task.INPUTS, task.OUTPUTS, bias=False)
    layer.loss, layer.metrics = lambda batch: layer(batch).square().mean(), lambda _: {}
    data = {user: [task.data(user)] for user in range(task.SAMPLED)}
    users = FederatedDataset.from_slices(data, get_user_sampler("minimize_reuse", list(data)))
    total = task.WARM_UP_ROUNDS + rounds
    FederatedAveraging().run(
        NNAlgorithmParams(total, total, task.SAMPLED, 0),
        SimulatedBackend(users, None),
        PyTorchModel(layer, torch.optim.SGD, torch.optim.SGD(layer.parameters(), lr=1.0)),
        NNTrainHyperParams(
            local_num_epochs=steps, local_learning_rate=task.RATE, local_batch_size=None
        ),
        NNEvalHyperParams(None),
        [Timing()],
        send_metrics_to_platform=False,
    )
    stopwatch.report()


if __name__ == "__main__":
    way, library, steps, rounds = sys.argv[1:]
    WAYS = {each.__name__: each for each in (ray, loop, calibrate, pfl)}
    WAYS[way](library, int(steps), int(rounds))
