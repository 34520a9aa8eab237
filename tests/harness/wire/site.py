"""An `umbel node` whose site reviews runs and pauses."""

import itertools
import struct
from enum import IntEnum
from typing import NamedTuple

from harness.wire.fields import bytes_field, number_field, read_fields
from harness.wire.node import WireNode

_NO_SUCH_RUN = 1


class Decision(IntEnum):
    UNDECIDED = 0
    ACCEPTED = 1
    REFUSED = 2


class Proposal(NamedTuple):
    run: object
    signature: str | None


class WireSite(WireNode):
    """Attaches as a native node. Its `wire` must speak gRPC."""

    def __init__(self, wire, name, *, reviews_runs=True):
        super().__init__(wire)
        self.name = name
        self.pause = None
        self._reviews_runs = reviews_runs

    def join(self):
        """As a new process does, which has decided nothing."""
        self._verdicts, self._sequence = {}, itertools.count(1)
        body = bytes_field(1, self.name.encode()) + b"\x21" + struct.pack("<d", 30)
        body += bytes_field(6, b"1.42.0") + number_field(8, 1)
        body += number_field(11, self._reviews_runs) + self._pause_field(12)
        body += bytes_field(13, b"0.7.0") + bytes_field(14, b"3.12.1")
        (self.id,) = self._send("/umbel.v1.Supervision/Attach", body)[1]
        return self

    def review(self, *, held=False):
        """Tell all that the site has decided. Return the proposals by run."""
        # The server answers at once if it can say that a run has ended.
        verdicts = self._verdicts | ({} if held else {_NO_SUCH_RUN: (Decision.ACCEPTED, "")})
        body = number_field(1, next(self._sequence)) + self._pause_field(3)
        for run, (decision, reason) in verdicts.items():
            verdict = number_field(1, run) + number_field(2, decision)
            body += bytes_field(2, verdict + bytes_field(3, reason.encode()))
        answer = self._send("/umbel.v1.runner.NodeRunner/Review", body)
        proposals = {}
        for fields in map(read_fields, answer[1]):
            run = self.wire.schema.message("Run").FromString(fields[1][0])
            proposals[run.run_id] = Proposal(run, fields[2][0].decode() if fields[2] else None)
        return proposals

    def decide(self, run, decision, reason=""):
        self._verdicts[int(run)] = (decision, reason)
        self.review()

    def set_pause(self, reason):
        self.pause = reason
        self.review()

    def fab(self, run_id, fab_hash):
        body = bytes_field(1, number_field(1, self.id)) + bytes_field(2, fab_hash.encode())
        (fab,) = self._send("Fleet/GetFab", body + number_field(3, run_id))[1]
        return self.wire.schema.message("Fab").FromString(fab).content

    def _pause_field(self, number):
        return b"" if self.pause is None else bytes_field(number, self.pause.encode())

    def _send(self, rpc, body):
        return read_fields(self.wire.send(rpc, body, self.headers()))
