"""Another replica takes over from an owner that is killed, frozen, cut off or asked to leave."""

import contextlib
import secrets
import signal
import threading
from types import SimpleNamespace

import psycopg
import pytest

from failover.replicas import Played, Replicas
from harness import Exit, Server, is_alive, wait_until
from harness.postgres import OwnPostgres
from harness.wire import Wire, WireControl, WireNode
from security.connection import NO_CREDENTIAL, refused
from security.credentials import superexec_headers
from survival.props import (
    BLOB,
    GRPC_RELEASE,
    HTTP_RELEASE,
    PatientApp,
    assert_told_to_retry,
    retrying,
)

pytestmark = [pytest.mark.postgres, pytest.mark.s3]


def test_a_message_and_its_reply_each_outlast_a_killed_owner(sandbox, release, replicas):
    first, second = replicas.pair()
    played = Played(sandbox, release, second)
    message = played.send(BLOB)

    first.kill()
    # This call waits out the lease, which must not be taken for a slow clock.
    assert retrying(played.node.heartbeat).success
    assert second.owns()
    assert "clock-skew" not in second.log
    reply = played.answer(message)

    played.move_to(first.start())
    second.kill()
    first.wait_to_own()
    played.complete(message, reply)
    causes = [event["cause"] for event in first.umbel.json("events") if event["kind"] == "started"]
    assert f":{second.replica_port}) ran out" in causes[-1]
    wait_until(lambda: not replicas.bucket.keys("state/blobs"), "the run's blobs to be deleted")


def test_a_claim_that_the_last_owner_accepted_is_refused_by_the_next(sandbox, replicas):
    secret, claim = sandbox.path / "secret", "Runtime/AcquireTask"
    secret.write_text(secrets.token_hex())
    first, second = replicas.pair("--lease", "2s", "--superexec-auth-secret-file", secret)
    wire = Wire(sandbox, HTTP_RELEASE, second.address)
    body = wire.encode(claim, supported_task_types=["flwr-serverapp"])
    taken, waiting = (WireControl(wire).start_run() for _ in range(2))

    def claimed_run(headers):
        answer = Wire(sandbox, HTTP_RELEASE, second.address).send(claim, body, headers)
        return wire.schema.response(claim).FromString(answer).task.run_id

    used = superexec_headers(secret.read_bytes(), claim, body)
    assert claimed_run(used) == taken
    first.kill()
    second.wait_to_own()
    with refused(NO_CREDENTIAL, "replay"):
        claimed_run(used)
    assert claimed_run(superexec_headers(secret.read_bytes(), claim, body)) == waiting


def test_an_owner_frozen_in_a_transaction_changes_nothing_when_it_wakes(
    sandbox, replicas, meanwhile
):
    old, new = replicas.pair()
    played = Played(sandbox, GRPC_RELEASE, new)
    direct = WireControl(Wire(sandbox, GRPC_RELEASE, old.address))
    newcomer = WireNode(played.connect())

    def sessions(condition):
        here = "datname = current_database() AND application_name = 'umbel replica'"
        return replicas.query(f"SELECT pid FROM pg_stat_activity WHERE {here} AND {condition}")

    with contextlib.ExitStack() as freeze:
        # The stop has written the run's row, and holds its lock, when it comes to the events.
        with psycopg.connect(replicas.url) as blocker:
            blocker.execute("LOCK TABLE events")
            stop = meanwhile(direct.call, "StopRun", run_id=played.id)
            wait_until(lambda: sessions("wait_event_type = 'Lock'"), "the commit to wait")
            freeze.enter_context(old.frozen())
        wait_until(lambda: sessions("state = 'idle in transaction'"), "an open transaction")

        # Passed on to the frozen owner, it is given up once there is another.
        assert_told_to_retry(played.node.heartbeat)
        message = played.send(BLOB)
        blobs = replicas.bucket.keys("state/blobs")
        # The old owner has never heard of this node, and a refusal would end it.
        newcomer.join().wire = Wire(sandbox, GRPC_RELEASE, old.address)
        heartbeat = meanwhile(retrying, newcomer.heartbeat)

    assert_told_to_retry(stop.result)
    assert heartbeat.result().success
    old.wait_to_follow(new)
    assert (old.owns(), new.owns()) == (False, True)
    assert replicas.bucket.keys("state/blobs") == blobs != []
    played.move_to(old)
    played.complete(message, played.answer(message))


def test_a_result_that_is_reported_only_once_outlasts_a_frozen_owner(sandbox, replicas):
    old, new = replicas.pair()
    played = Played(sandbox, HTTP_RELEASE, new)
    with old.frozen():
        played.app.finish()
        new.umbel.wait(played.id)


def test_an_owner_that_is_cut_off_stops_answering_and_then_follows(sandbox, replicas):
    old, new = replicas.pair()
    played = Played(sandbox, HTTP_RELEASE, old)
    message = played.send(BLOB)

    with old.link.partitioned():
        new.wait_to_own()
        assert [old.probe(f"/health{path}") for path in ("", "/owner", "/live")] == [503, 503, 200]
        # A heartbeat needs no database, so only the lease keeps it from being answered.
        assert_told_to_retry(played.node.heartbeat)
        played.move_to(new)
        reply = played.answer(message)

    old.wait_to_follow(new)
    played.move_to(old)
    played.complete(message, reply)
    assert old.probe("/health") == 200


def test_a_hand_over_refuses_no_call_and_waits_for_no_lease(sandbox, release, replicas, meanwhile):
    old, new = replicas.pair("--lease", "1h", "--drain", "1h")
    played = Played(sandbox, release, old)
    message = played.send(BLOB)
    enough = threading.Event()

    def submit_without_retries(replica):
        control, runs = WireControl(Wire(sandbox, release, replica.address)), []
        while not enough.wait(0.02):
            runs.append(control.start_run())
        return runs

    submitters = [meanwhile(submit_without_retries, replica) for replica in (old, new)]
    try:
        wait_until(lambda: len(replicas.query("SELECT id FROM runs")) > 4, "some runs")
        old.process.send(signal.SIGTERM)
        old.wait_to_follow(new)
    finally:
        enough.set()
    submitted = {run for submitter in submitters for run in submitter.result()}
    assert played.control.runs().keys() == submitted | {played.id}

    # It drains: a load balancer sends it no more, and those who are still with it are served.
    assert (old.probe("/health"), new.probe("/health")) == (503, 200)
    played.complete(message, played.answer(message))


def test_a_run_that_the_lost_owner_had_launched_fails_with_that_reason(sandbox, replicas):
    old, new = replicas.pair(release=GRPC_RELEASE)
    app = PatientApp(SimpleNamespace(sandbox=sandbox, umbel=new.umbel, submit=new.umbel.submit))

    old.kill()
    assert "lost with the replica" in new.umbel.wait(app.run, Exit.FAILED)["details"]
    assert is_alive(app.pid)
    old.start()
    wait_until(lambda: not is_alive(app.pid), "the ServerApp that was left behind to be ended")


def test_an_outage_of_postgres_costs_retries_and_no_takeover(sandbox, bucket):
    with contextlib.closing(OwnPostgres(sandbox)) as postgres:
        replicas = Replicas(sandbox, postgres.url, bucket)
        owner, follower = replicas.pair()
        played = Played(sandbox, GRPC_RELEASE, follower)
        message = played.send(BLOB)
        for outage in (postgres.killed, postgres.frozen):
            with outage():
                wait_until(
                    lambda: owner.probe("/health") == follower.probe("/health") == 503, "503"
                )
                wait_until(lambda: not owner.owns(), "the lease to lapse")
            # A replica that refuses a call hangs up a moment later, which would cut a further one.
            wait_until(lambda: owner.owns() and follower.probe("/health") == 200, "the lease")
            retrying(lambda: played.app.log("Postgres is back\n"))
        played.complete(message, played.answer(message))
        assert replicas.query("SELECT generation FROM umbel") == [(1,)]


def test_a_single_server_and_a_replica_never_own_a_database_together(sandbox, replicas):
    flags = ["--database", replicas.url, *replicas.bucket.flags, "--isolation", "process"]
    single, replica = Server(sandbox, None, *flags).start(), replicas.add()
    played = Played(sandbox, HTTP_RELEASE, single)
    assert "without --replica-address" in replica.spawn().expect(Exit.FAILED).stderr
    message = played.send(BLOB)

    single.stop()
    played.move_to(replica.start())
    # It keeps out even while the replica's writer, and so the advisory lock, is gone.
    lock = "locktype = 'advisory' AND datname = current_database()"
    sessions = f"pg_locks JOIN pg_stat_activity USING (pid) WHERE {lock}"
    assert replicas.query(f"SELECT pg_terminate_backend(pid) FROM {sessions}") == [(True,)]
    assert f":{replica.replica_port})" in single.spawn().expect(Exit.FAILED).stderr
    played.app.log("the writer reconnects, and costs no retry\n")
    reply = played.answer(message)

    replica.kill()
    played.move_to(single.start())
    assert played.app.receive(message.id)[1] == reply.objects
