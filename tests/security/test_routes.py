"""Every path that the server serves, called by every kind of caller."""

import contextlib
import hashlib
import uuid

import pytest

from harness import UMBEL, Release
from harness.wire import Refused, WireApp, WireControl, WireNode, fab_bytes
from harness.wire.schema import schema_of
from security.connection import NO_CREDENTIAL, NOT_ALLOWED, http_path
from security.credentials import bearer, superexec_headers
from security.rules import RULES, SIGNERS, VIEWERS, Caller
from security.server import NEWEST, OLDEST, SecureServer, activate
from security.supervisor import attach_request, node_runner_request, supervise

ADMITTED = "admitted"
FAB = fab_bytes()


def served_paths(sandbox):
    """The name of each path's rule, or None."""
    names = {}
    for rpc in RULES:
        over_grpc = [
            f"/{package}.{rpc}"
            for package in ("flwr.proto", "umbel.v1", "umbel.v1.runner", "grpc.health.v1")
        ]
        names |= dict.fromkeys([*over_grpc, http_path(rpc)], rpc)
    paths = sandbox.run("umbel", [UMBEL, "routes"]).expect(0).stdout.split()
    return {path: names.get(path) for path in paths}


def test_every_path_has_a_rule_and_every_rule_a_path(sandbox):
    paths = served_paths(sandbox)
    assert [path for path, rpc in paths.items() if rpc is None] == [], "add these to rules.py"
    assert set(paths.values()) == set(RULES)


class Scene:
    """A running run with a message for a node, so that a call is refused only for its caller."""

    def __init__(self, server, wire, tokens):
        self._wire = wire
        self._pending = 0
        self._tokens = tokens
        self._secret = server.secret_file.read_bytes()
        self._admin = WireControl(wire.with_credentials(lambda *_: bearer(server.admin_token)))
        self._node = WireNode(wire)
        self._node.id = self._admin.call("RegisterNode", public_key=self._node.public_key).node_id
        activate(self._node)
        self._app = WireApp(wire.with_credentials(self._sign_claim), self._admin.start_run(FAB))
        self._message = self._app.message_to(self._node.id, b"question")
        self._app.push(self._message)

    def close(self):
        for rpc, fields in (
            ("StopRun", {"run_id": self._app.run}),
            ("StopRun", {"run_id": self._pending}),
            ("UnregisterNode", {"node_id": self._node.id}),
        ):
            with contextlib.suppress(Refused):
                self._admin.call(rpc, **fields)

    def prepare(self, rpc):
        """Bring the node to where this call is its next step."""
        if rpc == "Supervision/Watch":
            # Otherwise the call is held.
            supervise(self._node, "ReportFault")
        elif rpc.endswith(("ListAppsToLaunch", "PullPendingTasks")):
            # So are these.
            self._pending = self._admin.start_run(FAB)
        elif rpc.startswith("Executor/"):
            headers = {"flwr-task-token": self._app.token}
            self._wire.connection.post("/umbel.v1.runner.Executor/Adopt", b"", headers)
            # Otherwise AwaitEnd is held.
            if rpc.endswith("AwaitEnd"):
                self._admin.call("StopRun", run_id=self._app.run)
        elif rpc in ("Fleet/GetRun", "Fleet/GetFab"):
            self._node.pull()
        elif rpc in ("Fleet/PushMessages", "Fleet/ConfirmMessageReceived"):
            (envelope,) = self._node.pull().messages_list
            self._message = self._node.reply_to(envelope, b"answer")

    def outcome(self, path, rpc, caller):
        signer = self._node if caller == Caller.NODE else WireNode(self._wire)
        body = self._body(rpc, caller, signer)
        try:
            self._wire.connection.post(path, body, self._headers(rpc, caller, signer, body))
        except Refused as refusal:
            # The others are about the request, which is read only once its caller is admitted.
            if refusal.code not in ("INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION"):
                return refusal.code
        return ADMITTED

    def _sign_claim(self, rpc, body):
        return superexec_headers(self._secret, rpc, body)

    def _token(self, caller):
        return self._app.token if caller == Caller.TASK_TOKEN else self._tokens.get(caller)

    def _headers(self, rpc, caller, signer, body):
        headers = {}
        # A token goes into every header that takes one, to show that it opens no other door.
        if token := self._token(caller):
            headers = bearer(token) | {"flwr-oidc-access-token": token, "flwr-task-token": token}
            headers |= {"flwr-app-token": token}
        if caller in SIGNERS:
            headers |= signer.headers()
        if caller == Caller.SUPEREXEC:
            headers |= self._sign_claim(rpc, body)
        return headers

    def _body(self, rpc, caller, signer):
        if rpc.startswith("NodeRunner/"):
            return node_runner_request(rpc, self._node.id)
        if rpc == "Supervision/Attach":
            return attach_request(f"node-{uuid.uuid4()}", join_token=self._token(caller))
        # Beside a token in the newer header, the old service reads the newer messages.
        releases = (NEWEST, Release("1.32.1"), OLDEST)
        schema = next((s for s in map(schema_of, releases) if rpc in s.rpcs), None)
        if not schema or rpc.startswith("Control/"):
            return b""
        values = {
            "node": {"node_id": self._node.id},
            "node_id": self._node.id,
            "run_id": self._app.run,
            "public_key": signer.public_key,
            "heartbeat_interval": 30,
            "hash_str": hashlib.sha256(FAB).hexdigest(),
            "token": self._token(caller),
            "sub_status": "completed",
            "messages_list": [self._message.envelope],
            "message_object_trees": [self._message.tree],
            "message_object_id": self._message.metadata.get(
                "reply_to_message_id", self._message.id
            ),
            "object_id": self._message.chunk,
            "object_content": self._message.objects[self._message.chunk],
        }
        request = schema.request(rpc)
        fields = request.DESCRIPTOR.fields_by_name
        return request(**{k: v for k, v in values.items() if k in fields}).SerializeToString()


def expected(rpc, caller):
    if caller in RULES[rpc]:
        return ADMITTED
    is_for_accounts = RULES[rpc] and RULES[rpc] <= VIEWERS
    return NOT_ALLOWED if is_for_accounts and caller in VIEWERS else NO_CREDENTIAL


# One server would slow down so many failed authentications.
@pytest.mark.parametrize("third", range(3))
def test_each_path_admits_those_whom_its_rule_names_and_nobody_else(sandbox, third):
    flags = ["--enable-supernode-auth", "--isolation", "process", "--reply-hold", "0"]
    server = SecureServer(sandbox, None, *flags).start()
    tokens = {
        Caller.BAD_TOKEN: "umbel_" + "0" * 64,
        Caller.VIEWER: server.token("reader", "--role", "viewer"),
        Caller.SUBMITTER: server.token("researcher", "--role", "submitter"),
        Caller.ADMIN: server.token("operator", "--role", "admin"),
        Caller.JOIN_TOKEN: server.token("lab", "--join"),
    }
    wire = server.wire(NEWEST)
    wrong = []
    for path, rpc in sorted(served_paths(sandbox).items())[third::3]:
        assert rpc, f"{path} has no rule"
        with contextlib.closing(Scene(server, wire, tokens)) as scene:
            scene.prepare(rpc)
            # Those who are admitted come last, since their calls may end the node or the run.
            for caller in sorted(Caller, key=RULES[rpc].__contains__):
                outcome = scene.outcome(path, rpc, caller)
                if outcome != expected(rpc, caller):
                    wrong.append(f"{path} as {caller.name}: {outcome}")
    assert wrong == []
