"""Each deadline flag takes effect, and its reason is wherever a user looks."""

import time

import pytest

from harness import Exit, Sandbox, Server, Umbel, wait_until
from harness.wire import Wire, WireApp, WireControl, WireNode, WireRun
from survival.props import HTTP_RELEASE, error_reply, keep_beating


def play(sandbox, release, *flags):
    played = WireRun(sandbox, release, "--reply-hold", "0", *flags)
    return played, f"node {played.node.id} (127.0.0.1)"


def give_message(played):
    message = played.app.message_to(played.node.id, b"model")
    played.app.push(message)
    played.node.receive()
    return message


def assert_fails_with(umbel, run, reason):
    assert reason in umbel.wait(run, Exit.FAILED)["details"]
    for words in (["logs", run], ["runs"], ["why", run], ["events", "--run", run]):
        assert reason in umbel.call(*words).expect(0).stdout, f"not in `umbel {words[0]}`"


def assert_is_short_with(played, reason):
    umbel, run = played.umbel, str(played.id)
    assert reason in umbel.runs()[run]["short"]
    played.app.finish()
    for words in (["logs", run], ["runs"], ["why", run], ["events", "--run", run]):
        assert reason in umbel.call(*words).expect(0).stdout, f"not in `umbel {words[0]}`"


def wait_for_state(played, state):
    def record():
        node = played.umbel.nodes()[str(played.node.id)]
        return node["state"] == state and node

    return wait_until(record, f"the node to be {state}")


def submit_to(sandbox, server):
    run = WireControl(Wire(sandbox, HTTP_RELEASE, server.start().address)).start_run()
    return Umbel(sandbox, server.dir), run


def test_claim_timeout(sandbox):
    server = Server(sandbox, None, "--isolation", "process", "--claim-timeout", "1s")
    assert_fails_with(*submit_to(sandbox, server), "no SuperExec claimed it within 1 s")


def test_start_timeout(sandbox):
    mute = sandbox.dir("bin") / "flwr-serverapp"
    mute.write_text(
        '#!/bin/sh\ncase "$*" in *--token*) exec /bin/sleep 600;; esac\n'
        f'exec {HTTP_RELEASE.bin}/flwr-serverapp "$@"\n'
    )
    mute.chmod(0o755)
    path = {"PATH": f"{mute.parent}:{HTTP_RELEASE.bin}"}
    server = Server(sandbox, None, "--start-timeout", "2s", env=path)
    assert_fails_with(*submit_to(sandbox, server), "did not call in within 2 s")
    wait_until(lambda: not server.process.descendants(), "the mute app to be ended")


def test_app_timeout(sandbox, release):
    played, _ = play(sandbox, release, "--app-timeout", "3s")
    assert_fails_with(played.umbel, played.id, "its ServerApp has not called for 3 s")


def test_take_timeout(sandbox, release):
    played, name = play(sandbox, release, "--take-timeout", "2s")
    message = played.app.message_to(played.node.id, b"model")
    played.app.push(message)
    assert error_reply(played, message) == f"{name} did not take it within 2 s"
    assert_is_short_with(played, f"{name} did not take it within 2 s")


def test_answer_timeout(sandbox, release):
    played, name = play(sandbox, release, "--answer-timeout", "2s")
    reason = error_reply(played, give_message(played))
    assert reason.startswith(f"{name} is stalled: it took the train message at")
    assert "did not answer within 2 s" in wait_for_state(played, "stalled")["reason"]
    assert_is_short_with(played, reason)


def test_pull_timeout(sandbox):
    played, name = play(sandbox, HTTP_RELEASE, "--pull-timeout", "2s")
    keep_beating(played.node, lambda: not played.app.nodes(), "the node to be left out")
    assert_is_short_with(played, f"{name} is stalled: it sends heartbeats but has not pulled")


def test_node_timeout(sandbox):
    played, name = play(sandbox, HTTP_RELEASE, "--node-timeout", "3s")
    assert "it has not called for" in wait_for_state(played, "offline")["reason"]
    assert_is_short_with(played, f"{name} is offline: it has not called for")
    played.node.heartbeat()
    kinds = [event["kind"] for event in played.umbel.json("events", "--node", played.node.id)]
    assert "ready" in kinds[kinds.index("offline") :]


def test_disconnect_grace(sandbox, release):
    played, _ = play(sandbox, release, "--disconnect-grace", "1s", "--node-timeout", "1h")
    with Sandbox(sandbox.dir("brief")) as brief:
        played.node = WireNode(Wire(brief, release, played.server.address)).join()
        played.node.heartbeat()
        assert played.node.id in played.app.nodes()
        # A connection that closes right after a call is taken for a proxy's.
        time.sleep(2)
    wait_for_state(played, "offline")
    assert_is_short_with(played, f"{played.node.id} (127.0.0.1) is offline: its connection closed")


def test_linger_timeout(sandbox):
    played, name = play(sandbox, HTTP_RELEASE, "--linger-timeout", "2s")
    give_message(played)
    played.umbel.json("stop", played.id)
    following = played.control.start_run()
    reason = wait_for_state(played, "stalled")["reason"]
    assert f"train message of run {played.id}, which has ended" in reason
    assert "not come free within 2 s" in reason
    WireApp(played.connect(), following)
    assert f"starting without {name} (stalled: {reason})" in played.umbel.logs(following)


def test_restart_grace(sandbox):
    played, name = play(sandbox, HTTP_RELEASE)
    played.server.flags += ["--restart-grace", "3s", "--node-timeout", "1s"]
    played.crash()
    wait_for_state(played, "offline")
    assert_is_short_with(played, f"{name} is offline: it has not called in the 3 s since")


def test_report_after(sandbox, release):
    played, name = play(sandbox, release, "--report-after", "1s")
    give_message(played)
    wait = f"for {name}: took the train message at"
    played.umbel.wait_for_log(played.id, wait)
    assert wait in played.umbel.runs()[str(played.id)]["details"]
    assert wait in played.umbel.call("runs").expect(0).stdout
    assert wait in played.control.runs()[played.id].status.details


@pytest.mark.parametrize(("flag", "value"), [("--take-timeout", "soon"), ("--node-timeout", "off")])
def test_a_deadline_that_makes_no_sense_is_refused(sandbox, flag, value):
    assert flag in Server(sandbox, None, flag, value).spawn().expect(Exit.USAGE).stderr
