"""`umbel serve`."""

import json

from harness.layout import UMBEL


def announcement(directory, process):
    """Wait until `process` has written server.json to `directory`, and return the content."""

    def read():
        try:
            content = json.loads((directory / "server.json").read_text())
        except FileNotFoundError:
            return None
        # A killed server leaves its file behind.
        return content if content["pid"] == process.pid else None

    return process.wait_for(read, "server.json")


class Server:
    """Serves all APIs on one port, and keeps that port and its state when started again.

    It launches ServerApps from `release`; with None, it has no flwr on its PATH. `wrapper` is the
    start of a command that goes on to become the server.
    """

    def __init__(
        self,
        sandbox,
        release,
        *flags,
        name="server",
        env=None,
        wrapper=(),
        installs_dependencies=False,
    ):
        self.dir = sandbox.path / f"{name}-state"
        self.cwd = sandbox.dir(f"{name}-cwd")
        self.port = sandbox.reserve_port()
        self.address = f"127.0.0.1:{self.port}"
        self.flags = list(flags)
        self.process = None
        self._sandbox = sandbox
        self._release = release
        self._name = name
        self._env = env
        self._wrapper = wrapper
        self._installs_dependencies = installs_dependencies

    def spawn(self):
        """Start it without waiting."""
        command = [*self._wrapper, UMBEL, "serve", "--dir", self.dir, "--port", self.port]
        command += [] if "--ssl-certfile" in self.flags else ["--insecure"]
        command += (
            [] if self._installs_dependencies else ["--disable-runtime-dependency-installation"]
        )
        command += self.flags
        self.process = self._sandbox.start(
            self._name, command, release=self._release, env=self._env, cwd=self.cwd
        )
        return self.process

    def start(self):
        announcement(self.dir, self.spawn())
        return self

    def kill(self):
        """kill -9, which spares its ServerApps."""
        self.process.kill()

    def stop(self):
        assert self.process.terminate() == 0, self.process.describe()

    @property
    def log(self):
        """What the latest process has logged."""
        return self.process.stderr

    def blob_files(self):
        return [path for path in self.dir.glob("*.blobs/**/*") if path.is_file()]
