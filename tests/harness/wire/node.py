"""A node that signs its calls to the Fleet API."""

from datetime import UTC, datetime, timedelta

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from harness.waiting import wait_until
from harness.wire.payload import SERVER, Payload
from harness.wire.peer import Peer

_HEARTBEAT_INTERVAL = 30


class WireNode(Peer):
    """Has a fresh key, and an `id` once it has joined. It heartbeats only when told to."""

    def __init__(self, wire):
        self.wire = wire
        self.id = None
        self.clock_skew = timedelta()
        self.key = ec.generate_private_key(ec.SECP384R1())
        self.public_key = self.key.public_key().public_bytes(
            serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        )

    def headers(self):
        timestamp = (datetime.now(UTC) + self.clock_skew).isoformat()
        return {
            "flwr-public-key": self.public_key,
            "flwr-timestamp": timestamp,
            "flwr-signature": self.key.sign(timestamp.encode(), ec.ECDSA(hashes.SHA256())),
        }

    def call(self, rpc, **fields):
        return self.wire.call(f"Fleet/{rpc}", self.headers(), **fields)

    def join(self):
        if "Fleet/CreateNode" in self.wire.schema.rpcs:
            self.id = self.call("CreateNode", heartbeat_interval=_HEARTBEAT_INTERVAL).node.node_id
        else:
            self.call("RegisterNode", public_key=self.public_key)
            self.id = self.call(
                "ActivateNode", public_key=self.public_key, heartbeat_interval=_HEARTBEAT_INTERVAL
            ).node_id
        return self

    def heartbeat(self):
        return self.call(
            "SendNodeHeartbeat", node={"node_id": self.id}, heartbeat_interval=_HEARTBEAT_INTERVAL
        )

    def pull(self):
        """One pull, which Umbel holds while there is no message."""
        return self.call("PullMessages", node={"node_id": self.id})

    def receive(self):
        """Take the next message; return its envelope and objects."""
        return self._take(wait_until(lambda: (a := self.pull()).messages_list and a, "a message"))

    def reply_to(self, envelope, data, **metadata):
        """Make a reply without sending it."""
        asked = envelope.metadata
        fitting = {
            "run_id": asked.run_id,
            "src_node_id": self.id,
            "dst_node_id": SERVER,
            "reply_to_message_id": asked.message_id,
            "ttl": asked.ttl / 2,
        }
        return Payload(self.wire.schema, data, **fitting | metadata)

    def announce(self, payload):
        return self.call(
            "PushMessages",
            node={"node_id": self.id},
            messages_list=[payload.envelope],
            message_object_trees=[payload.tree],
        )
