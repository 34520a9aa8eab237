"""Umbel as the first process of a container with a read-only root and no capabilities."""

import psutil
import pytest

from deploy.docker import docker
from deploy.federation import HTTP_RELEASE
from harness import Exit, wait_until

pytestmark = [pytest.mark.docker, pytest.mark.xdist_group("deploy")]

IMPATIENT = ("--health-interval=0.5s", "--health-start-period=0.1s", "--health-retries=1")


def server_in(container):
    """The process as the host sees it."""
    (server,) = psutil.Process(container.details["State"]["Pid"]).children()
    return server


@pytest.mark.parametrize("user", [None, 123456], ids=["own-user", "assigned-user"])
def test_the_minimal_image_serves_and_stops_cleanly(engine, images, user):
    options = [*IMPATIENT, *([f"--user={user}"] if user else [])]
    container = engine.run(images.minimal(), "serve", "--insecure", options=options)
    container.wait_for_health()
    assert server_in(container).uids().effective == (user or 49999)
    assert container.exec("umbel", "runs", "--format=json") == "[]"

    docker("stop", "--time=60", container.id)
    assert container.wait() == 0
    assert "SIGTERM" in container.log


def test_a_frozen_server_is_unhealthy_and_a_killed_one_ends_its_container(engine, images):
    container = engine.run(images.minimal(), "serve", "--insecure", options=IMPATIENT)
    container.wait_for_health()
    server_in(container).suspend()
    container.wait_for_health("unhealthy")
    server_in(container).kill()
    assert container.wait() == 128 + 9


def test_without_a_certificate_the_default_command_does_not_serve(engine, images):
    container = engine.run(images.minimal())
    assert container.wait() == Exit.USAGE
    assert "umbel init" in container.log


def test_a_signal_without_a_handler_has_its_usual_effect(engine, images):
    container = engine.run(images.minimal(), "serve", "--insecure")
    container.wait_for_log("serving")
    docker("kill", "--signal=HUP", container.id)
    assert container.wait() == 128 + 1


def test_orphans_are_reaped(engine, images):
    container = engine.run(images.minimal(), "serve", "--insecure")
    container.wait_for_log("serving")
    first, server = psutil.Process(container.details["State"]["Pid"]), server_in(container)
    script = "(sleep 600 &); exec sleep 600"
    engine.run(images.debian, "sh", "-c", script, options=[f"--pid=container:{container.id}"])
    (orphan,) = wait_until(lambda: set(first.children()) - {server}, "the orphan")
    orphan.kill()
    wait_until(lambda: first.children() == [server], "the orphan to be reaped")


@pytest.mark.slow
def test_flower_superlink_in_the_image_is_umbel(engine, images):
    options = ["--entrypoint=flower-superlink"]
    container = engine.run(images.superlink(HTTP_RELEASE), "--version", options=options)
    assert container.wait() == 0
    assert "umbel" in container.log
