"""Node and network faults under `umbel node`. The numbers are those of docs/recovery.md."""

import os
import signal

import pytest

from faults import injuries
from faults.site import Site, timed
from harness import is_alive, wait_until


@pytest.fixture(scope="module")
def site(shared_sandbox, release):
    """Default deadlines. One site takes fault after fault, and nothing mends it by hand."""
    return Site(shared_sandbox, release, supervised=True)


def survive(site, injury):
    bystander = site.nodes[1]
    before = bystander.restarts
    with timed("the run with the fault"):
        injury(site, site.victim)
    site.expect_next_run_whole()
    assert bystander.restarts == before
    assert len(site.umbel.nodes("--all")) == len(site.nodes)


def test_01_client_app_killed(site):
    survive(site, injuries.kill_client_app)


@pytest.mark.slow
def test_01_client_app_calls_sys_exit(site):
    survive(site, injuries.exit_client_app)


@pytest.mark.slow
def test_01_client_app_killed_beside_one_that_stayed(site):
    """Old releases never end a ClientApp that leaves a thread running."""
    gate = site.gate()
    (gate.path / "stay-1-0").touch()
    gate.hold(2, 0)
    run = site.submit(gate=gate.path, rounds=2)
    os.kill(gate.wait_for(2, 0), signal.SIGKILL)
    site.expect_loss(run, site.victim, "ClientApp was killed by signal 9")
    site.expect_next_run_whole()
    assert not is_alive(gate.wait_for(1, 0))


@pytest.mark.slow
def test_02_client_app_terminated(site):
    survive(site, injuries.terminate_client_app)


def test_03_superexec_killed_between_runs(site):
    survive(site, injuries.kill_idle_superexec)


@pytest.mark.slow
def test_04_client_app_never_returns(sandbox, release):
    site = Site(sandbox, release, "--answer-timeout", "30s", supervised=True, nodes=1)
    held = site.hold(site.victim)
    site.expect_loss(held.run, site.victim, "answer")
    site.expect_next_run_whole()
    assert not is_alive(held.pid)


def test_05_stop_during_training(site):
    survive(site, injuries.stop_during_training)


@pytest.mark.slow
def test_07_pull_response_lost(site):
    survive(site, injuries.lose_pull_response)


@pytest.mark.slow
def test_08_connection_black_holed(site):
    survive(site, injuries.black_hole_connection)


@pytest.mark.slow
def test_10_supernode_frozen(site):
    held = site.hold(site.victim)
    site.victim.program("flower-supernode").suspend()
    site.expect_loss(held.run, site.victim, "SuperNode made no call")
    site.expect_next_run_whole()


@pytest.mark.slow
def test_11_supernode_killed(site):
    survive(site, injuries.kill_supernode)


@pytest.mark.slow
def test_supernode_exits_with_status_0(site):
    survive(site, injuries.terminate_supernode)


def test_a_break_in_mid_download_and_mid_upload_costs_nothing(site):
    injuries.break_transfers(site, site.victim)


@pytest.mark.slow
def test_a_slow_trainer_and_an_outage_in_mid_reply_cause_no_restart(site):
    victim = site.victim
    restarts, known = victim.restarts, len(victim.events())
    held = site.hold(victim, rounds=2)
    # Longer than the supervisor's patience with a silent SuperNode or a missing reply.
    site.wait_for_heartbeats(victim, 4)
    with victim.link.down():
        held.release()
        wait_until(lambda: not is_alive(held.pid), "the ClientApp to finish")
        tries = victim.link.refusals
        wait_until(lambda: victim.link.refusals > tries + 4, "more calls into the gap")
    assert site.expect_whole(held.run)["short"] is None
    assert victim.restarts == restarts
    assert not {"offline", "stalled"} & {event["kind"] for event in victim.events()[known:]}
