import os
from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from . import task

app = ServerApp()


def count(replies: list[RecordDict], _weight: str) -> MetricRecord:
    return MetricRecord({"replies": len(replies)})


def memory_mb(pid: int) -> float:
    """Of a process and all below it. A page that several share counts once."""
    own = Path(f"/proc/{pid}/smaps_rollup").read_text().partition("Pss:")[2].split()[0]
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for each in lists for child in each.read_text().split()]
    return int(own) * 1024 / 1e6 + sum(map(memory_mb, children))


@app.main()
def main(grid: Grid, context: Context) -> None:
    config, stopwatch = context.run_config, task.Stopwatch()
    rounds = task.WARM_UP_ROUNDS + int(config["rounds"])
    strategy = FedAvg(
        fraction_train=1e-9,
        fraction_evaluate=0.0,
        min_train_nodes=task.SAMPLED,
        min_available_nodes=task.SAMPLED,
        train_metrics_aggr_fn=count,
    )
    result = strategy.start(
        grid,
        ArrayRecord([task.initial()]),
        rounds,
        train_config=ConfigRecord({"library": config["library"], "steps": config["steps"]}),
        evaluate_fn=lambda number, _: stopwatch.end_round() if number else None,
    )
    replies = [metrics["replies"] for metrics in result.train_metrics_clientapp.values()]
    if replies != [task.SAMPLED] * rounds:
        raise RuntimeError("a round lacked a reply")
    # The benchmark's command leads this process's session.
    stopwatch.report(memory_mb=memory_mb(os.getsid(0)) if "UMBEL_RUN_DIR" in os.environ else 0)
