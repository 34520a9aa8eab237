"""The app that these tests interrupt, and the means to do so."""

import itertools
import os
import signal

from harness import ROOT, Exit, report_in, wait_until

TENACIOUS = ROOT / "tests/resuming/tenacious"
# Checkpoints may take a twentieth of a run's time. With a lead, the app can afford them all.
SLOWLY = {"lead": 2.0, "pause": 0.05}
_DESKS = itertools.count()


class Desk:
    """Holds the app at places such as `server-3` and `client-3`. Pass `desk=desk.path` to it."""

    def __init__(self, sandbox, *held):
        self.path = sandbox.dir(f"desk-{next(_DESKS)}")
        for place in held:
            self.hold(place)

    def hold(self, place):
        (self.path / f"reached-{place}").unlink(missing_ok=True)
        (self.path / f"hold-{place}").touch()

    def release(self, place):
        (self.path / f"hold-{place}").unlink()

    def wait_for(self, place):
        """Return the id of the process that has come there."""
        path = self.path / f"reached-{place}"
        wait_until(path.exists, f"the app to reach {place}")
        return int(path.read_text())


def outcome(umbel, run):
    """All that a run has computed: by its own report, and by Umbel's figures."""
    rows = umbel.json("metrics", run)
    figures = [
        (row["training"], row["round"], row["type"], row["name"], row["values"]) for row in rows
    ]
    return {"report": report_in(umbel.logs(run)), "figures": sorted(figures, key=repr)}


def unbroken(cluster, app=TENACIOUS, **config):
    run = cluster.submit(app, **config)
    cluster.umbel.wait(run)
    return outcome(cluster.umbel, run)


def interrupted(cluster, at=6, app=TENACIOUS, **config):
    """Return a run whose ServerApp was killed at the end of that round."""
    desk = Desk(cluster.sandbox, place := f"server-{at}")
    run = cluster.submit(app, desk=desk.path, **SLOWLY, **config)
    os.kill(desk.wait_for(place), signal.SIGKILL)
    ended = cluster.umbel.wait(run, Exit.FAILED)
    desk.release(place)
    return ended


def resumed(umbel, run, expected=Exit.COMPLETED, *flags):
    """Return the next attempt once it has ended."""
    words = ["resume", run["id"], "--wait", "--format", "json", *flags]
    return umbel.call(*words).expect(expected).json()


def damage(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def checkpoints(state_dir, run):
    return sorted((state_dir / "umbel.checkpoints" / run["id"] / "rounds").glob("*.zip"))
