"""The calls of `umbel node`, which no release of flwr has messages for."""

import struct

from harness.wire.fields import bytes_field, number_field

SERVICE = "/umbel.v1.Supervision"


def attach_request(name, labels=None, join_token=None):
    body = bytes_field(1, name.encode()) + b"\x21" + struct.pack("<d", 30)
    for key, value in (labels or {}).items():
        body += bytes_field(2, bytes_field(1, key.encode()) + bytes_field(2, value.encode()))
    return body + (bytes_field(5, join_token.encode()) if join_token else b"")


def group_request(name, count, revision=1):
    partitions = bytes_field(7, number_field(2, count))
    return attach_request(name) + partitions + number_field(8, 1) + number_field(10, revision)


def node_runner_request(rpc, node_id):
    """Watch and Review are answered at once if they name a run that is not going on."""
    if rpc.endswith("Review"):
        return bytes_field(2, number_field(1, 1))
    return bytes_field(1, number_field(1, node_id)) + (
        b"\x10\x01" if rpc.endswith("Watch") else b""
    )


def supervise(node, call, body=b""):
    return node.wire.connection.post(f"{SERVICE}/{call}", body, node.headers())


def attach(node, *args, **kwargs):
    supervise(node, "Attach", attach_request(*args, **kwargs))
