"""Which of a server's environments a ServerApp is started in."""

import pytest

from campaigns.lab import SWEPT, Lab
from harness import Exit, Server, Umbel
from harness.wire import fab_bytes


def environment(sandbox, name, version):
    """Its ServerApp only says where it is."""
    sandbox.dir(f"{name}/lib/python3.11/site-packages/flwr-{version}.dist-info")
    program = sandbox.dir(f"{name}/bin") / "flwr-serverapp"
    program.write_text(f'#!/bin/sh\necho "started in {name}"\n[ "$1" = --help ]\n')
    program.chmod(0o755)
    return f"--app-env={name}={sandbox.path / name}"


@pytest.fixture
def server(sandbox):
    flags = [environment(sandbox, "old", "1.22.0"), environment(sandbox, "new", "1.42.0")]
    return Server(sandbox, None, *flags).start()


def run_app(sandbox, server, requirement, *flags):
    project = (SWEPT / "pyproject.toml").read_text()
    project = project.replace("dependencies = []", f'dependencies = ["{requirement}"]')
    fab = sandbox.path / "app.fab"
    fab.write_bytes(fab_bytes({"pyproject.toml": project}))
    return Umbel(sandbox, server.dir).call("run", fab, "--wait", "--format", "json", *flags)


def test_the_run_or_else_its_requirement_chooses_and_the_run_records_it(sandbox, server):
    for requirement, flags, expected in [
        ("flwr>=1.30", [], ("new", "1.42.0")),
        ("flwr>=1.21", [], ("old", "1.22.0")),
        ("flwr>=1.21", ["--app-env", "new"], ("new", "1.42.0")),
    ]:
        run = run_app(sandbox, server, requirement, *flags).expect(Exit.FAILED).json()
        assert (run["app_env"], run["flwr"]) == expected
        assert f"started in {expected[0]}" in run["details"]
    server.stop()
    assert Umbel(sandbox, server.dir).runs()[run["id"]]["app_env"] == "new"


def test_a_wish_that_no_environment_meets_names_those_that_there_are(sandbox, server):
    unmet = run_app(sandbox, server, "flwr==1.30.0").expect(Exit.FAILED).json()["details"]
    assert "needs flwr==1.30.0, and the server has old (flwr 1.22.0), new (flwr 1.42.0)" in unmet
    unknown = run_app(sandbox, server, "flwr", "--app-env", "gpu").expect(Exit.USAGE).stderr
    assert all(name in unknown for name in ("gpu", "old", "new"))


def test_a_campaign_chooses_for_all_its_runs(sandbox, server):
    lab = Lab(sandbox, state=server.dir)
    lab.write("[sweep]\nseed = [1, 2]\n[policy]\nretries = 0")
    file = lab.path / "mia.toml"
    file.write_text(f'app-env = "new"\n{file.read_text()}')
    lab.campaign("run").expect(Exit.FAILED)
    assert [run["app_env"] for run in Umbel(sandbox, server.dir).runs().values()] == ["new"] * 2
