"""A server with accounts, and a site whose node gets its submitters' apps."""

import json

from harness import RELEASES, UMBEL, report_in, write_app
from harness.apps import run_config_flags
from security.server import SecureServer

NEWEST = RELEASES[-1]

# The node evaluates each of the run's `attempts`, and answers with its value or its error.
CLIENT = """
    import socket, subprocess

    @client.query()
    def query(message, context):
        context.state["kept"] = ConfigRecord({"secret": "of a run"})
        value = eval(message.content["config"]["attempt"])
        return value if isinstance(value, Message) else answer(message, value=str(value))
"""
SERVER = """
    @server.main()
    def main(grid, context):
        attempts = json.loads(context.run_config["attempts"])
        report(**{name: ask(grid, attempt=it, **{"server-round": 7})[0]
                  for name, it in attempts.items()})
"""


class Federation:
    def __init__(self, sandbox, *flags):
        self.sandbox = sandbox
        self.server = SecureServer(sandbox, NEWEST, *flags)
        self.server.start()
        self.admin = self.server.umbel
        self.join_token = self.server.token("sites", "--join")
        self._tokens = {}

    def app(self, **options):
        return write_app(self.sandbox, CLIENT, SERVER, config={"attempts": "{}"}, **options)

    def submit(self, site, attempts, *flags, account="lab-a", app=None):
        if account not in self._tokens:
            self._tokens[account] = self.sandbox.path / f"{account}.token"
            self._tokens[account].write_text(self.server.token(account))
        words = ["run", app or self.app(), "--nodes", site.name, *flags]
        words += [*run_config_flags({"attempts": json.dumps(attempts)}), "--token-file"]
        return self.admin.json(*words, self._tokens[account])["id"]

    def outcomes(self, run):
        self.admin.call("wait", run).wait()
        return report_in(self.admin.logs(run))

    def attempt(self, site, attempts, **options):
        return self.outcomes(self.submit(site, attempts, **options))


def worked(outcomes):
    return [name for name, outcome in outcomes.items() if "value" in outcome]


class Site:
    """The node works in `folder`, which also has its token, its policy and its `.umbel`."""

    def __init__(self, federation, name, policy=None):
        self.federation, self.sandbox, self.name = federation, federation.sandbox, name
        self.folder = self.sandbox.dir(name)
        self.home = self.sandbox.dir(f"{name}-home")
        self.dir = self.folder / ".umbel"
        (self.folder / "join.token").write_text(federation.join_token)
        self.flags = []
        if policy is not None:
            (self.folder / "site.toml").write_text(policy)
            self.flags = ["--policy", "site.toml"]

    def spawn(self, *flags, before=(), env=None):
        server = self.federation.server
        command = [*before, UMBEL, "node", "--name", self.name, "--server", server.address]
        command += ["--root-certificates", server.ca, "--join-token-file", "join.token"]
        self.node = self.sandbox.start(
            self.name,
            [*command, "--dir", self.dir, *self.flags, *flags],
            release=NEWEST,
            cwd=self.folder,
            env={"HOME": str(self.home), **(env or {})},
        )
        return self.node

    def start(self, *flags, **options):
        self.spawn(*flags, **options).wait_for_output("has joined the server")
        return self

    def own(self, ending):
        return self.dir / "nodes" / f"{self.name}.{ending}"

    def call(self, *words, status=0):
        command = [UMBEL, "site", *words, "--dir", self.dir]
        return self.sandbox.run("site", command, cwd=self.folder).expect(status)

    def audit(self, *events):
        entries = map(json.loads, self.own("audit.jsonl").read_text().splitlines())
        return [entry for entry in entries if not events or entry["event"] in events]
