"""The examples, and scripts/demo."""

import re
import shutil

import pytest

from harness import DIGITS, PATIENCE, ROOT, UMBEL, Cluster, Release, Umbel, write_app


def test_the_readmes_first_command_runs_a_campaign_to_its_table(sandbox):
    first_block = re.search(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    demo, tests = (line.split("#")[0].strip() for line in first_block.splitlines())
    assert (demo, tests) == ("scripts/demo", "scripts/test")

    clone = sandbox.dir("clone")
    for folder in ("scripts", "examples"):
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns(".umbel"))
    (clone / ".venvs").symlink_to(ROOT / ".venvs")
    # In the place of a second build, this cargo supplies the binary that is under test.
    cargo = sandbox.dir("bin") / "cargo"
    cargo.write_text(f'#!/bin/sh\nmkdir -p target/debug && ln -sf "{UMBEL}" target/debug/umbel\n')
    cargo.chmod(0o755)
    env = {"PATH": f"{cargo.parent}:/usr/bin:/bin", "CARGO_TARGET_DIR": ""}

    def table():
        command = sandbox.start("demo", [clone / demo], env=env)
        printed = command.expect(0, timeout=3 * PATIENCE).stdout
        assert not command.descendants()
        return printed

    first = table()
    header, *rows = (line.split() for line in first.splitlines())
    assert {"learning-rate", "local-steps", "server.accuracy"} <= set(header)
    assert ["completed" in row for row in rows] == [True] * 4
    assert table() == first


@pytest.mark.full
def test_the_example_learns_on_three_local_nodes(sandbox, release):
    umbel = Umbel(sandbox, sandbox.path / "state", release)
    command = umbel.start("run", DIGITS, "--local", 3, "--wait", "--run-config", "rounds=3")
    log = command.expect(0, timeout=3 * PATIENCE).stdout

    accuracies = [float(score) for score in re.findall(r"round \d: test accuracy (.+)%", log)]
    assert len(accuracies) == 4
    assert accuracies == sorted(set(accuracies))
    # A node that trains alone stays near 40%.
    assert accuracies[-1] > 75
    assert log.count("Received 3 results and 0 failures") == 3
    assert not command.descendants()


@pytest.mark.slow
def test_the_pytorch_example_gives_the_same_bits_with_loader_workers_on_any_runner(sandbox):
    umbel = Umbel(sandbox, sandbox.path / "state", Release("1.42.0+torch").installed())
    models = []
    for runner in ("fresh", "warm"):
        words = ["--local", 3, "--runner", runner, "-c", "loader-workers=2", "--format", "json"]
        command = umbel.call("run", ROOT / "examples/spirals", *words).expect(0)
        assert float(re.findall(r"test accuracy (.+)%", command.stderr)[-1]) > 90
        assert "imports libraries anew" not in command.stderr
        (model,) = sandbox.path.glob(f"state/local/*/outputs/{command.json()['id']}/*.npz")
        models.append(model.read_bytes())
    assert models[0] == models[1]


@pytest.mark.slow
def test_unseeded_pytorch_draws_differ_and_its_threads_work_at_import(sandbox):
    release, env = Release("1.42.0+torch").installed(), {"OMP_NUM_THREADS": "2"}
    client = """
        import torch

        total = float((torch.ones(600, 600) @ torch.ones(600, 600)).sum())

        @client.query()
        def query(message, context):
            return answer(message, total=total, draw=float(torch.rand(1, dtype=torch.float64)))
    """
    server = """
        @server.main()
        def main(grid, context):
            report(answers=[ask(grid)[0] for _ in range(4)])
    """
    answers = Cluster(sandbox, release, nodes=1, env=env).report(write_app(sandbox, client, server))
    assert {answer["total"] for answer in answers["answers"]} == {600.0**3}
    assert len({answer["draw"] for answer in answers["answers"]}) == 4
