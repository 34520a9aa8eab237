"""`umbel health`."""

import shutil

from harness import UMBEL, Exit, Server, Umbel, wait_until
from harness.server import announcement
from harness.wire import Wire, WireNode
from survival.props import GRPC_RELEASE, assert_told_to_retry
from survival.test_storage import full_disk


def test_it_tells_healthy_from_troubled_from_gone(sandbox):
    server = Server(sandbox, None).start()
    umbel = Umbel(sandbox, server.dir)
    assert umbel.call("health").expect(0).stdout == "healthy\n"
    umbel.call("health", "--server", server.address, "--insecure").expect(0)

    with full_disk(server):
        assert_told_to_retry(WireNode(Wire(sandbox, GRPC_RELEASE, server.address)).join)
        assert "database" in umbel.call("health").expect(Exit.FAILED).stderr
    wait_until(lambda: umbel.call("health").status == 0, "the server to recover")

    server.kill()
    umbel.call("health").expect(Exit.UNREACHABLE)


def test_with_a_listener_of_its_own_it_needs_no_trust_in_the_certificate(sandbox):
    state = sandbox.path / ".umbel"
    sandbox.run("init", [UMBEL, "init"]).expect(0)
    env = {"UMBEL_HEALTH_SERVER_ADDRESS": "127.0.0.1:0"}
    announcement(state, sandbox.start("server", [UMBEL, "serve", "--port=0"], env=env))
    sandbox.run("init", [UMBEL, "init", "--dir", "other"]).expect(0)
    shutil.copy(sandbox.path / "other/tls/ca.pem", state / "tls")

    umbel = Umbel(sandbox, state)
    umbel.call("nodes", "remove", "1").expect(Exit.UNREACHABLE)
    umbel.call("health").expect(0)
