"""The `umbel` command as a client."""

from enum import IntEnum

from harness.apps import run_config_flags
from harness.layout import UMBEL
from harness.waiting import wait_until


class Exit(IntEnum):
    COMPLETED = 0
    FAILED = 1
    USAGE = 2
    STOPPED = 3
    TIMED_OUT = 4
    UNREACHABLE = 5


class Umbel:
    """Finds its server through the state directory, and builds apps with `release`."""

    def __init__(self, sandbox, directory, release=None):
        self._sandbox = sandbox
        self._directory = directory
        self._release = release

    def call(self, *words):
        """Return the finished process."""
        return self._sandbox.run("umbel", self._command(words), release=self._release)

    def start(self, *words):
        """Return the process at once."""
        return self._sandbox.start("umbel", self._command(words), release=self._release)

    def json(self, *words):
        return self.call(*words, "--format", "json").expect(0).json()

    def submit(self, app, **config):
        """Return the id of the new run."""
        return self.json("run", app, *run_config_flags(config))["id"]

    def wait(self, run, expected=Exit.COMPLETED):
        """Return the run once it has ended as expected."""
        return self.call("wait", run, "--format", "json").expect(expected).json()

    def runs(self):
        """By id, newest first."""
        return {run["id"]: run for run in self.json("runs")}

    def nodes(self, *flags):
        """By id."""
        return {node["id"]: node for node in self.json("nodes", *flags)}

    def logs(self, run):
        return self.call("logs", run).expect(0).stdout

    def wait_for_status(self, run, status):
        wait_until(lambda: self.runs()[run]["status"] == status, f"run {run} to be {status}")

    def wait_for_log(self, run, text):
        """Return the run's log once it holds `text`."""
        return wait_until(lambda: text in (log := self.logs(run)) and log, f"{text!r} in the log")

    def wait_for_ready_nodes(self, count):
        """Return their ids."""

        def ready():
            ids = [id_ for id_, node in self.nodes().items() if node["state"] == "ready"]
            return ids if len(ids) == count else None

        return wait_until(ready, f"{count} ready nodes")

    def _command(self, words):
        return [UMBEL, *words, "--dir", self._directory]
