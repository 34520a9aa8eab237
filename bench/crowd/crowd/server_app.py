import os

from flwr.app import ArrayRecord, Context, MetricRecord, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from . import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    work, stopwatch = task.config_work(context.run_config.get("work")), task.Stopwatch()
    print(f"The ServerApp is process {os.getpid()}")

    def mean_of_all(replies: list[RecordDict], weight: str) -> MetricRecord:
        if len(replies) != work.sampled:
            raise RuntimeError("a round lacked a reply")
        return aggregate_metricrecords(replies, weight)

    strategy = FedAvg(
        fraction_train=1e-9,
        fraction_evaluate=0.0,
        min_train_nodes=work.sampled,
        min_available_nodes=work.nodes,
        train_metrics_aggr_fn=mean_of_all,
    )
    strategy.start(
        grid,
        ArrayRecord(work.model().state_dict()),
        task.WARM_UP_ROUNDS + work.rounds,
        evaluate_fn=lambda number, _: stopwatch.end_round() if number else None,
    )
    stopwatch.report()
