"""What nodes and ServerApps do alike."""

from abc import ABC, abstractmethod


class Peer(ABC):
    """Subclasses set `wire`, and `id`, the node id under which they move objects."""

    @abstractmethod
    def call(self, rpc, **fields):
        """Make an authenticated call to the peer's own API."""

    @abstractmethod
    def announce(self, payload):
        """Push the envelope and the tree, but no object."""

    def push(self, payload):
        """Send a whole message."""
        run = payload.metadata["run_id"]
        for wanted in self.announce(payload).objects_to_push:
            assert self.push_object(run, wanted, payload.objects[wanted]).stored

    def push_object(self, run, object_id, content):
        return self._about(run, "PushObject", object_id=object_id, object_content=content)

    def pull_object(self, run, object_id):
        return self._about(run, "PullObject", object_id=object_id)

    def confirm(self, run, message_id):
        return self._about(run, "ConfirmMessageReceived", message_object_id=message_id)

    def download(self, run, tree):
        """Return the contents of a tree's objects by id."""
        answer = self.pull_object(run, tree.object_id)
        assert answer.object_found
        assert answer.object_available
        objects = {tree.object_id: answer.object_content}
        for child in tree.children:
            objects |= self.download(run, child)
        return objects

    def _about(self, run, rpc, **fields):
        return self.call(rpc, node={"node_id": self.id}, run_id=run, **fields)

    def _take(self, answer):
        """Download and confirm the one message of a pull; return its envelope and objects."""
        (envelope,), (tree,) = answer.messages_list, answer.message_object_trees
        run = envelope.metadata.run_id
        objects = self.download(run, tree)
        self.confirm(run, tree.object_id)
        return envelope, objects
