"""Messages in Flower's object format."""

import hashlib
import json
import time

SERVER = 1


def object_id(content):
    return hashlib.sha256(content).hexdigest()


class Payload:
    """A message that carries `data` as one array of one chunk.

    `objects` maps ids to contents, from the chunk up to the message, whose id is `id`.
    """

    def __init__(self, schema, data, **metadata):
        defaults = {"message_type": "train", "created_at": time.time(), "ttl": 3600}
        self.metadata = defaults | metadata
        self.objects = {}
        self.tree = None
        array = {"dtype": "uint8", "shape": [len(data)], "stype": "raw", "arraychunk_ids": [0]}
        self.chunk = self._wrap("ArrayChunk", data)
        array_id = self._wrap("Array", json.dumps(array).encode())
        record_id = self._wrap("ArrayRecord", json.dumps({"data": array_id}).encode())
        self._wrap("RecordDict", json.dumps({"arrays": record_id}).encode())
        root = schema.message("Message")(metadata=self.metadata)
        self.id = self._wrap("Message", root.SerializeToString())
        self.envelope = {"metadata": self.metadata | {"message_id": self.id}, "content": {}}

    def _wrap(self, kind, body):
        """Make an object whose one child is the previous object."""
        children = [self.tree] if self.tree else []
        child_ids = ",".join(child["object_id"] for child in children)
        content = f"{kind} {child_ids} {len(body)}\0".encode() + body
        self.objects[object_id(content)] = content
        self.tree = {"object_id": object_id(content), "children": children}
        return object_id(content)
