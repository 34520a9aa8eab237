import json
import time

import numpy as np
from flwr.app import ArrayRecord, Context
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as older
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp, strategy

WARM_UP_ROUNDS = 2
app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config, ends = context.run_config, []
    habit, rounds = str(config["habit"]), WARM_UP_ROUNDS + int(config["rounds"])
    count, chance = 300 if habit == "tensors" else 10, np.random.default_rng(0)
    layers = [chance.random(int(config["numbers"]) // count, np.float32) for _ in range(count)]
    nodes = int(config["nodes"])

    def note_end(*_: object) -> None:
        ends.append(time.monotonic())

    if habit == "secagg":
        masked = older.FedAvg(
            fraction_evaluate=0.0,
            min_fit_clients=nodes,
            min_available_clients=nodes,
            initial_parameters=ndarrays_to_parameters(layers),
            evaluate_fn=note_end,
        )
        workflow = DefaultWorkflow(SecAggPlusWorkflow(5, 3, max_weight=1))
        workflow(grid, LegacyContext(context, ServerConfig(rounds), masked))
    else:
        kind = getattr(strategy, habit, strategy.FedAvg)
        chosen = kind(fraction_evaluate=0.0, min_train_nodes=nodes, min_available_nodes=nodes)
        result = chosen.start(grid, ArrayRecord(layers), rounds, evaluate_fn=note_end)
        if len(result.train_metrics_clientapp) != rounds:
            raise RuntimeError("a round had no replies")
    seconds = float(np.median(np.diff(ends[WARM_UP_ROUNDS:])))
    print(f"\nmeasured {json.dumps({'seconds_per_round': seconds})}\n", end="", flush=True)
