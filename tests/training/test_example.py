"""examples/digits, run as scripts/demo runs it."""

import re

from harness import DIGITS, PATIENCE, Umbel


def test_the_example_learns_on_three_local_nodes(sandbox, release):
    umbel = Umbel(sandbox, sandbox.path / "state", release)
    command = umbel.start("run", DIGITS, "--local", 3, "--wait", "--run-config", "rounds=3")
    log = command.expect(0, timeout=3 * PATIENCE).stdout

    accuracies = [float(score) for score in re.findall(r"round \d: test accuracy (.+)%", log)]
    assert len(accuracies) == 4
    assert accuracies == sorted(set(accuracies))
    # A node that trains alone stays near 40%.
    assert accuracies[-1] > 75
    assert log.count("Received 3 results and 0 failures") == 3
    assert not command.descendants()
