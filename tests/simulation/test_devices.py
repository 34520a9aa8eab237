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


THREADS = """
import concurrent.futures as futures, queue, threading

@server.main()
def main(grid, context):
    content, nodes = RecordDict({"arrays": ArrayRecord([np.zeros(1)])}), grid.get_node_ids()
    lock, events, seen = threading.Lock(), queue.Queue(), {}
    def train(own):
        grid.send_and_receive([Message(content, nodes[own], "train")])
        return since()
    def scene(name):
        nonlocal began
        began, seen[name] = time.monotonic(), []
        return seen[name].append
    since, began = lambda: time.monotonic() - began, 0

    note = scene("shared state")
    def work(own, count):
        for _ in range(count):
            train(own)
            with lock:
                note([own, since()])
                time.sleep(own)
    threads = [threading.Thread(target=work, args=each) for each in [(0, 4), (1, 2), (2, 1)]]
    [each.start() for each in threads], [each.join() for each in threads]

    note = scene("two workers")
    with futures.ThreadPoolExecutor(2) as pool:
        [note(each) for each in pool.map(train, [1, 0, 2])]

    note = scene("waits")
    with futures.ThreadPoolExecutor() as pool:
        fast, middle, slow = tasks = [pool.submit(train, own) for own in range(3)]
        slow.add_done_callback(events.put)
        while not fast.done():
            time.sleep(4)
        note(since())
        for wait in (lambda: middle.result(timeout=1.5), lambda: events.get(timeout=2),
                     lambda: list(futures.as_completed(tasks, timeout=10)), events.get):
            try:
                wait()
            except (futures.TimeoutError, queue.Empty):
                pass
            note(since())
    report(**seen)
"""
TEN_TWENTY_FIFTY = "partition,seconds-per-message\n0,10\n1,20\n2,50\n"


@pytest.mark.parametrize("flag", [SEVERAL, "--debug"])
def test_threads_take_turns_in_the_order_of_simulated_time(sandbox, flag):
    done = simulate(sandbox, app(sandbox, THREADS), 3, devices(sandbox, TEN_TWENTY_FIFTY), flag)
    assert report_in(done.expect(0).stdout) == {
        # At 20 s, the thread that has waited longer comes first, and holds the lock for a second.
        "shared state": [[0, 10], [1, 20], [0, 21], [0, 31], [1, 41], [0, 42], [2, 50]],
        "two workers": [20, 10, 60],
        "waits": [12, 13.5, 15.5, 25.5, 50],
    }
    assert "warning" not in done.stderr


OWN_LOOP = """
import pickle

@server.main()
def main(grid, context):
    saved = Path(os.environ["UMBEL_CHECKPOINT_DIR"], "state")
    model, number, waiting = pickle.loads(saved.read_bytes()) if saved.exists() else (0, 0, None)
    def send(node):
        content = RecordDict({"arrays": ArrayRecord([np.full(12_484, model, float)])})
        return grid.push_messages([Message(content, node, "train")])[0]
    waiting = waiting or [send(node) for node in grid.get_node_ids()]
    while number < 6:
        time.sleep(1)
        for reply in grid.pull_messages(waiting):
            waiting.remove(reply.metadata.reply_to_message_id)
            model, number = (model + reply.content["arrays"]["0"].numpy()[0]) / 2, number + 1
            waiting.append(send(reply.metadata.src_node_id))
            with Path(os.environ["UMBEL_RUN_DIR"], "metrics.jsonl").open("a") as file:
                print(json.dumps({"round": number, "model": model}), file=file)
            saved.write_bytes(pickle.dumps((model, number, waiting)))
            if str(number) == os.environ.get("KILLED_IN"):
                os.kill(os.getpid(), 9)
"""


def test_a_loop_that_saves_itself_has_its_own_rounds_costs_and_goes_on_alike(sandbox):
    names = "server.model", "round.seconds", "round.bytes-received"
    words = [app(sandbox, OWN_LOOP), 3, devices(sandbox, TEN_TWENTY_FIFTY), "--seed=1"]
    simulate(sandbox, *words).expect(0)
    unbroken = curves(sandbox, *names)
    # Two replies arrive at 20 s, and two at 40 s.
    assert unbroken[1:] == [[10, 10, 0, 10, 10, 0], [100_000 * it for it in (1, 2, 0, 1, 2, 0)]]
    simulate(sandbox, *words, env={"KILLED_IN": "4"}).expect(Exit.FAILED)
    umbel = Umbel(sandbox, sandbox.path / ".umbel", RELEASES[0])
    assert "over" not in umbel.call("resume", next(iter(umbel.runs())), "--wait").expect(0).stderr
    assert curves(sandbox, *names) == unbroken


@pytest.mark.parametrize(("exchanges", "seconds"), [(1, [50, 50, 50]), (2, [])])
def test_lines_that_are_written_at_the_end_give_no_round_a_wrong_time(sandbox, exchanges, seconds):
    server = f"""
        @server.main()
        def main(grid, context):
            content = RecordDict({{"arrays": ArrayRecord([np.zeros(1)])}})
            for _ in range(3 * {exchanges}):
                grid.send_and_receive([Message(content, it, "train") for it in grid.get_node_ids()])
            lines = [json.dumps({{"round": at, "loss": 1}}) + "\\n" for at in (1, 2, 3)]
            Path(os.environ["UMBEL_RUN_DIR"], "metrics.jsonl").write_text("".join(lines))
    """
    simulate(sandbox, app(sandbox, server), 3, devices(sandbox, TEN_TWENTY_FIFTY)).expect(0)
    if seconds:
        assert curves(sandbox, "round.seconds") == [seconds]
    else:
        with pytest.raises(AssertionError, match="no run has a metric"):
            curves(sandbox, "round.seconds")


def test_a_strategy_waits_for_nodes_to_come_online(sandbox):
    file = "partition,seconds-per-message,availability\n0,600,01:00-03:00\n1,60,02:00-02:15\n"
    simulate(sandbox, app(sandbox), 2, devices(sandbox, file), "-c", "rounds=3").expect(0)
    hour, (times, counts) = 3600, curves(sandbox, "server.time", "train.count")
    assert times == [0, 2 * hour + 600, 2 * hour + 1200, 26 * hour + 600]
    assert counts == [2, 2, 2]
    assert curves(sandbox, "round.seconds") == [[2 * hour + 600, 600, 24 * hour - 600]]


def test_a_real_fault_is_no_dropout(sandbox):
    client = CLIENT.replace("    began =", "    assert own != 1\n    began =")
    config = {"nap": 0.0, "rounds": 1, "timeout": 3600.0}
    faulty = write_app(sandbox, client, STRATEGY, config=config)
    assert "AssertionError" in simulate(sandbox, faulty, 3, devices(sandbox)).expect(0).stderr
    assert curves(sandbox, "round.dropouts") == [[0]]


def test_a_client_that_times_its_own_work_is_warned_of(sandbox):
    client = CLIENT.replace('"began": began', '"train-time": time.monotonic() - began')
    timing = write_app(sandbox, client, STRATEGY, config={"nap": 0, "rounds": 1, "timeout": 3600})
    assert "`train-time` is next to" in simulate(sandbox, timing, 3, devices(sandbox)).stderr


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
