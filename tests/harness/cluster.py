"""An Umbel server with the stock programs of one release around it."""

from harness.flower import start_superexec, start_supernode
from harness.flwr_cli import Flwr
from harness.server import Server
from harness.umbel_cli import Umbel


class Cluster:
    """Ready for runs once made. `flags` go to `umbel serve`."""

    def __init__(self, sandbox, release, *flags, nodes=2, isolation="subprocess"):
        self.sandbox = sandbox
        self.release = release
        self.server = Server(sandbox, release, "--isolation", isolation, *flags).start()
        self.umbel = Umbel(sandbox, self.server.dir, release)
        self.flwr = Flwr(sandbox, release, self.server.address)
        self.superexec = None
        if isolation == "process":
            self.superexec = start_superexec(sandbox, release, self.server.address)
        self.nodes = [
            start_supernode(sandbox, release, self.server.address, partition, nodes)
            for partition in range(nodes)
        ]
        if nodes:
            self.umbel.wait_for_ready_nodes(nodes)

    def submit(self, app, **config):
        """Return the id of a new run. The app is built only once, which saves seconds."""
        return self.umbel.submit(self.flwr.build(app), **config)

    def train(self, app, **config):
        """Return the log of a run that completed."""
        run = self.submit(app, **config)
        self.umbel.wait(run)
        return self.umbel.logs(run)
