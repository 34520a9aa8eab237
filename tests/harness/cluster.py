"""An Umbel server with nodes of one release around it."""

from harness.apps import report_in
from harness.flower import start_superexec, start_supernode
from harness.flwr_cli import Flwr
from harness.runner import start_executor, start_node
from harness.server import Server
from harness.umbel_cli import Umbel


class Cluster:
    """Ready for runs once made. `flags` go to `umbel serve`, and `env` to the nodes.

    With the runner `stock`, Flower itself calls the app, in plain SuperNodes and a SuperExec.
    """

    def __init__(
        self, sandbox, release, *flags, nodes=2, isolation="subprocess", runner="fresh", env=None
    ):
        self.sandbox = sandbox
        self.release = release
        self.is_stock = runner == "stock"
        # Without the hold, each round would take 3 s.
        flags = ("--runner", "stock", "--reply-hold", "6s", *flags) if self.is_stock else flags
        self.server = Server(sandbox, release, "--isolation", isolation, *flags).start()
        address = self.server.address
        self.umbel = Umbel(sandbox, self.server.dir, release)
        self.flwr = Flwr(sandbox, release, address)
        self.executor = None
        if isolation == "process":
            start = start_superexec if self.is_stock else start_executor
            self.executor = start(sandbox, release, address)
        self.nodes = [
            start_supernode(sandbox, release, address, partition, nodes, env)
            if self.is_stock
            else start_node(
                sandbox, release, address, partition, nodes, f"--runner={runner}", env=env
            )
            for partition in range(nodes)
        ]
        if nodes:
            self.umbel.wait_for_ready_nodes(nodes)

    def submit(self, app, **config):
        """Return the id of a new run. An app's folder is built only once, which saves seconds."""
        return self.umbel.submit(app if app.is_file() else self.flwr.build(app), **config)

    def train(self, app, **config):
        """Return the log of a run that completed."""
        run = self.submit(app, **config)
        self.umbel.wait(run)
        return self.umbel.logs(run)

    def report(self, app, **config):
        """Return what the ServerApp of a completed run has reported."""
        return report_in(self.train(app, **config))
