"""Writes the fixtures of the binary's stored format, one for each database. See scripts/fixture.

Each archive holds the state directory, a dump of Postgres, a backup, and in facts.json what the
binary itself said about that state.
"""

import json
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from campaigns.lab import Lab
from campaigns.played import Reply, metrics
from harness import Sandbox, Server, Umbel
from harness.postgres import fresh_database
from harness.runner import start_executor, start_node, write_app
from harness.wire import Wire, WireApp, WireControl, WireNode
from storage.props import FIXTURES, query, write_files
from survival.props import HTTP_RELEASE

# Large enough for a blob.
MODEL = bytes(range(256)) * 200
CENTURY = 100 * 365 * 86_400
# A finished run leaves the server's memory after 30 s.
RETIREMENT = 31
CLIENT = """
    @client.train()
    def train(message, context):
        print("trained on the node")
        Path(os.environ["UMBEL_RUN_DIR"], "note.txt").write_text("of the node")
        metrics = MetricRecord({"num-examples": 1, "loss": 0.5})
        content = RecordDict({"arrays": message.content["arrays"], "metrics": metrics})
        return Message(content, reply_to=message)
"""
SERVER = """
    from flwr.serverapp.strategy import FedAvg

    @server.main()
    def main(grid, context):
        strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=1, min_available_nodes=1)
        evaluate = lambda at, arrays: MetricRecord({"accuracy": at / 4})
        strategy.start(grid, ArrayRecord([np.zeros(2)]), 2, evaluate_fn=evaluate)
"""


def known_node(wire):
    """The same key every time."""
    node = WireNode(wire)
    node.key = ec.derive_private_key(2, ec.SECP384R1())
    node.public_key = node.key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    return node


class Author:
    def __init__(self, sandbox, database_flags):
        self.sandbox = sandbox
        self.server = Server(sandbox, None, "--isolation", "process", *database_flags)
        # Relative, so that the events name no temporary directory.
        self.server.flags += ["--dir", "state"]
        self.server.dir = self.server.cwd / "state"
        self.server.start()
        self.umbel = Umbel(sandbox, self.server.dir)
        self.wire = Wire(sandbox, HTTP_RELEASE, self.server.address)
        self.control = WireControl(self.wire)
        self.node = known_node(self.wire)
        self.facts = {}

    def start(self, name, **fields):
        self.facts[name] = run = self.control.start_run(**fields)
        return WireApp(self.wire, run)

    def exchange(self, app, question, answer):
        """Up to where the reply waits for its ServerApp."""
        message = app.message_to(self.node.id, question, ttl=CENTURY, group_id="3")
        app.push(message)
        self.node.push(self.node.reply_to(self.node.receive()[0], answer))
        return message.id

    def write_real_run(self):
        """Only the runner reports an app's own figures, its hosts and its nodes' output."""
        sandbox, address = self.sandbox, self.server.address
        node = start_node(sandbox, HTTP_RELEASE, address, 0, 1, "--share-output", name="west")
        executor = start_executor(sandbox, HTTP_RELEASE, address)
        self.umbel.wait_for_ready_nodes(1)
        run = self.umbel.json("run", write_app(sandbox, CLIENT, SERVER), "--no-resume")["id"]
        self.umbel.wait(run)
        for process in (executor, node):
            process.terminate()
        self.umbel.json("nodes", "remove", "west")
        said = {command: self.umbel.json(command, run) for command in ("show", "metrics")}
        self.facts["real"] = {"run": run, **said}

    def write_history(self):
        self.umbel.json("nodes", "label", self.node.id, "site=north")
        self.umbel.json("token", "create", "lab", "--join", "--uses", "3", "--label", "site=south")
        config = {"rate": {"double": 0.25}, "text": {"string": 'é "quoted"'}}
        app = self.start("completed", override_config=config)
        app.log("round 3: accuracy 0.91 ✓\n")
        app.receive(self.exchange(app, b"question", b"answer"))
        app.finish()
        write_files(self.server.dir / f"outputs/{app.run}", {"models/final.pt": MODEL})
        self.start("failed").call("PushTaskOutput", sub_status="failed", details="out of memory")
        self.umbel.json("stop", self.start("stopped").run)

    def write_campaign(self):
        """Of three runs, one has completed with metrics, one was stopped and one is queued."""
        self.control.call("CreateFederation", federation_name="north")
        self.control.call("AddNodeToFederation", federation_name="north", node_id=self.node.id)
        lab = Lab(self.sandbox, state=self.server.dir)
        (lab.path / "mia.toml").write_text(
            'name = "mia"\napp = "app.fab"\n[sweep]\nseed = [1, 2, 3]'
        )
        lab.campaign("run", "--detach").expect(0)
        app = WireApp(self.wire, lab.attempt(1))
        message = app.message_to(self.node.id, b"question")
        app.push(message)
        metadata = self.node.reply_to(self.node.receive()[0], b"").metadata
        self.node.push(
            Reply(self.wire.schema, metadata, metrics(loss=0.125, **{"num-examples": 40}))
        )
        app.receive(message.id)
        app.finish()
        second = lab.attempt(2)
        lab.campaign("pause").expect(0)
        self.umbel.json("stop", second)
        self.facts["attempt"] = app.run

    def write_live_run(self):
        app = self.start("running")
        self.facts["app_token"] = app.token
        self.facts["answered"] = self.exchange(app, b"question", MODEL[::-1])
        app.push(app.message_to(self.node.id, MODEL, ttl=CENTURY))

    def write(self):
        self.write_real_run()
        self.node.join()
        self.write_history()
        self.write_campaign()
        for _ in range(RETIREMENT):
            self.node.heartbeat()
            time.sleep(1)
        self.write_live_run()
        self.facts["node"] = self.node.id
        self.facts["runs"] = self.umbel.runs()
        self.facts["events"] = self.umbel.json("events", "--limit", "0")
        self.facts["tokens"] = self.umbel.json("token", "list")
        self.facts["results"] = self.umbel.json("campaign", "results", "mia")
        self.umbel.json("backup", self.server.cwd / "backup.tar")
        self.server.stop()
        (self.server.cwd / "facts.json").write_text(json.dumps(self.facts, indent=1))


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def make(kind, database_flags):
    with tempfile.TemporaryDirectory() as scratch, Sandbox(Path(scratch)) as sandbox:
        author = Author(sandbox, database_flags)
        author.write()
        folder = author.server.cwd
        if database_flags:
            command = ["pg_dump", "--inserts", "--no-owner", "--no-privileges", database_flags[1]]
            lines = subprocess.check_output(command, text=True).splitlines(keepends=True)
            # Without what only psql, or only the newest Postgres, understands.
            plain = [n for n in lines if not n.startswith(("\\", "SET transaction_timeout"))]
            (folder / "dump.sql").write_text("".join(plain))
        asking = "SELECT format FROM umbel" if database_flags else "PRAGMA user_version"
        ((stored_format,),) = query(author.server.dir, database_flags, asking)
        path = FIXTURES / f"format-{stored_format}" / f"{kind}.tar.xz"
        path.parent.mkdir(parents=True, exist_ok=True)
        # A released fixture is never replaced.
        with tarfile.open(path, "x:xz") as archive:
            for entry in sorted(folder.iterdir()):
                archive.add(entry, entry.name, filter=anonymous)
        print(path)


if __name__ == "__main__":
    make("sqlite", [])
    with fresh_database() as url:
        make("postgres", ["--database", url])
