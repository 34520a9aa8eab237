"""A SuperExec and its ServerApp in one, for a server with --isolation process."""

from harness.waiting import wait_until
from harness.wire.payload import SERVER, Payload
from harness.wire.peer import Peer


class WireApp(Peer):
    """Claims `run`, which must be the only pending one, and makes it running."""

    id = SERVER

    def __init__(self, wire, run):
        self.wire = wire
        self.run = run
        self.token = ""
        # Newer releases name the run by a token in a header, older ones by its id in the body.
        self._by_token = "Runtime/AcquireTask" in wire.schema.rpcs
        self.service = "Runtime" if self._by_token else "ServerAppIo"
        self.token = wait_until(self._claim, f"a token for run {run}")
        if self._by_token:
            inputs = self.call("PullTaskInput")
        else:
            inputs = self.call("PullAppInputs", token=self.token)
            self._report(status="running")
        assert inputs.run.run_id == run

    def headers(self):
        return {"flwr-task-token": self.token} if self._by_token and self.token else {}

    def call(self, rpc, **fields):
        return self.wire.call(f"{self.service}/{rpc}", self.headers(), **fields)

    def nodes(self):
        return [node.node_id for node in self._in_run("GetNodes").nodes]

    def log(self, text):
        self.call("PushLogs", run_id=self.run, logs=[text])

    def message_to(self, node_id, data, **metadata):
        """Make a message without sending it."""
        fitting = {"run_id": self.run, "src_node_id": SERVER, "dst_node_id": node_id}
        return Payload(self.wire.schema, data, **fitting | metadata)

    def announce(self, payload):
        return self._in_run(
            "PushMessages", messages_list=[payload.envelope], message_object_trees=[payload.tree]
        )

    def pull(self, *message_ids):
        return self._in_run("PullMessages", message_ids=message_ids)

    def receive(self, message_id):
        """Take the reply to a message; return its envelope and objects."""
        answer = wait_until(lambda: (a := self.pull(message_id)).messages_list and a, "a reply")
        return self._take(answer)

    def finish(self):
        if self._by_token:
            self.call("PushTaskOutput", sub_status="completed")
        else:
            self.call("PushAppOutputs", token=self.token, run_id=self.run)
            self._report(status="finished", sub_status="completed")

    def _claim(self):
        if self._by_token:
            return self.call("AcquireTask", supported_task_types=["flwr-serverapp"]).token
        return self.call("RequestToken", run_id=self.run).token

    def _report(self, **status):
        self.call("UpdateRunStatus", run_id=self.run, run_status=status)

    def _in_run(self, rpc, **fields):
        return self.call(rpc, **fields if self._by_token else fields | {"run_id": self.run})
