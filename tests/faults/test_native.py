"""Faults of a native node, its workers and its network. The numbers are from docs/recovery.md."""

import os
import signal

import psutil
import pytest

from faults import injuries
from faults.link import UP
from faults.site import Site, timed
from harness import Exit, is_alive, wait_until


@pytest.fixture(scope="module")
def site(shared_sandbox, release):
    """Default deadlines. One site takes fault after fault, and nothing mends it by hand."""
    return Site(shared_sandbox, release, native=True)


def survive(site, injury):
    with timed("the run with the fault"):
        injury(site, site.victim)
    site.expect_next_run_whole()
    assert len(site.umbel.nodes("--all")) == len(site.nodes)
    assert "restarted" not in {event["kind"] for event in site.victim.events()}


def fork_server_of(node):
    (process,) = wait_until(psutil.Process(node.process.pid).children, "the fork server")
    return process


def test_01_client_app_killed(site):
    survive(site, injuries.kill_client_app)


def test_01_client_app_calls_sys_exit(site):
    held = site.hold(site.victim)
    held.call_sys_exit()
    ended = site.umbel.wait(held.run, Exit.FAILED)
    assert "<class 'SystemExit'>:<'3'>" in site.rolls(held.run)[0]["errors"][0]
    assert (ended["short"], ended["error_replies"]) == (None, 1)
    site.expect_next_run_whole()


@pytest.mark.slow
def test_01_client_app_killed_beside_one_that_stayed(site):
    gate = site.gate()
    (gate.path / "stay-1-0").touch()
    gate.hold(2, 0)
    run = site.submit(gate=gate.path, rounds=2)
    os.kill(gate.wait_for(2, 0), signal.SIGKILL)
    site.expect_loss(run, site.victim, "ClientApp was killed by signal 9")
    wait_until(lambda: not is_alive(gate.wait_for(1, 0)), "the first ClientApp to be ended")
    site.expect_next_run_whole()


def test_02_client_app_terminated(site):
    survive(site, injuries.terminate_client_app)


def test_03_fork_server_killed_between_runs(site):
    site.expect_next_run_whole()
    killed = fork_server_of(site.victim)
    killed.kill()
    wait_until(lambda: not is_alive(killed.pid), "its end")
    site.expect_next_run_whole()


def test_03_fork_server_killed_under_a_client_app(site):
    held = site.hold(site.victim)
    psutil.Process(held.pid).parent().kill()
    site.expect_loss(held.run, site.victim, "parent process was killed")
    assert not is_alive(held.pid)
    site.expect_next_run_whole()


def test_04_client_app_never_returns(sandbox, release):
    site = Site(sandbox, release, native=True, nodes=1)
    held = site.hold(site.victim)
    # The deadline comes only now, so that it cannot strike a node that is merely slow to start.
    for flags in (["--answer-timeout", "1s"], []):
        site.server.kill()
        site.server.flags = flags
        site.server.start()
        site.expect_loss(held.run, site.victim, "answer")
        wait_until(lambda: not is_alive(held.pid), "the ClientApp to be ended")
        site.victim.wait_for_state("ready")
    site.expect_next_run_whole()


def test_05_stop_during_training(site):
    survive(site, injuries.stop_during_training)


def test_05_a_stop_costs_another_run_on_the_node_nothing(site):
    victim, other = site.nodes
    going_on = site.hold(other, rounds=2)
    gate = site.gate()
    gate.hold(1, victim.partition)
    stopped = site.submit(gate=gate.path)
    pid = gate.wait_for(1, victim.partition)
    site.umbel.json("stop", stopped)
    wait_until(lambda: not is_alive(pid), "the ClientApp of the stopped run to end")
    going_on.release()
    assert site.expect_whole(going_on.run)["short"] is None


def test_07_pull_response_lost(site):
    survive(site, injuries.lose_pull_response)


def test_07_reply_lost(site):
    reply = site.victim.link.lose(UP, b"train")
    injuries.expect_no_harm(site, site.victim, rounds=2)
    assert reply.sprung


@pytest.mark.slow
def test_08_connection_black_holed(site):
    survive(site, injuries.black_hole_connection)


def test_11_node_killed(sandbox, release):
    site = Site(sandbox, release, native=True, nodes=1)
    held, node = site.hold(site.victim), site.victim
    processes = [fork_server_of(node).pid, held.pid]
    node.process.kill()
    wait_until(lambda: not any(map(is_alive, processes)), "its Python processes to end")
    held.release()
    node.start()
    assert site.expect_whole(held.run)["short"] is None


@pytest.mark.full
def test_a_node_that_is_told_to_stop_says_so_and_leaves_nothing(sandbox, release):
    site = Site(sandbox, release, native=True, nodes=1)
    held, node = site.hold(site.victim), site.victim
    assert node.process.terminate() == 0
    site.expect_loss(held.run, node, "told to stop")
    wait_until(lambda: not node.process.descendants(), "its Python processes to end")


def test_a_node_joins_again_when_the_server_has_lost_its_state(sandbox, release):
    site = Site(sandbox, release, "--database", ":flwr-in-memory:", native=True, nodes=1)
    site.server.kill()
    site.server.start()
    site.victim.wait_until_joined()
    site.expect_next_run_whole()


def test_a_break_in_mid_download_and_mid_upload_costs_nothing(site):
    injuries.break_transfers(site, site.victim)


@pytest.mark.slow
def test_a_slow_line_is_no_fault(sandbox, release):
    site = Site(sandbox, release, native=True, nodes=1)
    held = site.hold(site.victim, ballast=12_000_000)
    site.victim.link.bytes_per_second = 100_000
    held.release()
    with timed("a reply of 12 MB at 100 kB/s"):
        site.umbel.start("wait", held.run).expect(0, timeout=600)
    assert site.expect_whole(held.run)["short"] is None
