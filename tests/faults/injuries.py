"""Faults to inflict on a supervised node. Each returns once the run that it struck has ended."""

import os
import signal

from faults.link import DOWN, UP
from harness import Exit, is_alive, wait_until

# More than any buffer on the way, so that a break falls into the middle of a body.
BALLAST = 24 << 20


def kill_client_app(site, node):
    held = site.hold(node)
    os.kill(held.pid, signal.SIGKILL)
    site.expect_loss(held.run, node, "ClientApp was killed by signal 9")


def exit_client_app(site, node):
    held = site.hold(node)
    held.call_sys_exit()
    site.expect_loss(held.run, node, "ClientApp exited with status 3")


def terminate_client_app(site, node):
    held = site.hold(node)
    os.kill(held.pid, signal.SIGTERM)
    # Newer releases catch the signal and exit as if all were well.
    site.expect_loss(held.run, node, "ClientApp (was killed by signal 15|exited with status 0)")


def kill_idle_superexec(site, node):
    before = node.restarts
    node.program("flower-superexec").kill()
    wait_until(lambda: node.restarts > before, "the supervisor to notice")
    site.expect_whole(site.submit())
    assert any("SuperExec was killed by signal 9" in event["cause"] for event in node.events())


def stop_during_training(site, node):
    held = site.hold(node)
    site.umbel.json("stop", held.run)
    site.umbel.wait(held.run, Exit.STOPPED)
    wait_until(lambda: not is_alive(held.pid), "the ClientApp of the stopped run to end")


def kill_supernode(site, node):
    held = site.hold(node)
    node.program("flower-supernode").kill()
    site.expect_loss(held.run, node, "SuperNode was killed by signal 9")
    wait_until(lambda: not is_alive(held.pid), "the orphaned ClientApp to end")


def terminate_supernode(site, node):
    held = site.hold(node)
    node.program("flower-supernode").terminate()
    site.expect_loss(held.run, node, "SuperNode exited with status 0|SuperExec")


def lose_pull_response(site, node):
    response = node.link.lose(DOWN, b"train")
    expect_no_harm(site, node)
    assert response.sprung


def black_hole_connection(site, node):
    node.link.black_hole()
    expect_no_harm(site, node)


def break_transfers(site, node):
    breaks = [node.link.break_after(direction, BALLAST // 2) for direction in (DOWN, UP)]
    expect_no_harm(site, node, ballast=BALLAST)
    assert all(trap.sprung for trap in breaks)


def expect_no_harm(site, node, **config):
    before = node.restarts
    assert site.expect_whole(site.submit(**config))["short"] is None
    assert node.restarts == before
