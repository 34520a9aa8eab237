"""Node and network faults with no supervisor. The numbers are those of docs/recovery.md."""

import os
import signal

import pytest

from faults.link import DOWN, UP
from faults.site import HERE, Site, timed
from harness import RELEASES, Exit, Release, wait_until

IMPATIENT = ("--report-after", "1s", "--linger-timeout", "4s")
# Just above the 23 s that a busy SuperNode may leave between its heartbeats.
SHORT_LEASE = ("--node-timeout", "35s")


def expect_zombie_named_then_left_out(site, run):
    """The server cannot tell the node from a slow one until the run has ended."""
    victim, other = site.nodes
    site.wait_for_details(run, victim.title)
    site.umbel.wait_for_log(run, victim.title)
    site.umbel.json("stop", run)

    following = site.submit()
    site.expect_whole(following, [other])
    assert f"starting without {victim.title}" in site.umbel.logs(following)
    assert victim.record["state"] == "stalled"


def test_01_client_app_killed(sandbox, release):
    site = Site(sandbox, release, *IMPATIENT)
    held = site.hold(site.victim)
    os.kill(held.pid, signal.SIGKILL)
    expect_zombie_named_then_left_out(site, held.run)


@pytest.mark.slow
def test_02_client_app_terminated(sandbox, release):
    site = Site(sandbox, release, *IMPATIENT)
    held = site.hold(site.victim)
    os.kill(held.pid, signal.SIGTERM)
    expect_zombie_named_then_left_out(site, held.run)


@pytest.mark.slow
def test_03_superexec_killed_between_runs(sandbox, release):
    site = Site(sandbox, release, *IMPATIENT)
    site.victim.program("flower-superexec").kill()
    run = site.submit()
    site.wait_for_all_but(site.victim, run)
    expect_zombie_named_then_left_out(site, run)


@pytest.mark.slow
def test_04_client_app_never_returns(sandbox, release):
    site = Site(sandbox, release, "--answer-timeout", "30s")
    held = site.hold(site.victim)
    site.expect_loss(held.run, site.victim, "answer")
    assert site.victim.record["state"] == "stalled"
    site.expect_whole(site.submit(), site.nodes[1:])


@pytest.mark.slow
def test_05_stop_during_training(sandbox, release):
    site = Site(sandbox, release, "--report-after", "1s")
    held = site.hold(site.victim)
    site.cluster.flwr.stop(held.run).expect(0)
    site.victim.wait_for_state("lingering")

    following = site.submit()
    assert site.wait_for_details(following, site.victim.title)["status"] == "pending"
    held.release()
    assert site.expect_whole(following)["short"] is None


def test_06_stop_between_download_and_confirmation(sandbox, release):
    site = Site(sandbox, release, nodes=1)
    call = b"confirm-message-received" if release.speaks_http else b"ConfirmMessageReceived"
    confirmation = site.victim.link.delay(UP, call)
    run = site.submit()
    confirmation.wait()
    site.umbel.json("stop", run)
    site.victim.link.release()
    site.umbel.wait(run, Exit.STOPPED)
    site.expect_next_run_whole()


def test_07_pull_response_lost(sandbox, release):
    site = Site(sandbox, release, nodes=1)
    response = site.victim.link.lose(DOWN, b"train")
    site.expect_next_run_whole()
    assert response.sprung


@pytest.mark.slow
def test_08_connection_black_holed(sandbox, release):
    site = Site(sandbox, release, *SHORT_LEASE)
    site.victim.link.black_hole()
    if release.speaks_http:
        # Its calls time out, and it connects again.
        site.expect_next_run_whole()
    else:
        site.expect_loss(site.submit(), site.victim, "offline|no call|silent")
        assert site.victim.record["state"] == "offline"


def test_09_clock_jumps_ahead(sandbox, release):
    site = Site(sandbox, release, nodes=0)
    ahead = sandbox.path / "clock-ahead"
    ahead.write_text("0")
    env = {"PYTHONPATH": str(HERE / "fast_clock"), "CLOCK_AHEAD": str(ahead)}
    site.add_node(env=env).wait_until_joined()
    assert "clock-skew" not in [event["kind"] for event in site.victim.events()]

    ahead.write_text("600")
    site.expect_next_run_whole()
    assert site.victim.record["clock_skew_seconds"] == pytest.approx(600, abs=60)
    assert "clock-skew" in [event["kind"] for event in site.victim.events()]


@pytest.mark.slow
def test_10_node_frozen_then_thawed(sandbox, release):
    site = Site(sandbox, release, *SHORT_LEASE)
    held = site.hold(site.victim)
    site.victim.process.send(signal.SIGSTOP)
    site.expect_loss(held.run, site.victim, "offline|no call|silent")

    site.victim.process.send(signal.SIGCONT)
    held.release()
    site.victim.wait_for_state("ready")
    site.expect_next_run_whole()


def test_11_node_killed_and_started_again(sandbox, release):
    site = Site(sandbox, release, nodes=1)
    ghost = site.victim.id
    wait_until(lambda: site.victim.record["last_pull"], "its first pull")
    site.victim.process.kill_tree()
    with timed("until the killed node is offline"):
        site.victim.start()
        site.victim.wait_until_joined(other_than=ghost)
        site.expect_whole(site.submit())
        wait_until(lambda: site.umbel.nodes()[ghost]["state"] == "offline", "the ghost to go")


@pytest.mark.slow
def test_a_slow_trainer_and_a_network_gap_do_not_make_a_node_flap(sandbox, release):
    site = Site(sandbox, release)
    held = site.hold(site.victim)
    for node in site.nodes:
        with node.link.down():
            wait_until(lambda node=node: node.link.refusals, "a call into the gap")
    # Longer than every default deadline for a node that neither pulls nor calls.
    site.wait_for_heartbeats(site.victim, 4)
    held.release()
    assert site.expect_whole(held.run)["short"] is None
    for node in site.nodes:
        assert not {"offline", "stalled"} & {event["kind"] for event in node.events()}


@pytest.mark.slow
def test_a_failed_download_is_repeated(sandbox):
    site = Site(sandbox, RELEASES[1], nodes=1)
    site.victim.link.garble(UP, b"pull-object")
    assert site.expect_whole(site.submit())["short"] is None
    assert "Failed to receive message" in site.victim.process.output


@pytest.mark.slow
def test_a_failed_download_of_1_43_ends_in_an_error_reply(sandbox):
    """It confirms the message all the same, and would give no second copy to its ClientApp."""
    site = Site(sandbox, Release("nightly").installed(), nodes=1)
    site.victim.link.garble(UP, b"pull-object")
    site.expect_loss(site.submit(), site.victim, "without delivering a reply")
    assert "Failed to receive message" in site.victim.process.output
    site.expect_next_run_whole()
