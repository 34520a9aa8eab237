"""/metrics, the alert rules, the server's log and shell completions."""

import json
import re
import shutil
import ssl
import subprocess

import httpx
import pytest

from harness import RELEASES, ROOT, UMBEL, wait_until
from harness.wire import Refused, WireRun
from security.server import SecureServer

NEW = RELEASES[-1]
ALERTS = ROOT / "deploy/alerts.yml"


def scrape(address):
    return httpx.get(f"http://{address}/metrics", trust_env=False).raise_for_status().text


def series(text):
    return {name: float(value) for name, value in re.findall(r"(?m)^(umbel_.*) (\S+)$", text)}


def exchange(run, pulls=1):
    question = run.app.message_to(run.node.id, b"q" * 100_000)
    run.app.push(question)
    for _ in range(pulls - 1):
        run.node.pull()
    envelope, _ = run.node.receive()
    run.node.push(run.node.reply_to(envelope, b"answer"))
    run.app.receive(question.id)


def promtool(*words, text=None):
    program = shutil.which("promtool")
    assert program, "promtool is not installed"
    done = subprocess.run([program, *words], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_figures_follow_a_run_and_no_label_comes_from_a_caller(sandbox):
    run = WireRun(sandbox, NEW)
    exchange(run, pulls=2)
    with pytest.raises(Refused):
        run.connect().send("Fleet/Invented", b"")
    during = series(scrape(run.server.address))
    run.app.finish()
    text = scrape(run.server.address)
    after = series(text)

    assert (during['umbel_runs{state="running"}'], after['umbel_runs{state="running"}']) == (1, 0)
    assert after['umbel_nodes{state="ready"}'] == 1
    assert after['umbel_runs_ended_total{status="completed"}'] == 1
    assert after["umbel_run_queue_seconds_count"] == after["umbel_message_queue_seconds_count"] == 1
    assert after["umbel_redeliveries_total"] == 1
    assert after['umbel_call_seconds_count{call="PullMessages",service="Fleet"}'] == 2
    assert after["umbel_commit_seconds_count"] > during["umbel_commit_seconds_count"]
    assert min(after["umbel_received_bytes_total"], after["umbel_sent_bytes_total"]) > 100_000
    assert not re.search(f"(?i)invented|{run.id}|{run.node.id}", text)
    lacking = set(re.findall(r"umbel_\w+", ALERTS.read_text())) - set(re.findall(r"\w+", text))
    # This server has no named node and no certificate.
    assert lacking == {"umbel_node_up", "umbel_certificate_expiry_timestamp_seconds"}


def test_with_accounts_only_the_health_listener_gives_them_to_anyone(sandbox):
    server = SecureServer(sandbox, None, "--health-server-address", "127.0.0.1:0").start()
    assert series(scrape(server.announcement["addresses"]["health"]))["umbel_healthy"] == 1
    viewer = {"authorization": f"Bearer {server.token('prometheus', '--role', 'viewer')}"}
    joiner = {"authorization": f"Bearer {server.token('lab', '--join')}"}
    views = "overview nodes node runs run log outputs timeline curves campaigns campaign csv"
    context = ssl.create_default_context(cafile=server.ca)
    with httpx.Client(base_url=f"https://{server.address}", verify=context, trust_env=False) as web:
        assert web.get("/metrics", headers=viewer).status_code == 200
        for path in ["/metrics", *(f"/dashboard/api/{view}" for view in views.split())]:
            assert [web.get(path, headers=h).status_code for h in ({}, joiner)] == [401, 401]


@pytest.mark.prometheus
def test_promtool_accepts_the_metrics(sandbox):
    run = WireRun(sandbox, NEW)
    exchange(run)
    promtool("check", "metrics", text=scrape(run.server.address))


@pytest.mark.prometheus
def test_each_alert_fires_on_its_trouble_and_none_on_a_healthy_server():
    promtool("test", "rules", ROOT / "tests/watching/alerts_test.yml")


def test_json_logs_carry_the_ids_as_text(sandbox):
    run = WireRun(sandbox, NEW, "--log-format", "json")
    run.app.finish()
    run.server.stop()
    lines = [json.loads(line) for line in run.server.log.splitlines()]
    assert any((line.get("event"), line.get("run")) == ("completed", str(run.id)) for line in lines)
    assert any(line.get("node") == str(run.node.id) for line in lines)


@pytest.mark.full
def test_a_healthy_idle_server_logs_nothing(sandbox):
    run = WireRun(sandbox, NEW)
    run.app.finish()
    wait_until(lambda: "completed" in run.server.log, "the run's last line")
    before = run.server.log
    run.node.heartbeat()
    run.control.runs()
    run.umbel.nodes()
    for path in ("", "health", "metrics", "dashboard/api/overview", "favicon.ico"):
        httpx.get(f"http://{run.server.address}/{path}", trust_env=False)
    # It is held until ten seconds, and as many of the server's ticks, have passed.
    run.connect().call("Runtime/AcquireTask", supported_task_types=["flwr-serverapp"])
    assert run.server.log == before


def test_bash_completes_a_command(sandbox):
    script = f'''eval "$({UMBEL} completions bash)"
        COMP_WORDS=(umbel campaign rep) COMP_CWORD=2
        _umbel umbel rep campaign; echo "${{COMPREPLY[@]}}"'''
    assert sandbox.run("bash", ["bash", "-c", script]).expect(0).stdout == "report\n"
