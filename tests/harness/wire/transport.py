"""One call, over gRPC or HTTP as the release would make it."""

import base64
import re

import grpc
import httpx

from harness.waiting import PATIENCE
from harness.wire.schema import schema_of

_CODES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    412: "FAILED_PRECONDITION",
    501: "UNIMPLEMENTED",
    503: "UNAVAILABLE",
}


class Refused(Exception):
    """`code` is the name of the gRPC status, or of the one that an HTTP status stands for."""

    def __init__(self, code, detail):
        super().__init__(f"{code}: {detail}")
        self.code = code
        self.detail = detail


class Wire:
    """A connection of its own to `address`. Calls are named like Fleet/PullMessages.

    Over gRPC, `send` also takes the whole path of one of Umbel's own calls.
    """

    def __init__(self, sandbox, release, address):
        self.release = release
        self.schema = schema_of(release)
        transport = _Http if release.speaks_http else _Grpc
        self._transport = sandbox.closing(transport(address))

    def encode(self, rpc, **fields):
        return self.schema.request(rpc)(**fields).SerializeToString()

    def send(self, rpc, body, headers=None):
        """Return the body of the answer, or raise `Refused`."""
        return self._transport.send(rpc, body, headers or {})

    def call(self, rpc, headers=None, **fields):
        answer = self.send(rpc, self.encode(rpc, **fields), headers)
        return self.schema.response(rpc).FromString(answer)


class _Grpc:
    def __init__(self, address):
        options = {"grpc.use_local_subchannel_pool": 1, "grpc.max_receive_message_length": -1}
        self._channel = grpc.insecure_channel(address, list(options.items()))

    def send(self, rpc, body, headers):
        metadata = [
            (f"{key}-bin" if isinstance(value, bytes) else key, value)
            for key, value in headers.items()
        ]
        try:
            method = self._channel.unary_unary(rpc if rpc[0] == "/" else f"/flwr.proto.{rpc}")
            return method(body, metadata=metadata, timeout=PATIENCE, wait_for_ready=True)
        except grpc.RpcError as error:
            raise Refused(error.code().name, error.details()) from None

    def close(self):
        self._channel.close()


class _Http:
    def __init__(self, address):
        self._client = httpx.Client(
            base_url=f"http://{address}",
            headers={"content-type": "application/protobuf"},
            limits=httpx.Limits(keepalive_expiry=None),
            timeout=PATIENCE,
            trust_env=False,
        )

    def send(self, rpc, body, headers):
        path = re.sub(r"(?<=[a-z])(?=[A-Z])", "-", rpc).lower()
        headers = {
            key: base64.b64encode(value) if isinstance(value, bytes) else value
            for key, value in headers.items()
        }
        response = self._client.post(f"/v1/{path}", content=body, headers=headers)
        if response.status_code != 200:
            code = _CODES.get(response.status_code, f"HTTP {response.status_code}")
            raise Refused(code, response.json()["detail"])
        return response.content

    def close(self):
        self._client.close()
