"""`umbel executor` does for a server with --isolation process what its launcher would."""

import os
import signal
from pathlib import Path

import pytest

from harness import (
    RELEASES,
    SCRIPTED,
    SEEDED,
    UMBEL,
    Cluster,
    Exit,
    Server,
    Umbel,
    is_alive,
    model_digest,
    report_in,
    start_executor,
    wait_until,
    write_app,
)
from seeded.model import expected_digest
from storage.props import pulled

NEWEST = RELEASES[-1]
WRITING = """
    @server.main()
    def main(grid, context):
        import atexit

        folder = Path(os.environ["UMBEL_RUN_DIR"])
        (folder / "deep/er").mkdir(parents=True)
        (folder / "deep/er/large").write_bytes(bytes(range(256)) * 40_000)
        (folder / "empty").touch()
        (folder / "link").symlink_to("/etc/passwd")
        (folder / "metrics.jsonl").write_text('{"round": 1, "accuracy": 0.9}')
        atexit.register((folder / "late").write_text, "at exit")
        print("the last line")
"""


@pytest.fixture
def cluster(sandbox):
    return Cluster(sandbox, NEWEST, nodes=0, isolation="process")


def start_waiting_app(cluster):
    run = cluster.submit(SCRIPTED, ending="wait")
    return run, report_in(cluster.umbel.wait_for_log(run, "end of report"))


def test_it_trains_and_keeps_the_apps_own_figures_and_model(sandbox):
    cluster = Cluster(sandbox, RELEASES[0], isolation="process")
    run = cluster.submit(SEEDED)
    assert cluster.umbel.wait(run)["details"] == ""

    assert model_digest(cluster.umbel.logs(run)) == expected_digest()
    assert [row["round"] for row in cluster.umbel.json("metrics", run) if not row["node"]] == [1, 2]
    assert list(pulled(sandbox, cluster.umbel, run)) == ["umbel_final_model.npz"]
    assert not cluster.server.process.descendants()


def test_the_log_and_outputs_are_there_when_the_run_has_ended(sandbox, release, runner):
    server = Server(sandbox, None, "--isolation", "process").start()
    start_executor(sandbox, release, server.address, "--runner", runner)
    umbel = Umbel(sandbox, server.dir)
    run = umbel.submit(write_app(sandbox, server=WRITING))
    assert umbel.wait(run)["details"] == ""

    assert pulled(sandbox, umbel, run) == {
        "deep/er/large": bytes(range(256)) * 40_000,
        "empty": b"",
        "late": b"at exit",
        "metrics.jsonl": b'{"round": 1, "accuracy": 0.9}',
    }
    assert (umbel.logs(run).count("the last line"), f"runner: {runner}" in umbel.logs(run)) == (
        1,
        True,
    )
    assert [row["values"] for row in umbel.json("metrics", run)] == [{"accuracy": 0.9}]


def test_each_attempt_of_a_campaign_works_in_a_mirror_at_the_same_path(sandbox):
    server = Server(sandbox, None, "--isolation", "process").start()
    start_executor(sandbox, RELEASES[0], server.address)
    (notes := sandbox.dir("executor-cwd") / "notes").write_text("real")
    app = """
        @server.main()
        def main(grid, context):
            with open("notes", "a") as file:
                file.write(" and mine")
            paths = Path(os.environ["UMBEL_CHECKPOINT_DIR"], "paths")
            with paths.open("a") as file:
                print(os.getcwd(), os.environ["UMBEL_RUN_DIR"], file=file)
            if os.environ["UMBEL_ATTEMPT"] == "1":
                os.kill(os.getpid(), 9)
            report(paths=paths.read_text().splitlines())
    """
    file = sandbox.path / "mirrored.toml"
    file.write_text(f'name = "mirrored"\napp = "{write_app(sandbox, server=app)}"')
    umbel = Umbel(sandbox, server.dir)
    (row,) = umbel.json("campaign", "run", file)

    first, second = report_in(umbel.logs(row["run"]))["paths"]
    assert first == second
    assert pulled(sandbox, umbel, row["run"]) == {"notes": b"real and mine"}
    assert notes.read_text() == "real"
    wait_until(lambda: not Path(first.split()[1]).parents[2].exists(), "its folder to be removed")


def test_each_bad_end_is_explained(cluster):
    run = cluster.submit(SCRIPTED, ending="raise")
    assert "the script says to raise" in cluster.umbel.wait(run, Exit.FAILED)["details"]

    run, report = start_waiting_app(cluster)
    os.kill(report["pid"], signal.SIGKILL)
    assert "signal 9" in cluster.umbel.wait(run, Exit.FAILED)["details"]

    run, report = start_waiting_app(cluster)
    cluster.umbel.json("stop", run)
    wait_until(lambda: not cluster.executor.descendants(), "the app's processes to end")
    cluster.umbel.wait(run, Exit.STOPPED)

    run, report = start_waiting_app(cluster)
    assert cluster.executor.terminate() == 0
    assert "its executor was shut down" in cluster.umbel.wait(run, Exit.FAILED)["details"]
    assert not is_alive(report["pid"])


def test_a_killed_executor_takes_its_apps_along(cluster):
    _, report = start_waiting_app(cluster)
    cluster.executor.kill()
    wait_until(lambda: not is_alive(report["pid"]), "the app to be ended")


def test_it_finds_a_secured_server_through_its_directory(sandbox):
    state = sandbox.path / "state"
    sandbox.run("init", [UMBEL, "init", "--dir", state]).expect(0)
    sandbox.start("server", [UMBEL, "serve", "--dir", state, "--port", 0, "--isolation", "process"])
    command = [UMBEL, "executor", "--dir", state]
    (sandbox.path / "wrong").write_text("another secret")
    wrong = sandbox.run(
        "wrong", [*command, "--superexec-auth-secret-file", "wrong"], release=NEWEST
    )
    assert "another secret than the server's" in wrong.expect(1).stderr

    sandbox.start("executor", command, release=NEWEST)
    umbel = Umbel(sandbox, state)
    umbel.wait(umbel.submit(write_app(sandbox, server=WRITING)))


def test_it_is_told_of_a_server_that_starts_its_own_apps(sandbox):
    executor = start_executor(sandbox, NEWEST, Server(sandbox, None).start().address)
    assert "--isolation process" in executor.expect(1).stderr
