"""Sends arrays from an outbox to an inbox. It is run like `shortcut_checks.py`."""

import os
import sys
from pathlib import Path

import numpy as np
from flwr.common import ArrayRecord, Message, RecordDict
from umbel.runner.channel import records
from umbel.runner.channel.frames import PayloadWriter, file_with
from umbel.runner.channel.inbox import Inbox
from umbel.runner.channel.outbox import Outbox
from umbel.runner.compat import flower
from umbel.runner.compat.shortcuts import arrays

MB = 1 << 20
arrays.install()
flower.identify(1, 1)


def packed(value, size=MB):
    content = RecordDict({"a": ArrayRecord([np.full(size, value, "u1"), np.full(3, value)])})
    return records.dump_batch([Message(content, 2, "train")], payload := PayloadWriter()), payload


def passed(outbox, inbox, value, size=MB):
    batch, payload = packed(value, size)
    inbox.tidy()
    return inbox.load(batch, outbox.put(payload)).content["a"]


def values(record):
    return {int(each) for layer in record.to_numpy_ndarrays() for each in np.unique(layer)}


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / MB


def held():
    outbox, inbox = Outbox(None), Inbox(1000 * MB)
    # More than the outbox has files for.
    kept = [passed(outbox, inbox, value) for value in range(140)]
    assert [values(each) for each in kept] == [{value} for value in range(140)]

    # A process that the app has forked keeps its arrays too.
    go, told = os.pipe()
    if (child := os.fork()) == 0:
        os.read(go, 1)
        os._exit(values(kept[0]) != {0})
    kept.clear()
    for _ in range(200):
        passed(outbox, inbox, 255)
    os.write(told, b".")
    assert os.waitpid(child, 0)[1] == 0


def reused():
    outbox, inbox = Outbox(None), Inbox(1000 * MB)
    for value in range(20):
        assert values(passed(outbox, inbox, value)) == {value}
    assert outbox.descriptors == 1


def one_layer():
    outbox, inbox = Outbox(None), Inbox(1000 * MB)
    kept = [passed(outbox, inbox, value)["1"] for value in range(20)]
    assert [each.numpy()[0] for each in kept] == list(range(20))
    assert outbox.descriptors == 1


def over_budget():
    # The second has so little memory that it writes to the disk by itself.
    for outbox in (Outbox(None), Outbox(64 * MB)):
        inbox, before = Inbox(10 * MB), resident_mb()
        kept = [passed(outbox, inbox, value, 4 * MB) for value in range(50)]
        assert [each["0"].numpy()[-1] for each in kept] == list(range(50))
        assert resident_mb() - before < 70


def in_pieces():
    """From the network, an array's chunks lie in any order."""
    batch, _ = packed(0)
    data = ArrayRecord([np.arange(MB)])["0"].data
    batch["contents"][0][0][1]["arrays"][0][1]["data"] = [(len(data) - 77, 77), (0, len(data) - 77)]
    batch["contents"][0][0][1]["arrays"].pop()
    for budget in (0, 100 * MB):
        message = Inbox(budget).load(batch, file_with(data[77:] + data[:77]))
        assert message.content["a"]["0"].data == data


def ever_new_sizes():
    outbox, inbox = Outbox(640 * MB), Inbox(1000 * MB)
    for step in range(70):
        assert values(passed(outbox, inbox, step, int(MB * 1.033**step))) == {step}
    assert outbox.descriptors < 10


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("passed")
