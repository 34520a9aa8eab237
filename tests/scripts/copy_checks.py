"""Run in an app's environment: each message's copy of a closure must act as a whole copy does."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from umbel.runner.app.programs import Receiver, Sender
from umbel.runner.app.shards import Shards


class Data:
    def __init__(self, whole):
        self.whole, self.own = whole, np.zeros(1000)


def closures():
    whole = {"visits": np.zeros(1000), "names": []}
    train, test = ([Data(whole) for _ in range(9)] for _ in range(2))
    table, also = dict(enumerate(train)), [1] * 9
    holder = [also]

    def indexes(at):
        one, other = train[int(at)], test[-1 - at]
        one.whole["names"].append(at)
        one.own += 1
        whole["visits"] += 1
        return other.whole["names"], other.whole["visits"][0], table[at].own[0], len(train[:2])

    def changes_through_another_name(at):
        holder[0][at] = 5
        return also[at]

    return indexes, changes_through_another_name


def uses():
    """Functions with a list of their own, and whether they only index it."""
    for body, is_indexed in [
        ("return data[int(str(at))]", True),
        ("return [data[each] for each in [at]]", True),
        ("return [sum(data) for each in [at]]", False),
        ("return data.copy()[at]", False),
        ("return sorted(data, key=abs)[at]", False),
        ("return (data + [])[at]", False),
        ("return len(data if at else [0])", False),
        ("data[at] += 1; return data[at]", False),
        ("return {(): 1}[tuple(data)[:0]]", False),
    ]:
        exec(
            f"data = list(range(9))\ndef use(at): {body!r}; {body}",
            names := {"__name__": "__main__"},
        )
        yield names["use"], is_indexed


def copies(function):
    with tempfile.TemporaryDirectory() as folder:
        sender, receiver = Sender(Path(folder, "own"), function, {}, None), Receiver()
        return [receiver.load(sender.current(keeps_old=False)) for _ in range(2)]


indexes, changes = closures()
for copy in copies(indexes):
    assert sum(isinstance(cell.cell_contents, Shards) for cell in copy.func.__closure__) == 3
    assert copy(2) == ([2], 1, 1, 2)
assert [copy(1) for copy in copies(changes)] == [5, 5]
for use, is_indexed in uses():
    first, second = copies(use)
    assert isinstance(getattr(first, "func", first).__globals__["data"], Shards) == is_indexed, (
        use.__doc__
    )
    assert first(3) == second(3) == use(3)
# More descriptors would make a worker look through all its objects for open files.
before, kept = len([*Path("/proc/self/fd").iterdir()]), copies(indexes)
assert len([*Path("/proc/self/fd").iterdir()]) == before
print("checked on", sys.version_info[:2])
