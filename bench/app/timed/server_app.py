import json
import os
import time

import numpy as np
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

POLL_SECONDS = 0.5
WARM_UP_ROUNDS = 2
COLUMNS = 100

app = ServerApp()


def query(node: int, pace: str) -> Message:
    return Message(RecordDict(), node, f"query.{pace}")


def time_rounds(grid: Grid, rounds: int, numbers: int, server_pid: int) -> dict[str, float]:
    """Leaves out the first rounds, in which the nodes install the app and import its libraries."""
    ends: list[tuple[float, float]] = []
    # Linux has a clock for the CPU time of any process.
    server_clock = ~(server_pid or os.getpid()) << 3 | 2

    def note_end(_server_round: int, _arrays: ArrayRecord) -> None:
        ends.append((time.monotonic(), time.clock_gettime(server_clock)))

    weights = np.random.default_rng(0).random((numbers // COLUMNS, COLUMNS), np.float32)
    strategy, total = FedAvg(fraction_evaluate=0.0), WARM_UP_ROUNDS + rounds
    result = strategy.start(grid, ArrayRecord([weights]), total, evaluate_fn=note_end)
    if [each["nodes"] for each in result.train_metrics_clientapp.values()] != [0.5] * total:
        raise RuntimeError("a round lacked a reply")
    times, cpu = zip(*ends[WARM_UP_ROUNDS:], strict=True)
    return {
        "seconds_per_round": float(np.median(np.diff(times))),
        "server_cpu_ms_per_message": 1000 * (cpu[-1] - cpu[0]) / (2 * rounds),
    }


def seconds_to_give_up(grid: Grid, slow: int, timeout: float) -> float:
    started = time.monotonic()
    if list(grid.send_and_receive([query(slow, "slow")], timeout=timeout)):
        raise RuntimeError("a reply came for the node that never answers")
    return time.monotonic() - started


def updates_per_minute(grid: Grid, quick: int, slow: int, updates: int) -> float:
    """Gives the quick node new work whenever it has answered, as asynchronous training does."""
    list(grid.send_and_receive([query(quick, "quick")]))
    started = time.monotonic()
    waiting = set(grid.push_messages([query(slow, "slow")]))
    for _ in range(updates):
        waiting.update(grid.push_messages([query(quick, "quick")]))
        while not (replies := list(grid.pull_messages(waiting))):
            time.sleep(POLL_SECONDS)
        (reply,) = replies
        if reply.has_error():
            raise RuntimeError(f"an error came instead of an update: {reply.error}")
        waiting.remove(reply.metadata.reply_to_message_id)
    return 60 * updates / (time.monotonic() - started)


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    while len(nodes := list(grid.get_node_ids())) < 2:
        time.sleep(POLL_SECONDS)
    quick, slow = nodes

    measured: dict[str, object] = {}
    if rounds := int(config["rounds"]):
        measured |= time_rounds(grid, rounds, int(config["numbers"]), int(config["server-pid"]))
    # Before the polling, from which a server could learn not to hold this run's pulls.
    if timeouts := str(config["timeouts"]).split():
        waits = {each: seconds_to_give_up(grid, slow, float(each)) for each in timeouts}
        measured["seconds_by_timeout"] = waits
    if updates := int(config["updates"]):
        measured["updates_per_minute"] = updates_per_minute(grid, quick, slow, updates)
    print("measured", json.dumps(measured), flush=True)
