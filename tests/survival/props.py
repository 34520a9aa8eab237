"""What the survival tests share."""

import re
from pathlib import Path

import pytest

from harness import RELEASES, wait_until
from harness.wire import Refused

PATIENT = Path(__file__).parent / "patient"
GRPC_RELEASE, HTTP_RELEASE = RELEASES

# Too large to be kept in the database.
BLOB = bytes(range(256)) * 8192


class PatientApp:
    """A running ServerApp that ends when it is told to."""

    def __init__(self, cluster):
        self._orders = cluster.sandbox.dir("orders")
        self.run = cluster.submit(PATIENT, orders=self._orders)
        log = cluster.umbel.wait_for_log(self.run, "awaits its orders")
        self.pid = int(re.search(r"process (\d+) awaits", log)[1])

    def end(self, how):
        (self._orders / how).touch()
        wait_until((self._orders / "seen").exists, "the app to see its orders")


def keep_beating(node, condition, what):
    """Like `wait_until`, while a wire-level node sends heartbeats and does nothing else."""
    return wait_until(lambda: node.heartbeat() and condition(), what)


def error_reply(played, message):
    """The reason in the error reply that the ServerApp gets for a message."""
    keep_beating(played.node, lambda: played.app.pull(message.id).messages_list, "an answer")
    envelope, objects = played.app.receive(message.id)
    assert envelope.HasField("error")
    assert envelope.error.reason.encode() in b"".join(objects.values())
    return envelope.error.reason


def assert_told_to_retry(call):
    with pytest.raises(Refused) as refusal:
        call()
    assert refusal.value.code == "UNAVAILABLE"


def retrying(call):
    """Repeats a call as stock clients do: any other error than UNAVAILABLE would end them."""

    def attempt():
        try:
            return [call()]
        except Refused as refusal:
            if refusal.code != "UNAVAILABLE":
                raise
            return None

    return wait_until(attempt, "the server to serve again")[0]
