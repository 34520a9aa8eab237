"""A server as `umbel init` sets it up, and the ways to reach it."""

import json
import uuid

from harness import RELEASES, UMBEL, Server, Umbel
from harness.wire import WireApp, WireControl, WireNode
from security.connection import Connection, TlsWire
from security.credentials import KeyFiles, bearer, superexec_headers

OLDEST, NEWEST = RELEASES[0], RELEASES[-1]


class SecureServer(Server):
    """Has TLS and accounts. `umbel` calls it as the admin."""

    def __init__(self, sandbox, release, *flags):
        super().__init__(sandbox, release, *flags)
        self.sandbox = sandbox
        self.umbel = Umbel(sandbox, self.dir, release)
        self.init = self.umbel.call("init", "--host", "umbel.example.org").expect(0)
        self.ca = self.dir / "tls/ca.pem"
        self.secret_file = self.dir / "superexec.secret"
        self.admin_token = (self.dir / "admin.token").read_text().strip()

    def spawn(self):
        command = [UMBEL, "serve", "--dir", self.dir, "--port", self.port]
        command += ["--disable-runtime-dependency-installation", *self.flags]
        self.process = self.sandbox.start("server", command, release=self._release, cwd=self.cwd)
        return self.process

    @property
    def announcement(self):
        return json.loads((self.dir / "server.json").read_text())

    def token(self, account, *flags):
        return self.umbel.call("token", "create", account, *flags).expect(0).stdout.strip()

    def umbel_with(self, token, *words):
        """Run `umbel` as someone on another host would, and return the finished process."""
        command = [UMBEL, *words, "--server", self.address, "--root-certificates", self.ca]
        return self.sandbox.run("umbel", command, env={"UMBEL_TOKEN": token} if token else {})

    def events(self, *flags):
        return self.umbel.json("events", "--limit", "0", *flags)

    def connect(self):
        return self.sandbox.closing(Connection(self.address, self.ca))

    def wire(self, release, credentials=lambda _rpc, _body: {}):
        return TlsWire(self.connect(), release, credentials)

    def control(self, release, token):
        """Presents the token as that release's `flwr` does."""
        headers = bearer(token) if release.speaks_http else {"flwr-oidc-access-token": token}
        return WireControl(self.wire(release, lambda _rpc, _body: headers))

    def stranger(self, release):
        return WireNode(self.wire(release))

    def add_node(self, release, *flags):
        """Return a node whose key the operator has registered. It has not called yet."""
        node = self.stranger(release)
        files = KeyFiles(self.sandbox, uuid.uuid4().hex, node.key)
        node.id = int(self.umbel.json("nodes", "add", files.public, *flags)["id"])
        return node

    def running_app(self):
        """Submit a run and claim it as a SuperExec with the secret. No other may be pending."""
        run = self.control(NEWEST, self.admin_token).start_run()
        secret = self.secret_file.read_bytes()
        return WireApp(self.wire(NEWEST, lambda *call: superexec_headers(secret, *call)), run)


def activate(node):
    """Come online under a registered key, and return the id that the server gives."""
    if node.wire.release.speaks_http:
        return node.call("ActivateNode", public_key=node.public_key, heartbeat_interval=30).node_id
    return node.call("CreateNode", heartbeat_interval=30).node.node_id
