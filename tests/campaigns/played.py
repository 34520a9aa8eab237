"""A server whose campaign's ServerApps and nodes a test plays."""

import json

from campaigns.lab import PLAYED, Lab
from harness import RELEASES, Server, Umbel
from harness.wire import Payload, Wire, WireApp, WireNode, object_id

NEW = RELEASES[-1]


class Reply(Payload):
    """Carries records, given as name=(type, {key: value field}), in the place of an array."""

    def __init__(self, schema, metadata, records):
        self.metadata, self.objects = metadata, {}
        trees = {}
        for name, (kind, values) in records.items():
            items = [{"key": key, "value": value} for key, value in values.items()]
            self.tree = None
            self._wrap(kind, schema.message(kind)(items=items).SerializeToString())
            trees[name] = self.tree
        body = json.dumps({name: tree["object_id"] for name, tree in trees.items()}).encode()
        ids = ",".join(tree["object_id"] for tree in trees.values())
        content = f"RecordDict {ids} {len(body)}\0".encode() + body
        self.objects[object_id(content)] = content
        self.tree = {"object_id": object_id(content), "children": list(trees.values())}
        root = schema.message("Message")(metadata=metadata)
        self.id = self._wrap("Message", root.SerializeToString())
        self.envelope = {"metadata": metadata | {"message_id": self.id}, "content": {}}


def metrics(**values):
    return {"metrics": ("MetricRecord", {k: {"double": v} for k, v in values.items()})}


class Site:
    def __init__(self, sandbox, *flags):
        self.sandbox = sandbox
        self.server = Server(sandbox, None, *PLAYED, *flags).start()
        self.umbel = Umbel(sandbox, self.server.dir)
        self.lab = Lab(sandbox, state=self.server.dir)
        self.nodes = [WireNode(self.connect()).join() for _ in range(2)]

    def connect(self):
        return Wire(self.sandbox, NEW, self.server.address)

    def submit(self, body, *words):
        self.lab.write(body)
        self.lab.campaign("run", "--detach", *words).expect(0)

    def app(self, number, attempt=1):
        return WireApp(self.connect(), self.lab.attempt(number, attempt))

    def exchange(self, app, node, records, *, collect=True, **metadata):
        message = app.message_to(node.id, b"model", **metadata)
        app.push(message)
        envelope, _ = node.receive()
        node.push(Reply(node.wire.schema, node.reply_to(envelope, b"").metadata, records))
        if collect:
            app.receive(message.id)

    def crash(self):
        self.server.kill()
        self.server.start()
        for node in self.nodes:
            node.wire = self.connect()
            node.heartbeat()

    def statuses(self):
        return [(run["status"], len(run["attempts"])) for run in self.lab.status()["runs"]]
