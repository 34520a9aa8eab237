"""The ServerApps that Umbel starts itself: where they run and how their ends are reported."""

import os
import shutil
import signal

import pytest

from harness import (
    BROKEN,
    SCRIPTED,
    Cluster,
    Exit,
    Flwr,
    Sandbox,
    Server,
    Umbel,
    is_alive,
    report_in,
    wait_until,
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, release, runner):
    with Sandbox(tmp_path_factory.mktemp(f"launch-{runner}-")) as sandbox:
        yield Cluster(sandbox, release, nodes=0, runner=runner)


def start_waiting_app(cluster):
    run = cluster.submit(SCRIPTED, ending="wait")
    return run, report_in(cluster.umbel.wait_for_log(run, "end of report"))


def assert_failure_is_explained(server, umbel, flwr, run, *phrases):
    """The run fails, long before any deadline, and each place that a user looks has the cause."""
    places = {
        "details": umbel.wait(run, Exit.FAILED)["details"],
        "flwr log": flwr.log(run).expect(0).stdout,
        "server log": server.log,
    }
    for place, text in places.items():
        for phrase in phrases:
            assert phrase in text, f"{phrase!r} is missing from the {place}:\n{text}"


def test_an_app_runs_in_its_own_process_group_and_the_servers_directory(cluster):
    report = report_in(cluster.train(SCRIPTED))
    assert report["cwd"] == str(cluster.server.cwd)
    assert report["group"] != os.getpgid(cluster.server.process.pid)


def test_a_stop_ends_the_app_and_its_children(cluster):
    run, report = start_waiting_app(cluster)
    assert is_alive(report["pid"])
    assert is_alive(report["child"])

    cluster.umbel.json("stop", run)
    wait_until(lambda: not cluster.server.process.descendants(), "the app's processes to end")


def test_a_killed_app_fails_its_run_and_leaves_no_children(cluster):
    run, report = start_waiting_app(cluster)
    os.kill(report["pid"], signal.SIGKILL)

    phrases = ("signal 9", "the script says to wait")
    assert_failure_is_explained(cluster.server, cluster.umbel, cluster.flwr, run, *phrases)
    wait_until(lambda: not is_alive(report["child"]), "the app's child to end")


@pytest.mark.parametrize(
    ("app", "config", "phrases"),
    [
        (SCRIPTED, {"ending": "exit"}, ["status 7", "the script says to exit"]),
        (SCRIPTED, {"ending": "raise"}, ["status 1", "the script says to raise"]),
        (BROKEN, {}, ["status 1", "No module named 'a_module_nobody_installed'"]),
    ],
    ids=["exit", "exception", "bad-import"],
)
def test_an_app_that_ends_badly_fails_its_run(cluster, app, config, phrases):
    run = cluster.submit(app, **config)
    assert_failure_is_explained(cluster.server, cluster.umbel, cluster.flwr, run, *phrases)


def test_a_server_without_flwr_fails_the_run(sandbox, release):
    server = Server(sandbox, None, env={"PATH": str(sandbox.dir("empty"))}).start()
    flwr = Flwr(sandbox, release, server.address)
    run = flwr.submit(SCRIPTED)
    umbel = Umbel(sandbox, server.dir)
    assert_failure_is_explained(server, umbel, flwr, run, "flwr-serverapp", "PATH")


def test_a_flwr_that_cannot_be_imported_fails_the_run(sandbox, release):
    shadow = sandbox.dir("shadow")
    (shadow / "numpy.py").write_text("raise ImportError('this numpy is damaged')")
    server = Server(sandbox, release, env={"PYTHONPATH": str(shadow)}).start()
    flwr = Flwr(sandbox, release, server.address)
    run = flwr.submit(SCRIPTED)
    umbel = Umbel(sandbox, server.dir)
    assert_failure_is_explained(server, umbel, flwr, run, "status 1", "this numpy is damaged")


def test_what_an_app_prints_does_not_decide_its_outcome(cluster, tmp_path):
    app = shutil.copytree(BROKEN, tmp_path / "quitter")
    code = """
import os
client = server = None
# `flwr build` imports this too.
if "UMBEL_RUN_DIR" in os.environ:
    print("Failed to push task output", flush=True)
    os._exit(0)
"""
    for module in app.glob("*/*.py"):
        module.write_text(code)
    ended = cluster.umbel.wait(cluster.submit(app), Exit.FAILED)
    assert "status 0 before the end of its work" in ended["details"]
