"""Held pulls must not leave an app waiting for a node that it has no wish to wait for.

How soon such apps go on, compared with stock, is for `scripts/bench holding` to say.
"""

import json
import re

from harness import ROOT, Cluster


def test_apps_that_poll_or_time_out_go_on_beside_a_node_that_never_answers(sandbox, release):
    log = Cluster(sandbox, release, runner="stock").train(
        ROOT / "bench/app", timeouts="1", updates=2
    )

    # The app fails on any reply for the slow node, so it reached its end without one.
    measured = json.loads(re.search(r"measured (\{.*\})", log)[1])
    assert set(measured) == {"seconds_by_timeout", "updates_per_minute"}
