"""A whole federation without a Python process in it."""

from harness.server import Server
from harness.umbel_cli import Umbel
from harness.wire.control import WireControl
from harness.wire.node import WireNode
from harness.wire.server_app import WireApp
from harness.wire.transport import Wire


class WireRun:
    """A server with one running run, whose ServerApp and one node the test plays."""

    def __init__(self, sandbox, release, *flags, **options):
        self._sandbox = sandbox
        self._release = release
        self.server = Server(sandbox, None, "--isolation", "process", *flags, **options).start()
        self.umbel = Umbel(sandbox, self.server.dir)
        self.node = WireNode(self.connect()).join()
        self.control = WireControl(self.connect())
        self.id = self.control.start_run()
        self.app = WireApp(self.connect(), self.id)

    def connect(self):
        return Wire(self._sandbox, self._release, self.server.address)

    def crash(self):
        self.server.kill()
        self.restart()

    def restart(self):
        """Start the server again and reconnect."""
        self.server.start()
        for caller in (self.node, self.control, self.app):
            caller.wire = self.connect()
