"""FedAvg as a loop in one process, which keeps one model and the sum on the device."""

import sys
import time

import torch

from residual import task


def main(device, rounds, nodes, width, images):
    model = task.ResNet18(width).to(device)
    shared = {name: it.clone() for name, it in task.weights_of(model).items()}
    for number in range(1, rounds + 1):
        total = {name: torch.zeros_like(it) for name, it in shared.items()}
        for partition in range(nodes):
            model.load_state_dict(shared, strict=False)
            task.train(model, partition, images, device)
            for name, tensor in task.weights_of(model).items():
                total[name] += tensor / nodes
        shared = total
        # Reading a number waits for the GPU.
        size = sum(it.abs().sum() for it in shared.values()).item()
        print(f"round {number} made {size} at {time.time()}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
