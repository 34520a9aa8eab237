"""`umbel link`, in a copy of an environment's scripts."""

import shutil

import pytest

from harness import RELEASES, UMBEL, Exit


@pytest.fixture
def environment(sandbox):
    for name in ("flwr", "flower-superlink"):
        shutil.copy(RELEASES[0].bin / name, sandbox.dir("env/bin"))
    return sandbox.path / "env"


def link(sandbox, environment, *flags):
    return sandbox.run("link", [UMBEL, "link", *flags], env={"PATH": str(environment / "bin")})


def contents(environment):
    return {
        path.name: path.readlink() if path.is_symlink() else path.read_bytes()
        for path in (environment / "bin").iterdir()
    }


def test_it_links_and_undoes_however_often_it_is_told_to(sandbox, environment):
    before = contents(environment)
    for _ in range(2):
        link(sandbox, environment).expect(0)
        version = sandbox.run("version", [environment / "bin/flower-superlink", "--version"])
        assert "umbel" in version.expect(0).stdout
    for _ in range(2):
        link(sandbox, environment, "--undo").expect(0)
        assert contents(environment) == before


def test_it_knows_the_script_of_each_release(sandbox, release):
    shutil.copy(release.bin / "flower-superlink", sandbox.dir("env/bin"))
    sandbox.run("link", [UMBEL, "link", "--env", "env"]).expect(0)
    assert (sandbox.path / "env/bin/flower-superlink").resolve() == UMBEL.resolve()


@pytest.mark.parametrize("links_again", [False, True])
def test_undoing_never_brings_back_the_script_of_an_earlier_flwr(sandbox, environment, links_again):
    link(sandbox, environment).expect(0)
    script = environment / "bin/flower-superlink"
    script.unlink()
    shutil.copy(RELEASES[1].bin / script.name, script)
    if links_again:
        link(sandbox, environment).expect(0)

    link(sandbox, environment, "--undo").expect(0)
    assert contents(environment).keys() == {"flwr", script.name}
    assert script.read_bytes() == (RELEASES[1].bin / script.name).read_bytes()


def test_a_link_to_an_umbel_that_is_gone_is_undone(sandbox, environment):
    before = contents(environment)
    link(sandbox, environment).expect(0)
    script = environment / "bin/flower-superlink"
    script.unlink()
    script.symlink_to(sandbox.path / "gone/umbel")
    link(sandbox, environment, "--undo").expect(0)
    assert contents(environment) == before


def test_a_script_that_is_not_flwrs_is_left_alone(sandbox, environment):
    (environment / "bin/flower-superlink").write_text('#!/bin/sh\nexec pyenv exec "$0" "$@"\n')
    before = contents(environment)
    assert "--env" in link(sandbox, environment).expect(Exit.USAGE).stderr
    assert contents(environment) == before


def test_an_environment_without_flwr_is_named(sandbox):
    assert "not on PATH" in link(sandbox, sandbox.path).expect(Exit.USAGE).stderr
    refused = link(sandbox, sandbox.path, "--env", "nowhere").expect(Exit.USAGE)
    assert "nowhere/bin/flower-superlink" in refused.stderr
