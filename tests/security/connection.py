"""Calls over TLS, by path or by name."""

import base64
import re
import ssl

import grpc
import httpx
import pytest

from harness import PATIENCE
from harness.wire import Refused, Wire
from harness.wire.schema import schema_of

NO_CREDENTIAL = "UNAUTHENTICATED"
NOT_ALLOWED = "PERMISSION_DENIED"
_CODES = {
    400: "INVALID_ARGUMENT",
    401: NO_CREDENTIAL,
    403: NOT_ALLOWED,
    404: "NOT_FOUND",
    412: "FAILED_PRECONDITION",
    501: "UNIMPLEMENTED",
    503: "UNAVAILABLE",
}


def refused(code, cause=""):
    return pytest.raises(Refused, match=f"(?s)^{code}: .*{re.escape(str(cause))}")


def http_path(rpc):
    return "/v1/" + re.sub(r"(?<=[a-z])(?=[A-Z])", "-", rpc).lower()


class Connection:
    """Speaks HTTP for the paths under /v1, and gRPC for the others."""

    def __init__(self, address, ca):
        credentials = grpc.ssl_channel_credentials(ca.read_bytes())
        options = [("grpc.use_local_subchannel_pool", 1)]
        self._channel = grpc.secure_channel(address, credentials, options)
        self._client = httpx.Client(
            base_url=f"https://{address}",
            verify=ssl.create_default_context(cafile=ca),
            headers={"content-type": "application/protobuf"},
            limits=httpx.Limits(keepalive_expiry=None),
            timeout=PATIENCE,
            trust_env=False,
        )

    def post(self, path, body, headers):
        """Return the body of the answer, or raise `Refused`."""
        send = self._over_http if path.startswith("/v1/") else self._over_grpc
        return send(path, body, headers)

    def close(self):
        self._channel.close()
        self._client.close()

    def _over_grpc(self, path, body, headers):
        metadata = [(f"{k}-bin" if isinstance(v, bytes) else k, v) for k, v in headers.items()]
        try:
            # The first message is enough, also of a stream that never ends.
            call = self._channel.unary_stream(path)
            return next(call(body, metadata=metadata, timeout=PATIENCE), b"")
        except grpc.RpcError as error:
            raise Refused(error.code().name, error.details()) from None

    def _over_http(self, path, body, headers):
        headers = {
            k: base64.b64encode(v) if isinstance(v, bytes) else v for k, v in headers.items()
        }
        answer = self._client.post(path, content=body, headers=headers)
        if answer.status_code != 200:
            code = _CODES.get(answer.status_code, f"HTTP {answer.status_code}")
            raise Refused(code, answer.json()["detail"])
        return answer.content


class TlsWire(Wire):
    """`credentials(rpc, body)` gives the headers of a call that brings none of its own."""

    def __init__(self, connection, release, credentials):
        self.release = release
        self.schema = schema_of(release)
        self.connection = connection
        self._credentials = credentials

    def with_credentials(self, credentials):
        return TlsWire(self.connection, self.release, credentials)

    def send(self, rpc, body, headers=None):
        path = http_path(rpc) if self.release.speaks_http else f"/flwr.proto.{rpc}"
        return self.connection.post(path, body, headers or self._credentials(rpc, body))
