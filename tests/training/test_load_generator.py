"""Keeps the benchmark's load generator working. It fails by itself on any wrong or missing byte."""

import pytest

from harness import UMBEL, Server


@pytest.fixture(params=["grpc", "http"])
def play(request, sandbox):
    server = Server(sandbox, None, "--isolation", "process").start()
    target = ["--dialect", request.param, "--pid", server.process.pid]
    for api in ("fleet", "control", "runtime"):
        target += [f"--{api}", server.address]

    def play(*scenario):
        command = [UMBEL.with_name("umbel-load"), *scenario, *target]
        return sandbox.run("load", command).expect(0).json()

    return play


def test_small_messages_come_back_from_many_nodes(play):
    report = play("messages", "--nodes", 20, "--rounds", 2, "--upkeep", "100ms")
    assert (report["messages"], report["retries"]) == (40, 0)
    assert report["less_upkeep"] <= report["cpu_ms_per_message"]


def test_a_model_moves_beside_stalled_transfers(play):
    report = play("model", "--megabytes", 25, "--nodes", 2, "--stalled", 20, "--probe")
    assert (report["stalled_transfers"], report["retries"]) == (40, 0)
