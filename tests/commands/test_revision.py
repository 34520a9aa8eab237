"""The command and the server go on only if they speak the same revision of Umbel's API."""

import grpc
import pytest

from harness import PATIENCE, Server


def test_a_command_of_an_earlier_release_is_told_so_before_it_sends_anything(sandbox):
    server = Server(sandbox, None).start()
    channel = sandbox.closing(grpc.insecure_channel(server.address))
    with pytest.raises(grpc.RpcError, match="another release of Umbel"):
        channel.unary_unary("/umbel.v1.Operator/GetServer")(b"", timeout=PATIENCE)
