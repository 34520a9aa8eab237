"""A process and everything that it starts."""

import contextlib
import json
import re
import shlex
import signal
import subprocess

import psutil

from harness.waiting import PATIENCE, wait_until

# Descendants inherit this variable, so they can be found even after they have changed session or
# lost their parent, as a ServerApp does when its server is killed.
LINEAGE = "HARNESS_LINEAGE"


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def living(lineage):
    """The processes whose lineage starts with `lineage`."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.environ().get(LINEAGE, "").startswith(lineage):
                found.append(process)
    return found


def kill_all(lineage):
    def none_left():
        # Repeated, because one may have forked since it was listed.
        processes = living(lineage)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        return not processes

    wait_until(none_left, "killed processes to end")


class Process:
    """Made by a `Sandbox`. Its output goes to files, which can be read while it runs."""

    def __init__(self, name, command, *, cwd, env, lineage, log_stem):
        self.name = name
        self.command = [str(word) for word in command]
        self._lineage = lineage
        self._stdout = log_stem.with_name(f"{log_stem.name}.out")
        self._stderr = log_stem.with_name(f"{log_stem.name}.err")
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self._popen = subprocess.Popen(
                self.command,
                cwd=cwd,
                env={**env, LINEAGE: lineage},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        self.pid = self._popen.pid

    @property
    def status(self):
        """The exit status, minus the signal that ended it, or None while it runs."""
        return self._popen.poll()

    @property
    def stdout(self):
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self):
        return self._stderr.read_text(errors="replace")

    @property
    def output(self):
        return self.stdout + self.stderr

    def json(self):
        return json.loads(self.stdout)

    def wait(self, timeout=PATIENCE):
        """Return the exit status."""
        return self._popen.wait(timeout)

    def expect(self, status, timeout=PATIENCE):
        """Wait for the process to end with `status`, and return the process."""
        __tracebackhide__ = True
        assert self.wait(timeout) == status, f"expected exit status {status}\n{self.describe()}"
        return self

    def wait_for(self, condition, what):
        """Like `wait_until`, but fails as soon as the process has ended."""
        __tracebackhide__ = True

        def met():
            ended = self.status is not None
            value = condition()
            assert value or not ended, f"{self.name} ended before {what}\n{self.describe()}"
            return value

        return wait_until(met, what)

    def wait_for_output(self, pattern):
        """Return the first match of a regular expression."""
        return self.wait_for(lambda: re.search(pattern, self.output), f"output like {pattern!r}")

    def send(self, signal_number):
        self._popen.send_signal(signal_number)

    def terminate(self):
        """Send SIGTERM and return the exit status."""
        self.send(signal.SIGTERM)
        return self.wait()

    def kill(self):
        """Send SIGKILL to this process alone."""
        self.send(signal.SIGKILL)
        self.wait()

    def kill_tree(self):
        kill_all(self._lineage)
        self.wait()

    def descendants(self, program=""):
        """Its living descendants, orphans too, that have `program` in their first five words.

        Five, because the interpreter and Umbel's runner come before a ServerApp's program.
        """
        found = []
        for process in living(self._lineage):
            with contextlib.suppress(psutil.Error):
                if process.pid != self.pid and program in " ".join(process.cmdline()[:5]):
                    found.append(process)
        return found

    def describe(self, lines=50):
        state = "running" if self.status is None else f"exit status {self.status}"
        text = [f"$ {shlex.join(self.command)}", f"pid {self.pid}, {state}"]
        for label, stream in (("stdout", self.stdout), ("stderr", self.stderr)):
            if stream:
                text += [f"[{label}]", *stream.splitlines()[-lines:]]
        return "\n".join(text)
