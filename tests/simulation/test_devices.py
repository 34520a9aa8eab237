"""Simulated time, compared with times that are worked out here."""

import csv
import io

import pytest

from harness import RELEASES, UMBEL, Exit, Umbel, report_in, write_app
from simulation.test_one_command import simulate

ONE_WORKER, SEVERAL = "--node-cpus=9999", "--node-cpus=1"
# Of 12,484 doubles, as NumPy saves them.
MEGABITS = 0.8
CLIENT = """
@client.train()
def train(message, context):
    own = context.node_config["partition-id"]
    (model,) = message.content["arrays"].to_numpy_ndarrays()
    began = time.monotonic()
    time.sleep(context.run_config["nap"] * own)
    metrics = MetricRecord({"num-examples": 10 * (own + 1), "own": own, "began": began})
    arrays = ArrayRecord([model + np.random.random() + own])
    return Message(RecordDict({"arrays": arrays, "m": metrics}), reply_to=message)
"""
STRATEGY = """
from flwr.serverapp.strategy import FedAvg

@server.main()
def main(grid, context):
    config, seen = context.run_config, []
    def note(replies, _):
        seen.append(sorted(reply["m"]["own"] for reply in replies))
        return MetricRecord({"count": len(replies)})
    def evaluate(number, arrays):
        if str(number) == os.environ.get("KILLED_IN"):
            os.kill(os.getpid(), 9)
        return MetricRecord({"time": time.monotonic(), "model": arrays["0"].numpy()[0]})
    FedAvg(fraction_evaluate=0, train_metrics_aggr_fn=note).start(
        grid, ArrayRecord([np.zeros(12_484)]), config["rounds"], config["timeout"],
        evaluate_fn=evaluate)
    report(seen=seen)
"""
POLLING = """
@server.main()
def main(grid, context):
    content, arrivals = RecordDict({"arrays": ArrayRecord([np.zeros(12_484)])}), []
    send = lambda node: grid.push_messages([Message(content, node, "train")])[0]
    waiting = [send(node) for node in grid.get_node_ids()]
    while len(arrivals) < 20:
        time.sleep(1)
        for reply in grid.pull_messages(waiting):
            waiting.remove(reply.metadata.reply_to_message_id)
            arrivals.append([reply.content["m"]["own"], time.monotonic()])
            waiting.append(send(reply.metadata.src_node_id))
    report(arrivals=arrivals[:20])
"""
DEVICES = """\ufeffPartition;Seconds per example;download-mbps;upload-mbps;seconds-per-message
0;0,5;8;0,8;1

1;0,1;0,4;;2
2;100;8;8;0
"""
# For each of those, the download, the work and the upload.
TIMES = [0.1 + (1 + 5) + 1, 2 + (2 + 2) + 0, 0.1 + 3000 + 0.1]
DRAWN = 'seconds-per-example="lognormal(-2, 1)" upload-mbps="uniform(0.1, 1)"'


def app(sandbox, server=STRATEGY):
    config = {"nap": 0.0, "rounds": 3, "timeout": 3600.0}
    return write_app(sandbox, CLIENT, server, config=config)


def devices(sandbox, text=DEVICES):
    (sandbox.path / "devices.csv").write_text(text)
    return "--devices=devices.csv"


def curves(sandbox, *metrics):
    """Of the latest run."""
    umbel = Umbel(sandbox, sandbox.path / ".umbel")
    flags = [f"--metric={name}" for name in metrics]
    rows = umbel.json("metrics", next(iter(umbel.runs())), "--curves", *flags)
    return [[row["value"] for row in rows if row["metric"] == name] for name in metrics]


def drawn_times(sandbox):
    (file,) = sandbox.path.glob(".umbel/**/umbel_devices.csv")
    rows = csv.DictReader(io.StringIO(file.read_text()))
    return [
        float(row["seconds-per-example"]) * 10 * (own + 1) + MEGABITS / float(row["upload-mbps"])
        for own, row in enumerate(rows)
    ]


def test_a_round_lasts_as_long_as_its_slowest_device_with_what_that_sleeps(sandbox):
    simulate(sandbox, app(sandbox), 3, devices(sandbox), "-c", "nap=100.0").expect(0)
    seconds, times = curves(sandbox, "round.seconds", "server.time")
    assert seconds == pytest.approx([TIMES[2] + 200] * 3)
    assert times == pytest.approx([(TIMES[2] + 200) * at for at in range(4)])


def test_a_timeout_counts_only_those_that_are_in_time(sandbox):
    done = simulate(sandbox, app(sandbox), 3, devices(sandbox), "-c", "timeout=6.5").expect(0)
    # Partition 0 is still busy when the next round begins, and falls further behind.
    assert report_in(done.stdout)["seen"] == [[1]] * 3
    assert curves(sandbox, "round.seconds", "round.late") == [[6.5] * 3, [2] * 3]


@pytest.mark.parametrize("is_drawn", [False, True], ids=["fixed", "drawn"])
def test_a_polling_loop_gets_replies_in_the_order_of_their_arrival(sandbox, is_drawn):
    flags = [f"--devices={DRAWN}", "--seed=1"] if is_drawn else [devices(sandbox)]
    done = simulate(sandbox, app(sandbox, POLLING), 3, *flags, SEVERAL).expect(0)
    times, expected = drawn_times(sandbox) if is_drawn else TIMES, []
    due = dict(enumerate(times))
    for now in range(1, 500):
        for own in sorted((it for it in due if due[it] <= now + 1e-9), key=due.get):
            expected.append([own, now])
            due[own] = now + times[own]
    assert report_in(done.stdout)["arrivals"] == expected[:20]


def test_dropouts_are_counted_and_neither_workers_nor_a_resume_change_anything(sandbox):
    names = "server.model", "round.seconds", "round.dropouts", "train.count"
    flags = [f"--devices={DRAWN} dropout=0.3", "--seed=3", "-c", "timeout=60.0 rounds=5"]
    done = simulate(sandbox, app(sandbox), 8, *flags, ONE_WORKER).expect(0)
    _, seconds, dropouts, _ = unbroken = curves(sandbox, *names)
    times, seen = drawn_times(sandbox), report_in(done.stdout)["seen"]
    assert max(times) < 60
    assert 0 < sum(dropouts) < 25
    assert dropouts == [8 - len(each) for each in seen]
    assert seconds == pytest.approx([60 if lost else max(times) for lost in dropouts])
    assert "warning" not in done.stderr

    simulate(sandbox, app(sandbox), 8, *flags, SEVERAL, env={"KILLED_IN": "4"}).expect(Exit.FAILED)
    umbel = Umbel(sandbox, sandbox.path / ".umbel", RELEASES[0])
    assert (
        "after round" in umbel.call("resume", next(iter(umbel.runs())), "--wait").expect(0).output
    )
    assert curves(sandbox, *names) == unbroken


def test_a_strategy_waits_for_nodes_to_come_online(sandbox):
    file = "partition,seconds-per-message,availability\n0,600,01:00-03:00\n1,60,02:00-02:15\n"
    simulate(sandbox, app(sandbox), 2, devices(sandbox, file), "-c", "rounds=3").expect(0)
    hour, (times, counts) = 3600, curves(sandbox, "server.time", "train.count")
    assert times == [0, 2 * hour + 600, 2 * hour + 1200, 26 * hour + 600]
    assert counts == [2, 2, 2]


def test_a_real_fault_is_no_dropout(sandbox):
    client = CLIENT.replace("    began =", "    assert own != 1\n    began =")
    config = {"nap": 0.0, "rounds": 1, "timeout": 3600.0}
    faulty = write_app(sandbox, client, STRATEGY, config=config)
    assert "AssertionError" in simulate(sandbox, faulty, 3, devices(sandbox)).expect(0).stderr
    assert curves(sandbox, "round.dropouts") == [[0]]


def test_slowdown_marks_a_run_as_not_repeatable(sandbox):
    done = simulate(sandbox, app(sandbox), 2, "--devices=slowdown=1000").expect(0)
    assert "not repeatable" in done.stderr
    assert min(curves(sandbox, "round.seconds")[0]) > 0.05


def test_a_missing_partition_is_refused_before_anything_runs(sandbox):
    refused = simulate(sandbox, app(sandbox), 4, devices(sandbox)).expect(Exit.USAGE)
    assert "devices.csv, line 5: partition 3 is missing" in refused.stderr


def test_a_sweep_varies_a_column_and_the_file_is_part_of_the_fingerprint(sandbox):
    devices(sandbox)
    (sandbox.path / "c.toml").write_text(f"""
        name = "c"
        app = "{app(sandbox)}"
        sweep.simulation.devices.seconds-per-example = [0.0, 1.0]
        simulation = {{ num-supernodes = 3, devices = "devices.csv" }}
    """)

    def umbel(*words):
        return sandbox.run("umbel", [UMBEL, "campaign", *words], release=RELEASES[0])

    umbel("run", "c.toml", "--local=3").expect(0)
    table = umbel("results", "c.toml", "--metric=round.seconds", "--format=json").expect(0)
    assert [row["metrics"]["round.seconds"] for row in table.json()] == pytest.approx([4, 30.2])
    assert "simulated clock" in table.stderr
    devices(sandbox, DEVICES.replace("100", "99"))
    assert "devices.csv" in umbel("run", "c.toml", "--local=3").expect(Exit.USAGE).stderr
