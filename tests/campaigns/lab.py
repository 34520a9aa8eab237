"""A researcher's folder: an app, a campaign file, and the commands to use on them."""

import json
import shutil

from harness import ROOT, UMBEL, wait_until
from harness.wire import fab_bytes

SWEPT = ROOT / "tests/campaigns/swept"
# For a server whose nodes and ServerApps a test plays: they call only when it tells them to.
PLAYED = ["--isolation=process", "--node-timeout=1h", "--disconnect-grace=1h"]
PLAYED += ["--pull-timeout=off", "--app-timeout=off"]


class Lab:
    """`release` builds and runs the app. Without one, the app is a FAB that nobody executes."""

    def __init__(self, sandbox, release=None, *, state=None):
        self.sandbox = sandbox
        self.release = release
        self.path = sandbox.path / "lab"
        self.desk = sandbox.dir("desk")
        self.state = state or self.path / ".umbel"
        shutil.copytree(SWEPT, self.path, ignore=shutil.ignore_patterns("__pycache__"))
        if not release:
            self.pack()

    def pack(self, tail="", **files):
        project = (SWEPT / "pyproject.toml").read_text() + tail
        (self.path / "app.fab").write_bytes(fab_bytes({"pyproject.toml": project, **files}))

    def write(self, body, name="mia"):
        app = "." if self.release else "app.fab"
        head = f'name = "{name}"\napp = "{app}"\n[config]\ndesk = {json.dumps(str(self.desk))}\n'
        (self.path / f"{name}.toml").write_text(head + body)

    def start(self, *words, env=None):
        command = [UMBEL, *words, "--dir", self.state]
        return self.sandbox.start("umbel", command, release=self.release, cwd=self.path, env=env)

    def campaign(self, verb, *words, name="mia"):
        """Return the finished process."""
        process = self.start("campaign", verb, f"{name}.toml", *words)
        process.wait()
        return process

    def status(self, name="mia"):
        return self.campaign("status", "--format", "json", name=name).expect(0).json()

    def results(self, name="mia"):
        return self.campaign("results", "--format", "json", name=name).expect(0).json()

    def attempt(self, number, count=1):
        """Wait for that attempt at a run to be submitted, and return its id."""

        def attempts():
            (run,) = (run for run in self.status()["runs"] if run["number"] == number)
            return run["attempts"][count - 1 :]

        return int(wait_until(attempts, f"attempt {count} of run {number}")[0])

    def hold(self, seed):
        (self.desk / f"hold-{seed}").touch()

    def let_go(self, seed):
        (self.desk / f"hold-{seed}").unlink()

    def reached(self, seed):
        """The pid of the ServerApp with that seed, once it is at work."""
        path = self.desk / f"reached-{seed}"
        return path.exists() and int(path.read_text() or 0)

    def ledger(self):
        path = self.desk / "ledger"
        return sorted(map(int, path.read_text().split())) if path.exists() else []
