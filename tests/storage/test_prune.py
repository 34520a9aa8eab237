"""`umbel prune` and --retention."""

from functools import partial
from pathlib import Path

import pytest

from campaigns.played import Site, metrics
from harness import SCRIPTED, Exit, Server, Umbel, wait_until
from harness.server import announcement
from harness.wire import WireApp, WireNode, WireRun, fab_bytes
from storage.props import FILES, pulled, query, write_files
from survival.props import BLOB, HTTP_RELEASE, assert_told_to_retry
from survival.test_storage import full_disk

DAY = 86_400_000_000


def fab(mark):
    return fab_bytes({"pyproject.toml": (SCRIPTED / "pyproject.toml").read_text(), "mark": mark})


class Aged(WireRun):
    """Two runs ended 40 days ago and one 10 days ago. One that is as old still runs."""

    def __init__(self, sandbox, database_flags, *flags):
        super().__init__(sandbox, HTTP_RELEASE, *database_flags, *flags)
        self.app.log("of the old run\n")
        self.app.push(self.app.message_to(self.node.id, b"small"))
        self.node.push(self.node.reply_to(self.node.receive()[0], b"small too"))
        self.app.finish()
        self.old, shared = self.id, fab("shared")
        self.sharing, self.recent = map(self.control.start_run, (shared, fab("recent")))
        for run in (self.sharing, self.recent):
            self.umbel.json("stop", run)
        self.node.heartbeat()
        self.id = self.control.start_run(shared)
        self.app = WireApp(self.connect(), self.id)
        self.message = self.app.message_to(self.node.id, BLOB)
        self.app.push(self.message)
        for run in (self.old, self.recent, self.id):
            write_files(self.server.dir / f"outputs/{run}")
            write_files(self.server.dir / f"runs/{run}", {"output.log": b"printed"})

        self.server.stop()
        self.query = lambda *statements: query(self.server.dir, database_flags, *statements)
        recent = self.recent - (self.recent >> 63 << 64)
        self.query(
            f"UPDATE runs SET submitted_at = submitted_at - {40 * DAY}",
            f"UPDATE runs SET ended_at = ended_at - {40 * DAY}, retired = 1 WHERE ended_at > 0",
            f"UPDATE runs SET ended_at = ended_at + {30 * DAY} WHERE id = {recent}",
            f"UPDATE events SET at = at - {40 * DAY}",
        )

    def assert_pruned(self):
        assert set(self.umbel.runs()) == {str(self.recent), str(self.id)}
        for folder in ("outputs", "runs"):
            assert {p.name for p in (self.server.dir / folder).iterdir()} == set(self.umbel.runs())
        assert pulled(self._sandbox, self.umbel, self.recent) == FILES
        assert self.umbel.json("events", "--run", self.id)[0]["kind"] == "pending"
        assert self.umbel.call("why", self.node.id).wait() == 0

        assert self.node.receive()[1] == self.message.objects
        fab_hash = self.umbel.runs()[str(self.id)]["fab_hash"]
        call = {"node": {"node_id": self.node.id}, "run_id": self.id, "hash_str": fab_hash}
        assert self.node.call("GetFab", **call).fab.content


def test_prune_removes_what_is_old_and_not_needed(sandbox, database_flags):
    aged = Aged(sandbox, database_flags)
    aged.restart()
    assert "--older-than" in aged.umbel.call("prune").expect(Exit.USAGE).stderr
    runs, events = aged.umbel.runs(), aged.umbel.json("events")

    plan = aged.umbel.json("prune", "--older-than", "30d", "--dry-run")
    assert plan["runs"] == [str(aged.old), str(aged.sharing)]
    assert plan["fabs"] == 1
    assert plan["output_bytes"] == sum(map(len, FILES.values()))
    assert plan["events"] > 0
    assert (aged.umbel.runs(), aged.umbel.json("events")) == (runs, events)
    assert pulled(sandbox, aged.umbel, aged.old) == FILES

    assert f"removed run {aged.old}\n" in aged.umbel.call("prune", "--older-than", "30d").stdout
    aged.assert_pruned()
    again = aged.umbel.json("prune", "--older-than", "30d")
    assert (again["runs"], again["fabs"], again["events"]) == ([], 0, 0)
    assert any(str(aged.old) in e["cause"] for e in aged.umbel.json("events"))

    aged.server.stop()
    assert aged.query("SELECT count(*) FROM fabs") == [(2,)]
    for table in ("messages", "logs", "events"):
        assert aged.query(f"SELECT run FROM {table} WHERE run NOT IN (SELECT id FROM runs)") == []


@pytest.mark.root
def test_prune_frees_a_full_disk_and_succeeds(sandbox):
    aged, disk = Aged(sandbox, []), sandbox.dir("disk")
    mount = f"mount -t tmpfs -o size=20m tmpfs {disk} && cp -a {aged.server.dir}/. {disk}"
    wrapper = ["unshare", "--mount", "sh", "-c", f'{mount} && exec "$0" "$@"']
    server = aged.server = Server(sandbox, None, *aged.server.flags, wrapper=wrapper)
    server.dir = disk
    pid = server.spawn().pid
    server.dir = Path(f"/proc/{pid}/root{disk}")
    announcement(server.dir, server.process)
    aged.umbel = Umbel(sandbox, server.dir)
    aged.node.wire = aged.connect()
    aged.node.heartbeat()

    with pytest.raises(OSError, match="No space left"):
        (server.dir / f"outputs/{aged.old}/large").write_bytes(bytes(20 << 20))
    assert_told_to_retry(WireNode(aged.connect()).join)

    assert len(aged.umbel.runs()) == 4
    report = aged.umbel.json("prune", "--older-than", "30d")
    assert report["runs"] == [str(aged.old), str(aged.sharing)]
    aged.assert_pruned()


def test_a_prune_that_cannot_commit_says_what_is_left_to_do(sandbox):
    aged = Aged(sandbox, [])
    aged.restart()
    with full_disk(aged.server):
        told = aged.umbel.call("prune", "--older-than", "30d").expect(Exit.UNREACHABLE).stderr
    assert "outputs are removed, but their records remain" in told
    assert len(aged.umbel.json("prune", "--older-than", "30d")["runs"]) == 2
    aged.assert_pruned()


def test_a_campaign_keeps_its_runs_and_its_app_until_it_is_forgotten(sandbox, database_flags):
    site = Site(sandbox, *database_flags)
    site.submit("[sweep]\nseed = [1, 2]")
    app = site.app(1)
    site.exchange(app, site.nodes[0], metrics(loss=1.0))
    site.lab.campaign("pause").expect(0)
    app.finish()
    # This one has no run yet.
    site.lab.pack(other="app")
    site.lab.write("[placement]\nmin-nodes = 9", name="other")
    site.lab.campaign("run", "--detach", name="other").expect(0)
    site.lab.campaign("cancel", name="other").expect(0)
    site.server.stop()
    stored = partial(query, site.server.dir, database_flags)
    stored("UPDATE runs SET retired = 1", "DELETE FROM runs WHERE campaign = 'other'")
    site.server.start()

    report = site.umbel.json("prune", "--older-than", "0")
    assert (report["runs"], report["fabs"]) == ([], 0)
    assert len(site.umbel.json("metrics", app.run)) == 1

    for verb in ("cancel", "forget"):
        site.lab.campaign(verb).expect(0)
    report = site.umbel.json("prune", "--older-than", "0")
    assert (report["runs"], report["fabs"]) == ([str(app.run)], 1)
    site.server.stop()
    assert stored("SELECT run FROM metrics") == []
    assert stored("SELECT hash FROM fabs") == stored("SELECT fab FROM campaigns")


@pytest.mark.s3
def test_retention_prunes_unasked_and_in_the_bucket_too(sandbox, bucket):
    aged = Aged(sandbox, [], *bucket.flags)
    kept = f"state/outputs/{aged.old}0/model"
    for key in (f"state/outputs/{aged.old}/model", kept):
        bucket.put(key, b"weights")
    aged.server.flags += ["--retention", "30d"]
    aged.restart()
    wait_until(lambda: len(aged.umbel.runs()) == 2, "the old runs to go")
    assert bucket.keys("state/outputs/") == [kept]
    aged.assert_pruned()
