"""Stock SuperNodes and a stock SuperExec train through HAProxy and TLS, while replicas fail."""

import pytest

from failover.haproxy import HaProxy
from harness import SEEDED, UMBEL, Flwr, Gate, model_digest, start_superexec, wait_until
from security.stock import bare_supernode_command
from seeded.model import expected_digest

pytestmark = [pytest.mark.postgres, pytest.mark.s3, pytest.mark.slow]

# Large enough for blobs.
SIZE = 100_000


def test_one_run_outlasts_a_kill_a_freeze_a_rolling_restart_and_a_cut(sandbox, release, replicas):
    sandbox.run("umbel", [UMBEL, "init", "--dir", "keys"]).expect(0)
    tls = sandbox.path / "keys/tls"
    one, two = replicas.pair("--drain", "5s")
    proxy, gate = HaProxy(sandbox, (one, two), tls), Gate(sandbox)
    # A SuperExec of flwr 1.22 has no TLS.
    start_superexec(sandbox, release, HaProxy(sandbox, (one, two)).address)
    for partition in range(2):
        command = bare_supernode_command(sandbox, release, partition, 2)
        command += ["--superlink", proxy.address, "--root-certificates", tls / "ca.pem"]
        sandbox.start(f"node-{partition}", command, release=release)
    nodes = two.umbel.wait_for_ready_nodes(2)
    for server_round in range(1, 6):
        gate.hold(server_round, 1)
    fab = Flwr(sandbox, release, two.address).build(SEEDED)
    run = two.umbel.submit(fab, rounds=5, size=SIZE, gate=gate.path)

    gate.wait_for(1, 1)
    one.kill()
    gate.release(1, 1)
    gate.wait_for(2, 1)
    one.start()

    with two.frozen():
        gate.release(2, 1)
        gate.wait_for(3, 1)
    two.wait_to_follow(one)

    gate.release(3, 1)
    for replica in (one, two):
        replica.stop()
        replica.start()

    gate.wait_for(4, 1)
    with one.link.partitioned(), two.link.partitioned():
        wait_until(lambda: one.probe("/health") == two.probe("/health") == 503, "none to be ready")
        gate.release(4, 1)
        proxy.process.wait_for_output("'ready' has no server available")

    # The run ends during this rolling restart.
    gate.wait_for(5, 1)
    gate.release(5, 1)
    for replica in (one, two):
        replica.stop()
        replica.start()

    assert two.umbel.wait(run)["short"] is None
    assert model_digest(two.umbel.logs(run)) == expected_digest(rounds=5, size=SIZE)
    assert set(two.umbel.nodes("--all")) == set(nodes)
