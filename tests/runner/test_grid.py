"""What a ServerApp gets from Umbel's own grid."""

from datetime import datetime

import pytest

from harness import RELEASES, Cluster, Exit, report_in, start_node, write_app

# Waits for a file if it is given one, and leaves a file when it has gone on.
WAITING = """
    @client.query()
    def query(message, context):
        config = message.content["config"]
        while config.get("after") and not os.path.exists(config["after"]):
            time.sleep(0.01)
        return answer(message, partition=context.node_config["partition-id"])
"""


def test_replies_come_in_the_order_of_their_messages(cluster, tmp_path):
    server = f"""
        @server.main()
        def main(grid, context):
            first, second = grid.get_node_ids()
            messages = [question(first, after="{tmp_path}/go")]
            messages += [question(second), question(second, n=2)]
            report(order=[facts(reply)["partition"] for reply in grid.send_and_receive(messages)])
    """
    run = cluster.submit(write_app(cluster.sandbox, WAITING, server))

    def count_replies():
        rounds = cluster.umbel.json("why", run)["rounds"]
        return sum(node["outcome"] == "replied" for each in rounds for node in each["participants"])

    cluster.server.process.wait_for(lambda: count_replies() == 2, "the second node's replies")
    (tmp_path / "go").touch()
    cluster.umbel.wait(run)
    assert report_in(cluster.umbel.logs(run)) == {"order": [0, 1, 1]}


def test_a_timeout_leaves_a_late_reply_for_a_later_pull(cluster, tmp_path):
    server = f"""
        @server.main()
        def main(grid, context):
            slow = question(grid.get_node_ids()[0], after="{tmp_path}/go")
            began = time.monotonic()
            in_time = list(grid.send_and_receive([slow], timeout=0.3))
            has_waited = time.monotonic() - began >= 0.3
            at_once = list(grid.pull_messages([slow.metadata.message_id]))
            Path("{tmp_path}/go").touch()
            while not (late := list(grid.pull_messages([slow.metadata.message_id]))):
                time.sleep(0.01)
            repeated = grid.pull_messages([slow.metadata.message_id])
            again = [facts(reply)["code"] for reply in repeated]
            report(all=[in_time, has_waited, at_once, [facts(reply) for reply in late], again])
    """
    report = cluster.report(write_app(cluster.sandbox, WAITING, server))
    assert report["all"] == [[], True, [], [{"partition": 0}], [3]]


def test_the_grid_draws_nothing_from_the_apps_generators(cluster):
    server = """
        @server.main()
        def main(grid, context):
            import threading

            random.seed(0)
            ask(grid)
            report(draw=random.random(), threads=threading.active_count())
    """
    report = cluster.report(write_app(cluster.sandbox, WAITING, server))
    assert report == {"draw": 0.8444218515250481, "threads": 1}


def test_the_app_knows_its_run_and_config(cluster):
    server = """
        @server.main()
        def main(grid, context):
            run = grid.run
            config = list(context.run_config.items())
            report(run=[str(run.run_id), run.fab_id, run.override_config], config=config)
    """
    app = write_app(cluster.sandbox, server=server, config={"z": 1, "model.depth": 2, "a": 0.5})
    run = cluster.submit(app, z=7)
    cluster.umbel.wait(run)
    assert report_in(cluster.umbel.logs(run)) == {
        "run": [run, "umbel/written", {"z": 7}],
        "config": [["z", 7], ["model.depth", 2], ["a", 0.5]],
    }


def test_the_run_has_the_fields_that_flower_fills(cluster):
    server = """
        @server.main()
        def main(grid, context):
            run = grid.run
            times = [run.pending_at, run.starting_at, run.running_at]
            report(times=times, status=run.status.status, end=run.finished_at)
    """
    facts = cluster.report(write_app(cluster.sandbox, server=server))
    submitted, claimed, started = map(datetime.fromisoformat, facts["times"])
    assert submitted <= claimed <= started
    assert (facts["status"], facts["end"]) == ("running", "")


def test_a_stop_runs_the_apps_finally_blocks(cluster, tmp_path):
    server = f"""
        @server.main()
        def main(grid, context):
            try:
                print("asking")
                ask(grid, after="{tmp_path}/never")
            except Exception:
                Path("{tmp_path}/caught").touch()
            finally:
                Path("{tmp_path}/finally").touch()
    """
    run = cluster.submit(write_app(cluster.sandbox, WAITING, server))
    cluster.umbel.wait_for_log(run, "asking")
    cluster.umbel.json("stop", run)
    cluster.server.process.wait_for((tmp_path / "finally").exists, "the app to unwind")
    assert not (tmp_path / "caught").exists()
    cluster.umbel.wait_for_ready_nodes(2)


def test_a_refused_message_raises_in_the_app(sandbox):
    cluster = Cluster(sandbox, RELEASES[0], "--max-object-bytes", "1MB", nodes=1)
    server = """
        @server.main()
        def main(grid, context):
            ask(grid, ballast=bytes(2_000_000))
    """
    ended = cluster.umbel.wait(cluster.submit(write_app(sandbox, WAITING, server)), Exit.FAILED)
    assert "--max-object-bytes" in ended["details"]


def test_a_frozen_app_goes_silent(sandbox):
    cluster = Cluster(sandbox, RELEASES[0], "--app-timeout", "7s", nodes=0)
    server = """
        @server.main()
        def main(grid, context):
            import signal

            os.kill(os.getpid(), signal.SIGSTOP)
    """
    ended = cluster.umbel.wait(cluster.submit(write_app(sandbox, server=server)), Exit.FAILED)
    assert "has not called for" in ended["details"]


def test_nodes_are_listed_by_name(sandbox):
    cluster = Cluster(sandbox, RELEASES[-1], nodes=0)
    names = ["gpu-10", "b", "gpu-9", "a"]
    for partition, name in enumerate(names):
        start_node(sandbox, cluster.release, cluster.server.address, partition, 4, name=name)
    cluster.umbel.wait_for_ready_nodes(4)
    server = """
        @server.main()
        def main(grid, context):
            report(names=[node.name for node in grid.get_nodes()], answers=ask(grid))
    """
    report = cluster.report(write_app(sandbox, WAITING, server))
    assert report["names"] == ["a", "b", "gpu-9", "gpu-10"]
    assert [names[answer["partition"]] for answer in report["answers"]] == report["names"]


@pytest.mark.slow
def test_a_slow_start_is_no_fault(sandbox):
    # It comes before all else in the node's Python, as a cold file system would.
    (sandbox.dir("cold") / "sitecustomize.py").write_text("import time; time.sleep(40)")
    cluster = Cluster(sandbox, RELEASES[-1], nodes=1, env={"PYTHONPATH": str(sandbox.dir("cold"))})
    server = """
        time.sleep(40)

        @server.main()
        def main(grid, context):
            report(answers=ask(grid))
    """
    run = cluster.submit(write_app(sandbox, "\n    time.sleep(40)" + WAITING, server))
    assert cluster.umbel.wait(run)["short"] is None
    assert report_in(cluster.umbel.logs(run)) == {"answers": [{"partition": 0}]}
