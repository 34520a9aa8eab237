"""What an operator can ask and order: why, events, drain and resume."""

import pytest

from faults.site import Site
from harness import RELEASES


@pytest.fixture
def site(sandbox):
    """One release is enough: the nodes have no part in these commands."""
    return Site(sandbox, RELEASES[0], "--report-after", "1s", supervised=True)


def test_why_names_the_node_that_a_run_waits_for(site):
    victim, other = site.nodes
    held = site.hold(victim)
    site.wait_for_details(held.run, victim.title)

    of_run = site.umbel.json("why", held.run)
    assert victim.title in of_run["summary"]
    assert other.title not in of_run["summary"]
    assert of_run["advice"]
    assert victim.title in site.umbel.call("why", held.run).expect(0).stdout
    of_node = site.umbel.json("why", victim.name)["node"]
    assert (of_node["state"], of_node["holding"]["run"]) == ("busy", held.run)
    assert of_node["holding"]["type"] == "train"
    assert of_node["last_heartbeat"]
    assert of_node["last_pull"]

    held.release()
    site.expect_whole(held.run)
    assert site.outcomes(held.run) == {victim.id: "replied", other.id: "replied"}


def test_a_drained_node_stays_out_across_a_restart_until_it_is_resumed(site):
    victim, other = site.nodes
    drained = site.umbel.json("nodes", "drain", victim.name, "--reason", "bad fan")
    assert drained["state"] == "drained"
    assert "bad fan" in drained["reason"]

    victim.program("flower-supernode").kill()
    joined_twice = r"(?s)has joined the server.*has joined the server"
    victim.process.wait_for_output(joined_twice)
    site.expect_whole(site.submit(), [other])
    assert victim.record["state"] == "drained"

    site.umbel.json("nodes", "resume", victim.name)
    site.expect_next_run_whole()
    by_operator = [event["kind"] for event in victim.events() if event["actor"] == "operator"]
    assert by_operator == ["drained", "ready"]
