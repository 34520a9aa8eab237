"""Replicas on one database and bucket."""

import contextlib
import signal
from urllib.parse import urlsplit

import httpx
import psutil
import psycopg

from faults.link import Link
from harness import Server, Umbel, wait_until
from harness.wire import Wire, WireApp, WireControl, WireNode
from survival.props import retrying

_PROBES = httpx.Client(verify=False, trust_env=False, timeout=2, headers={"connection": "close"})


def _is_awake(thread_id):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(thread_id).status() != psutil.STATUS_STOPPED
    return False


class Replica(Server):
    """Reaches Postgres through `link`, which a test may cut."""

    def __init__(self, sandbox, release, url, *flags, name):
        parts = urlsplit(url)
        self.link = sandbox.closing(Link(parts.port, "127.0.0.1"))
        self.replica_port = sandbox.reserve_port()
        database = url.replace(f"{parts.hostname}:{parts.port}", self.link.address)
        own = ["--database", database, "--replica-address", f"127.0.0.1:{self.replica_port}"]
        super().__init__(sandbox, release, *own, *flags, name=name)
        self.umbel = Umbel(sandbox, self.dir, release)
        self._scheme = "https" if "--ssl-certfile" in flags else "http"

    def start(self):
        super().start()
        self.process.wait_for(lambda: self.probe("/health") == 200, "it to be ready")
        return self

    def probe(self, path):
        """The HTTP status, or None without an answer."""
        with contextlib.suppress(httpx.TransportError):
            return _PROBES.get(f"{self._scheme}://{self.address}{path}").status_code
        return None

    def owns(self):
        return self.probe("/health/owner") == 200

    def wait_to_own(self):
        self.process.wait_for(self.owns, "it to take over")

    def wait_to_follow(self, owner):
        self.process.wait_for_output(rf"following replica \S+ \(\S+:{owner.replica_port}\)")

    @contextlib.contextmanager
    def frozen(self):
        self.process.send(signal.SIGSTOP)
        try:
            # Each thread stops only when it is next scheduled.
            threads = psutil.Process(self.process.pid).threads()
            wait_until(lambda: not any(_is_awake(each.id) for each in threads), "it to stop")
            yield
        finally:
            self.process.send(signal.SIGCONT)


class Replicas:
    """Makes replicas. The first that is started owns the state."""

    def __init__(self, sandbox, url, bucket):
        self.sandbox = sandbox
        self.url = url
        self.bucket = bucket
        self.members = []

    def add(self, *flags, release=None):
        """Without a `release` to launch ServerApps from, they are left to the test."""
        usual = [*self.bucket.flags, "--drain", "0"]
        usual += [] if release else ["--isolation", "process"]
        name = f"replica-{len(self.members) + 1}"
        self.members.append(Replica(self.sandbox, release, self.url, *usual, *flags, name=name))
        return self.members[-1]

    def pair(self, *flags, release=None):
        """An owner and a follower, both ready."""
        return [self.add(*flags, release=release).start() for _ in range(2)]

    def owner(self):
        return wait_until(lambda: next(filter(Replica.owns, self.members), None), "an owner")

    def query(self, sql, *values):
        with psycopg.connect(self.url, autocommit=True) as connection:
            return connection.execute(sql, values or None).fetchall()


class Played:
    """One running run, whose ServerApp and one node the test plays through `server`."""

    def __init__(self, sandbox, release, server):
        self._sandbox = sandbox
        self._release = release
        self.server = server
        self.node = WireNode(self.connect()).join()
        self.control = WireControl(self.connect())
        self.id = self.control.start_run()
        self.app = WireApp(self.connect(), self.id)

    @property
    def umbel(self):
        return self.server.umbel

    def connect(self):
        return Wire(self._sandbox, self._release, self.server.address)

    def move_to(self, server):
        self.server = server
        for caller in (self.node, self.control, self.app):
            caller.wire = self.connect()

    def send(self, data):
        message = self.app.message_to(self.node.id, data)
        self.app.push(message)
        return message

    def answer(self, message):
        """The node takes the message and replies with other bytes of the same length."""
        envelope, objects = self.node.receive()
        assert objects == message.objects
        reply = self.node.reply_to(envelope, message.objects[message.chunk][::-1])
        self.node.push(reply)
        return reply

    def complete(self, message, reply):
        assert retrying(lambda: self.app.receive(message.id))[1] == reply.objects
        self.app.finish()
        assert self.umbel.wait(self.id)["short"] is None
