"""`umbel why` and `umbel events` tell a run's story, while it lasts and long after."""

import pytest

from harness import Exit
from harness.wire import WireNode, WireRun
from survival.props import HTTP_RELEASE


@pytest.fixture
def played(sandbox):
    return WireRun(sandbox, HTTP_RELEASE, "--reply-hold", "0")


def send(played, node, server_round):
    message = played.app.message_to(node.id, b"model", group_id=str(server_round))
    played.app.push(message)
    return message


def answer(played, node, server_round):
    message = send(played, node, server_round)
    node.push(node.reply_to(node.receive()[0], b"update"))
    played.app.receive(message.id)


def outcomes(explanation):
    return {
        each["round"]: {int(node["node"]): node["outcome"] for node in each["participants"]}
        for each in explanation["rounds"]
    }


def test_who_took_part_in_each_round_outlasts_the_run_and_the_server(played):
    umbel, steady = played.umbel, played.node
    drained = WireNode(played.connect()).join()
    answer(played, steady, 1)
    answer(played, drained, 1)
    answer(played, steady, 2)
    send(played, drained, 2)
    umbel.json("nodes", "drain", drained.id, "--reason", "its fan is broken")
    send(played, steady, 3)

    expected = {
        1: {steady.id: "replied", drained.id: "replied"},
        2: {steady.id: "replied", drained.id: "failed"},
        3: {steady.id: "open"},
    }
    assert outcomes(umbel.json("why", played.id)) == expected

    umbel.json("stop", played.id)
    played.server.kill()
    assert outcomes(umbel.json("why", played.id)) == expected | {3: {steady.id: "abandoned"}}
    text = umbel.call("why", played.id).expect(0).stdout
    assert f"node {drained.id} (127.0.0.1) is drained: its fan is broken" in text


def test_why_follows_a_wait_from_the_run_to_the_node(played):
    umbel, node = played.umbel, played.node
    send(played, node, 1)
    node.receive()
    umbel.json("stop", played.id)
    following = played.control.start_run()

    of_run = umbel.json("why", following)
    assert f"for node {node.id} (127.0.0.1) (lingering" in of_run["summary"]
    assert any("umbel nodes drain" in line for line in of_run["advice"])
    of_node = umbel.json("why", node.id)
    assert f"train message of run {played.id}, which has ended" in of_node["summary"]
    assert of_node["node"]["holding"]["run"] == str(played.id)
    assert any("restart the SuperNode" in line for line in of_node["advice"])


def test_events_give_each_transition_with_its_actor_across_a_crash(played):
    def told(subject, *filters):
        events = played.umbel.json("events", *filters)
        assert all(event["cause"] for event in events)
        return [f"{e['kind']} by {e['actor']}" for e in events if e["subject"] == subject]

    send(played, played.node, 1)
    played.node.receive()
    played.crash()
    played.umbel.json("stop", played.id)

    of_run = [
        "pending by operator",
        "starting by executor",
        "running by app",
        "stopped by operator",
    ]
    assert told("run", "--run", played.id) == of_run
    of_node = ["registered by node", "ready by node", "busy by node", "lingering by server"]
    assert told("node", "--node", played.node.id) == of_node
    assert told("server") == ["started by server"] * 2
    assert played.umbel.json("events", "--limit", 2) == played.umbel.json("events")[-2:]


def test_why_says_when_it_knows_no_such_run_or_node(played):
    refused = played.umbel.call("why", "gpu-99")
    assert refused.status in (Exit.FAILED, Exit.USAGE)
    assert "gpu-99" in refused.stderr
