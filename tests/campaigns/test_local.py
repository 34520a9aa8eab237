"""`umbel campaign run --local` with stock SuperNodes and ServerApps."""

import os
import signal

import pytest

from campaigns.lab import Lab
from harness import RELEASES, Exit, wait_until

OLD, NEW = RELEASES


@pytest.mark.parametrize("release", [pytest.param(OLD, marks=pytest.mark.slow), NEW], ids=str)
def test_a_killed_server_app_is_retried_and_an_apps_own_error_is_not(sandbox, release):
    lab = Lab(sandbox, release)
    lab.write("[sweep]\nseed = [1, -1]\n[policy]\nchdir = true")
    lab.hold(1)
    driver = lab.start("campaign", "run", "mia.toml", "lr=0.5", "--local", 1)
    os.kill(driver.wait_for(lambda: lab.reached(1), "the first run"), signal.SIGTERM)
    lab.attempt(1, 2)
    lab.let_go(1)
    driver.expect(Exit.FAILED)

    assert "run 1 (seed=1) is tried again" in driver.stderr
    assert "campaign mia failed (1 of 2 runs completed, 1 failed)" in driver.stderr
    good, bad = lab.results()
    assert (good["status"], len(good["attempts"])) == ("completed", 2)
    assert good["metrics"]["train.loss"] == 0.5
    assert (bad["status"], len(bad["attempts"])) == ("failed", 1)
    assert "a seed must not be negative" in bad["details"]
    assert "seed 1 had 1 replies" in lab.campaign("logs", 1).expect(0).stdout
    assert "umbel: run failed" in lab.campaign("logs", 1, "--attempt", 1).expect(0).stdout
    model = lab.state / "campaigns/mia/outputs" / good["run"] / "final_model.txt"
    assert model.read_text() == "seed 1"
    assert not (lab.path / "final_model.txt").exists()
    assert driver.descendants() == []

    # Between two jobs, with no server running.
    retried = lab.campaign("retry", "--format", "json").expect(0).json()
    assert (retried["status"], retried["queued"]) == ("suspended", 1)

    # An edited campaign file is not a changed app, and edited code is.
    lab.write("[sweep]\nseed = [1]")
    assert "starting" not in lab.campaign("run", "lr=0.5", "--local", 1).expect(0).stderr
    with (lab.path / "swept/apps.py").open("a") as code:
        code.write("# edited\n")
    assert "in swept/apps.py" in lab.campaign("run", "--local", 1).expect(Exit.USAGE).stderr


@pytest.mark.slow
def test_after_kill_9_the_same_command_redoes_the_interrupted_run(sandbox, release):
    lab = Lab(sandbox, release)
    lab.write("[sweep]\nseed = [1, 2]\n[policy]\nretries = 0")
    lab.hold(2)
    driver = lab.start("campaign", "run", "mia.toml", "--local", 1, "--recycle")
    driver.wait_for(lambda: lab.reached(2), "the second run")
    driver.kill()
    wait_until(lambda: not driver.descendants(), "the nodes and the ServerApp to end")
    assert lab.status()["status"] == "suspended"

    lab.let_go(2)
    lab.campaign("run", "--local", 1).expect(0)
    assert lab.ledger() == [1, 2]


def test_a_placement_that_the_jobs_nodes_cannot_meet_is_refused(sandbox):
    lab = Lab(sandbox)
    lab.write("[placement]\nmin-nodes = 3")
    lab.release = OLD
    refused = lab.campaign("run", "--local", 2).expect(Exit.USAGE)
    assert "asks for 3 nodes, but this job has only local-0, local-1" in refused.stderr
    assert "SLURM_JOB_ID is not set" in lab.campaign("run", "--slurm").expect(Exit.USAGE).stderr
