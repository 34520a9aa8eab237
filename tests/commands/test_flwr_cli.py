"""The stock `flwr` command against Umbel's Control API."""

import re

import pytest

from harness import SCRIPTED, Cluster, report_in


@pytest.fixture(scope="module")
def cluster(shared_sandbox, release):
    return Cluster(shared_sandbox, release, nodes=0)


def test_a_run_gets_its_config_and_shows_in_ls_and_log(cluster):
    overrides = {"text": "two wörds", "count": -3, "rate": 0.25, "flag": True, "nested.key": "deep"}
    run = cluster.flwr.submit(SCRIPTED, **overrides)
    cluster.umbel.wait(run)

    listed = cluster.flwr.runs()[run]
    assert listed["status"] == "finished:completed"
    assert (listed["fab-id"], listed["fab-version"]) == ("umbel/scripted", "1.0.0")
    assert "N/A" not in (listed["running-at"], listed["finished-at"])
    table = cluster.flwr.ls("--run-id", run).expect(0).stdout
    assert run in table
    assert "finished:completed" in table

    log = cluster.flwr.log(run, "--show").expect(0).stdout
    assert report_in(log)["config"] == {"ending": "return", "until": ""} | overrides
    assert log.count("the script has ended") == 1


def test_run_stream_shows_output_as_it_comes_and_ends_with_the_run(cluster, tmp_path):
    stream = cluster.flwr.stream(SCRIPTED, ending="wait", until=tmp_path / "go")
    stream.wait_for_output("end of report")
    assert "the script has ended" not in stream.stdout

    (tmp_path / "go").touch()
    assert stream.expect(0).stdout.count("the script has ended") == 1
    assert stream.stdout.count("end of report") == 1


def test_stop_ends_a_run_once(cluster):
    run = cluster.submit(SCRIPTED, ending="wait")
    cluster.umbel.wait_for_log(run, "end of report")

    assert cluster.flwr.stop(run, "--format", "json").json()["success"]
    assert cluster.flwr.runs()[run]["status"] == "finished:stopped"
    assert "end of report" in cluster.flwr.log(run, "--stream").expect(0).stdout
    assert "already" in cluster.flwr.stop(run).output


def test_an_unknown_run_is_reported(cluster):
    flwr = cluster.flwr
    for command in (flwr.stop(12345), flwr.log(12345), flwr.ls("--run-id", 12345)):
        assert re.search("Run ID not found|no run 12345", command.output), command.describe()


def test_an_unknown_run_config_key_is_named_and_makes_no_run(cluster):
    before = cluster.umbel.runs().keys()
    answer = cluster.flwr.run(SCRIPTED, "--format", "json", cuont=3).json()
    assert not answer["success"]
    assert "cuont" in answer["error-message"]
    assert cluster.umbel.runs().keys() == before
