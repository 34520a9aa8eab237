"""A run's log has each line once."""

from harness import SNIPPET, Cluster, wait_until
from harness.wire import WireRun
from survival.props import GRPC_RELEASE, HTTP_RELEASE


def test_a_push_whose_answer_is_lost_doubles_no_line(sandbox):
    cluster, done = Cluster(sandbox, GRPC_RELEASE, nodes=0, runner="stock"), sandbox.path / "done"
    # This is what the ServerApp's uploader does after a kill between a commit and its answer.
    code = f"""
import itertools, time, grpc
from flwr.proto.log_pb2 import PushLogsRequest
address = next(w for w in open("/proc/self/cmdline").read().split("\\0") if w.startswith("127."))
push = grpc.insecure_channel(address).unary_unary("/flwr.proto.ServerAppIo/PushLogs")
print("line 0")
run = int(Path(os.environ["UMBEL_RUN_DIR"]).name)
push(PushLogsRequest(run_id=run, logs=["line 0\\n"]).SerializeToString())
for number in itertools.takewhile(lambda _: not Path("{done}").exists(), itertools.count(1)):
    # In one write, so that a warning from Flower's threads cannot land inside the line.
    print(f"line {{number}}\\n", end="")
    time.sleep(0.002)
print(f"the last was {{number}}\\n", end="")
"""
    run = cluster.submit(SNIPPET, code=code)
    for _ in range(5):
        size = len(cluster.umbel.wait_for_log(run, "line 1"))
        wait_until(lambda size=size: len(cluster.umbel.logs(run)) > size, "the log to grow")
        cluster.server.kill()
        cluster.server.start()
    done.touch()
    cluster.umbel.wait(run)

    log = cluster.umbel.logs(run).splitlines()
    (last,) = (int(line.split()[-1]) for line in log if line.startswith("the last was"))
    assert [line for line in log if line.startswith("line")] == [
        f"line {number}" for number in range(last + 1)
    ]


def test_the_lines_after_a_huge_one_are_there_when_the_run_has_ended(sandbox):
    cluster = Cluster(sandbox, HTTP_RELEASE, nodes=0)
    code = 'print("é" * 35_000_000); os.write(1, b"from C \\xff\\n"); print("accuracy 0.9")'
    log = cluster.train(SNIPPET, code=code)
    assert log.count("é") == 35_000_000
    assert "\nfrom C \ufffd\naccuracy 0.9\n" in log[-5000:]


def test_an_outside_app_goes_on_logging_after_a_push_that_is_too_large(sandbox, release):
    played = WireRun(sandbox, release)
    played.app.call("PushLogs", run_id=played.id, logs=["before\n", "x" * 70_000_000])
    played.app.log("after\n")
    before, notice, after = played.umbel.logs(played.id).splitlines()
    assert (before, after) == ("before", "after")
    assert "which were dropped" in notice
