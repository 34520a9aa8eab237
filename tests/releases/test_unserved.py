"""What Umbel does not serve is told so, and never left waiting."""

import pytest

from harness import (
    RELEASES,
    SCRIPTED,
    SEEDED,
    Flwr,
    Release,
    Server,
    start_supernode,
    supernode_command,
    wait_until,
)
from harness.wire import Refused, Wire

OLD, NEW = RELEASES
SERVED = f"Umbel serves flwr 1.21 to 1.{NEW.minor}"


@pytest.fixture
def server(sandbox):
    return Server(sandbox, None).start()


@pytest.mark.parametrize(
    ("release", "rpc", "cause"),
    [
        (OLD, "Exec/StartRun", "this flwr command is too old"),
        (OLD, "GrpcAdapter/SendReceive", "start the SuperNode without --grpc-adapter"),
        (OLD, "Fleet/Invented", "Invented is not supported"),
        (NEW, "Control/Invented", "invented is not supported"),
    ],
    ids=str,
)
def test_the_answer_and_the_log_name_the_releases_served(sandbox, server, release, rpc, cause):
    with pytest.raises(Refused, match=f"{cause}.*{SERVED}"):
        Wire(sandbox, release, server.address).send(rpc, b"")
    wait_until(lambda: cause in server.log and SERVED in server.log, "the log line")


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1.19.0", "1.20.0"])
def test_a_command_that_is_too_old_is_told(sandbox, server, version):
    flwr = Flwr(sandbox, Release(version).installed(), server.address)
    for process in (flwr.ls(), flwr.run(SCRIPTED)):
        assert SERVED in process.output


@pytest.mark.slow
def test_a_supernode_that_is_too_old_is_told(sandbox, server):
    node = start_supernode(sandbox, Release("1.18.0").installed(), server.address, 0, 1)
    node.wait()
    assert SERVED in node.output
    assert SERVED in server.log


@pytest.mark.slow
def test_a_supernode_that_cannot_read_its_first_message_is_explained(sandbox):
    server = Server(sandbox, OLD).start()
    node = start_supernode(sandbox, Release("1.19.0").installed(), server.address, 0, 1)
    Flwr(sandbox, OLD, server.address).submit(SEEDED, nodes=1)
    node.wait()
    assert f"as flwr 1.19 does; {SERVED}" in server.log


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["grpc-adapter", "rest"])
def test_a_supernode_on_another_transport_is_told(sandbox, server, transport):
    release = Release("1.22.0+rest").installed()
    address = f"http://{server.address}" if transport == "rest" else server.address
    command = [*supernode_command(sandbox, release, 0, 1), f"--{transport}", "--superlink", address]
    node = sandbox.run("node", command, release=release)
    cause = f"the {transport} transport is not supported"
    assert cause in server.log
    # The rest client prints nothing of an answer that it did not expect.
    assert ("Failed to register" if transport == "rest" else cause) in node.output


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "federation invite list",
        "federation invite create colleague @none/default",
        "federation invite accept @none/default",
        "federation invite reject @none/default",
        "federation invite revoke colleague @none/default",
        "federation remove-account @none/default colleague",
    ],
)
def test_a_command_for_hosted_features_says_not_supported(sandbox, server, words):
    assert "not supported by Umbel" in Flwr(sandbox, NEW, server.address).ask(*words.split()).output


def test_a_prompt_of_flwr_chat_is_told_not_supported(sandbox, server):
    with pytest.raises(Refused, match=r"agents .* not supported by Umbel"):
        Wire(sandbox, NEW, server.address).call(
            "Control/StartRun", app_spec="@flwrlabs/flwr-agent", user_prompt="hello"
        )
