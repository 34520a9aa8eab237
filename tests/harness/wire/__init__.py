"""A node, a ServerApp and a command line that a test plays call by call.

They use the messages and the transport of an installed release, not Umbel's own proto files.
"""

from harness.wire.control import WireControl, fab_bytes
from harness.wire.node import WireNode
from harness.wire.payload import Payload, object_id
from harness.wire.run import WireRun
from harness.wire.server_app import WireApp
from harness.wire.site import Decision, WireSite
from harness.wire.transport import Refused, Wire

__all__ = [
    "Decision",
    "Payload",
    "Refused",
    "Wire",
    "WireApp",
    "WireControl",
    "WireNode",
    "WireRun",
    "WireSite",
    "fab_bytes",
    "object_id",
]
