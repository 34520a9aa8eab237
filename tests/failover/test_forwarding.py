"""A follower is to its clients what the owner would be, and vouches for none of them."""

import httpx
import pytest

from failover.replicas import Played
from faults.link import DOWN, Link
from harness import UMBEL, Exit, Server, wait_until
from harness.wire import Refused, Wire, WireControl, WireNode
from security.connection import NO_CREDENTIAL, Connection, TlsWire, refused
from security.credentials import bearer
from survival.props import BLOB, HTTP_RELEASE

pytestmark = [pytest.mark.postgres, pytest.mark.s3]


def test_the_owner_sees_each_nodes_own_address_signature_and_connection(
    sandbox, release, replicas, meanwhile
):
    owner, follower = replicas.pair("--disconnect-grace", "0")
    link = sandbox.closing(Link(follower.port, "127.0.0.7"))
    node = WireNode(Wire(sandbox, release, link.address))
    honest = node.headers
    node.headers = lambda: honest() | {"umbel-replica-caller": "127.0.0.8:1"}
    node.join()

    def described():
        return owner.umbel.nodes()[str(node.id)]

    assert described()["address"] == "127.0.0.7"

    # Its signature is verified once per connection, which must not let anyone else in.
    forger = WireNode(Wire(sandbox, release, follower.address))
    forger.id, forger.public_key = node.id, node.public_key
    with refused(NO_CREDENTIAL, "signature"):
        forger.heartbeat()

    meanwhile(node.pull)
    wait_until(lambda: described()["last_pull"], "the pull to be held")
    with link.down():
        wait_until(lambda: "connection closed" in described()["reason"], "the node to be missed")


def test_a_download_that_breaks_between_replicas_ends_in_what_clients_retry(
    sandbox, release, replicas
):
    owner = replicas.add()
    link = sandbox.closing(Link(owner.replica_port, "127.0.0.1"))
    owner.flags += ["--advertise-address", link.address]
    owner.start()
    played = Played(sandbox, release, replicas.add().start())
    message = played.send(BLOB)
    assert played.node.pull().messages_list

    link.break_after(DOWN, len(BLOB) // 2)
    broken = (httpx.RemoteProtocolError, httpx.ReadError) if release.speaks_http else Refused
    with pytest.raises(broken, match=None if release.speaks_http else "^UNAVAILABLE: lost the"):
        played.node.pull_object(played.id, message.chunk)
    played.complete(message, played.answer(message))


def test_tokens_hold_on_every_replica_and_the_replica_port_takes_none(sandbox, release, replicas):
    keys = sandbox.path / "keys"
    sandbox.run("umbel", [UMBEL, "init", "--dir", keys]).expect(0)
    flags = ["--ssl-certfile", keys / "tls/server.pem", "--ssl-keyfile", keys / "tls/server.key"]
    flags += ["--ssl-ca-certfile", keys / "tls/ca.pem", "--admin-token-file", keys / "admin.token"]
    flags += ["--superexec-auth-secret-file", keys / "superexec.secret"]
    owner, follower = replicas.pair(*flags)
    token = follower.umbel.call("token", "create", "lab").expect(0).stdout.strip()

    def control(headers):
        connection = sandbox.closing(Connection(follower.address, keys / "tls/ca.pem"))
        return WireControl(TlsWire(connection, release, lambda *_: headers))

    with refused(NO_CREDENTIAL, "accounts"):
        control({}).start_run()
    run = control(bearer(token)).start_run()

    headers = bearer(token) | {"umbel-replica-secret": "0" * 64}
    headers |= {"umbel-replica-caller": "127.0.0.1:1", "umbel-replica-listener": "[Control]"}
    url = f"https://127.0.0.1:{owner.replica_port}/v1/control/list-runs"
    answer = httpx.post(url, headers=headers, verify=False, trust_env=False)
    assert (answer.status_code, "other replicas alone" in answer.text) == (401, True)

    owner.stop()
    assert control(bearer(token)).runs().keys() == {run}
    assert follower.umbel.runs()[str(run)]["owner"] == "lab"
    assert "other accounts" not in follower.log


def test_a_replica_that_is_set_up_differently_says_so(sandbox, replicas):
    replicas.add().start()
    fleet = f"127.0.0.1:{sandbox.reserve_port()}"
    other = replicas.add("--auth", "--fleet-api-address", fleet).start()
    assert "other accounts" in other.log
    with refused("UNAVAILABLE", "the same address flags"):
        WireNode(Wire(sandbox, HTTP_RELEASE, fleet)).join()


def test_a_replica_needs_postgres_and_a_bucket(sandbox, postgres_url):
    def refusal(*flags):
        server = Server(sandbox, None, "--replica-address", "127.0.0.1:0", *flags)
        return server.spawn().expect(Exit.USAGE).stderr

    assert "postgres://" in refusal()
    assert "s3://" in refusal("--database", postgres_url)
    assert "at least 1s" in refusal("--lease", "0")
