"""Loops that an app has written itself, and nodes that are still at work between two rounds."""

import pytest

from harness import RELEASES, Cluster, report_in
from resuming.props import resumed
from resuming.written import killed

OWN_START = """
    class Own(FedAvg):
        def start(self, grid, arrays, rounds, timeout, config, evaluate_fn):
            result, momentum, number = Result(), 0.0, 0
            {loop}:
                {count}
                messages = self.configure_train(number, arrays, config, grid)
                replies = grid.send_and_receive(messages)
                mean, _ = self.aggregate_train(number, replies)
                momentum += 1
                arrays = ArrayRecord([mean["0"].numpy() + momentum])
                evaluate_fn(number, arrays)
            result.arrays = arrays
            return result
"""
OWN = "strategy = Own(fraction_evaluate=0)"
# Each round fetches the replies to the round before, and leaves its own messages open.
LAGGING = """
    class Lagging(FedAvg):
        def start(self, grid, arrays, rounds, timeout, config, evaluate_fn):
            result, open_ids = Result(), []
            for number in range(1, rounds + 1):
                replies = []
                while len(replies) < len(open_ids):
                    known = {it.metadata.reply_to_message_id for it in replies}
                    replies += grid.pull_messages([it for it in open_ids if it not in known])
                assert {it.metadata.reply_to_message_id for it in replies} == set(open_ids)
                if replies:
                    arrays, _ = self.aggregate_train(number, replies)
                open_ids = grid.push_messages(self.configure_train(number, arrays, config, grid))
                evaluate_fn(number, arrays)
            result.arrays = arrays
            return result
"""
COUNTING = """
    own = context.state.setdefault("own", MetricRecord({"count": 0}))
    own["count"] += 1
    weights += own["count"]
"""


@pytest.fixture(scope="module", params=RELEASES[:1], ids=str)
def release(request):
    return request.param


def model_of(cluster, run):
    return report_in(cluster.umbel.logs(run["id"]))["model"]


@pytest.mark.parametrize(
    ("loop", "count"),
    [("for number in range(1, rounds + 1)", ""), ("while number < rounds", "number += 1")],
    ids=["for", "while"],
)
def test_a_strategy_with_its_own_start_goes_on_with_its_variables(cluster, loop, count):
    run = killed(cluster, server=OWN_START.format(loop=loop, count=count), before=OWN)
    last = resumed(cluster.umbel, run)
    assert (last["resumed"]["round"], last["details"]) == (2, "")
    assert model_of(cluster, last) == [6 + 21]


def test_one_whose_rounds_cannot_be_told_says_so_before_its_first_reply(cluster):
    loop = "for _ in []:\n                self.configure_train\n            for number in range(9)"
    server = OWN_START.format(loop=loop, count="")
    before = f"""
        {OWN}
        push = grid.push_messages
        grid.push_messages = lambda messages: (push(messages), os.kill(os.getpid(), 9))
    """
    run = killed(cluster, server=server, before=before)
    assert run["no_checkpoint"] == "Own.start does not have one plain loop over its rounds"


def test_messages_that_are_open_at_a_checkpoint_are_sent_again(cluster):
    before = "strategy = Lagging(fraction_evaluate=0)"
    last = resumed(cluster.umbel, killed(cluster, server=LAGGING, before=before, train=COUNTING))
    assert last["resumed"]["round"] > 0
    assert model_of(cluster, last) == [1 + 2 + 3 + 4 + 5]


@pytest.mark.parametrize("state", ["weights += 1", COUNTING], ids=["stateless", "stateful"])
def test_a_straggler_does_not_prevent_checkpoints(sandbox, state):
    cluster = Cluster(sandbox, RELEASES[0], nodes=2)
    train = f"{state}\n    while place == 1 and number > 1: time.sleep(1)"
    # The timeout ends each round that the straggler is in, once the other node has answered.
    before = """
        wait = grid.send_and_receive
        def wait_for_one(messages, timeout):
            messages = sorted(messages, key=lambda it: grid.roster.name_of(it.metadata.dst_node_id))
            is_late = len(messages) > 1 and config["server-round"] > 1
            return wait(messages[:1]) + wait(messages[1:], timeout=0 if is_late else None)
        grid.send_and_receive = wait_for_one
    """
    run = killed(cluster, train=train if state is COUNTING else f"    {train}", before=before)
    last = resumed(cluster.umbel, run)
    assert last["resumed"]["round"] == 3
    assert model_of(cluster, last) == [21 if state is COUNTING else 6]
    assert ("the context.state that node node-1 had" in last["details"]) == (state is COUNTING)
