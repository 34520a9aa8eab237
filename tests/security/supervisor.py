"""The calls of `umbel node`, which no release of flwr has messages for."""

import struct

SERVICE = "/umbel.v1.Supervision"


def _field(number, content):
    assert len(content) < 128, "a longer field needs a longer length"
    return bytes([number << 3 | 2, len(content)]) + content


def attach_request(name, labels=None, join_token=None):
    body = _field(1, name.encode()) + b"\x21" + struct.pack("<d", 30)
    for key, value in (labels or {}).items():
        body += _field(2, _field(1, key.encode()) + _field(2, value.encode()))
    return body + (_field(5, join_token.encode()) if join_token else b"")


def node_runner_request(rpc, node_id):
    """Watch is answered at once if it names a run that is not going on."""
    groups = [node_id >> shift & 0x7F for shift in range(0, 64, 7)]
    varint = bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
    return _field(1, b"\x08" + varint) + (b"\x10\x01" if rpc.endswith("Watch") else b"")


def supervise(node, call, body=b""):
    return node.wire.connection.post(f"{SERVICE}/{call}", body, node.headers())


def attach(node, *args, **kwargs):
    supervise(node, "Attach", attach_request(*args, **kwargs))
