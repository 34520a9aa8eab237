"""Faults of the server, in their plainest form. The numbers are those of docs/recovery.md."""

import pytest

from faults.site import Site, timed
from harness import Exit, start_superexec

pytestmark = pytest.mark.slow


def test_12_server_killed_in_mid_round(sandbox, release, runner):
    site = Site(sandbox, release, "--database", sandbox.path / "state.db", nodes=1, runner=runner)
    held = site.hold(site.victim, rounds=2)
    site.server.kill()
    held.release()
    with timed("from the restart to the end of two rounds"):
        site.server.start()
        assert site.expect_whole(held.run)["short"] is None


def test_13_server_killed_with_no_database_flag(sandbox, release):
    site = Site(sandbox, release, nodes=1)
    site.server.kill()
    site.server.start()
    site.expect_next_run_whole()
    assert site.victim.process.status is None


def test_14_servers_superexec_killed(sandbox, release):
    """Only --isolation process has one: otherwise the server starts each ServerApp itself."""
    flags = ("--report-after", "1s", "--claim-timeout", "20s")
    site = Site(sandbox, release, *flags, nodes=1, isolation="process", runner="stock")
    site.cluster.executor.kill_tree()
    run = site.submit()
    assert site.wait_for_details(run, "xec")["status"] == "pending"
    assert "claim" in site.umbel.wait(run, Exit.FAILED)["details"]

    start_superexec(sandbox, release, site.server.address)
    site.expect_next_run_whole()
