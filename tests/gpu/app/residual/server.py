import hashlib
import os
import random
import signal
import time

import torch
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from residual import task

app = ServerApp()


class NoisyAverage(FedAvg):
    """Its noise comes from the device's generator, which a checkpoint must therefore hold."""

    def __init__(self, config):
        super().__init__(config["fraction"], 0.0, min_train_nodes=1, min_available_nodes=1)
        self.device, self.killed_in = config["device"], config["killed-in"]

    def aggregate_train(self, server_round, replies):
        if server_round == self.killed_in and os.environ["UMBEL_ATTEMPT"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        replies = list(replies)
        if errors := [reply.error.reason for reply in replies if reply.has_error()]:
            raise RuntimeError(errors[0])
        # Flower's own programs give the replies in any order.
        replies.sort(key=lambda reply: reply.content["metrics"]["partition"])
        arrays, metrics = super().aggregate_train(server_round, replies)
        weights = arrays.to_torch_state_dict()
        last = weights[next(reversed(weights))]
        last += torch.randn(last.shape, device=self.device).cpu() / 1000
        digest = hashlib.sha256()
        for tensor in weights.values():
            digest.update(tensor.numpy())
        print(f"round {server_round} made {digest.hexdigest()} at {time.time()}", flush=True)
        return ArrayRecord(weights), metrics


@app.main()
def main(grid, context):
    config = context.run_config
    random.seed(0)
    torch.manual_seed(0)
    model = ArrayRecord(task.weights_of(task.ResNet18(config["width"])))
    NoisyAverage(config).start(grid, model, config["rounds"])
