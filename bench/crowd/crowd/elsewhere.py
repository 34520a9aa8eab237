"""`CROWD_WORK=NAME python -m crowd.elsewhere ray` or `pfl` does the same work without Umbel."""

import sys
from typing import Any

import torch

from . import task

WORKERS = 2


def ray(work: task.Work) -> None:
    from flwr.simulation import run_simulation

    from . import client_app, server_app

    start = {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "num_cpus": WORKERS}
    resources = {"num_cpus": 1, "num_gpus": 0}
    settings: Any = {"client_resources": resources, "init_args": start}
    run_simulation(server_app.app, client_app.app, work.nodes, backend_config=settings)


def pfl(work: task.Work) -> None:
    """Under torchrun, which starts it once for each worker."""
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.aggregate.weighting import WeightByDatapoints
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import FederatedDataset
    from pfl.data.dataset import Dataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    stopwatch = task.Stopwatch()

    class Timing(TrainingProcessCallback):  # type: ignore[misc]
        def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Any]:
            stopwatch.end_round()
            return False, Metrics()

    model = work.model()
    model.loss = lambda images, labels: torch.nn.functional.cross_entropy(model(images), labels)
    model.metrics = lambda *_: {}
    data = {user: task.load_data(work, user) for user in range(work.nodes)}
    # With the sizes, pfl gives each worker the same number of examples.
    sizes = {user: len(labels) for user, (_, labels) in data.items()} if work.spread else None
    sampler = get_user_sampler("minimize_reuse", list(data))
    users = FederatedDataset(lambda user: Dataset(data[user], user), sampler, sizes)
    rounds = task.WARM_UP_ROUNDS + work.rounds
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, rounds, work.sampled, 0),
        SimulatedBackend(users, None, postprocessors=[WeightByDatapoints()]),
        PyTorchModel(model, torch.optim.SGD, torch.optim.SGD(model.parameters(), lr=1.0)),
        NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=task.RATE, local_batch_size=work.batch
        ),
        NNEvalHyperParams(None),
        [Timing()],
        send_metrics_to_platform=False,
    )
    stopwatch.report()


if __name__ == "__main__":
    {"ray": ray, "pfl": pfl}[sys.argv[1]](task.config_work(None))
