"""Message blobs on scratch and in S3."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import SEEDED, Cluster, Exit, Server, Umbel, model_digest, wait_until
from harness.wire import Wire, WireApp, WireControl, WireNode, WireRun
from seeded.model import expected_digest
from survival.props import BLOB, HTTP_RELEASE, assert_told_to_retry, error_reply, retrying

BLOBS = "state/blobs/"


def send(played, data=BLOB):
    message = played.app.message_to(played.node.id, data)
    played.app.push(message)
    return message


def answer(played, data=BLOB):
    """Return a small message, and the node's reply to it."""
    message = send(played, b"small")
    reply = played.node.reply_to(played.node.receive()[0], data)
    played.node.push(reply)
    return message, reply


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_reply_damaged_while_the_server_runs_becomes_an_error_reply(sandbox, release, damage):
    played = WireRun(sandbox, release)
    message, _ = answer(played)
    (blob,) = played.server.blob_files()
    damage(blob)
    assert f"node {played.node.id} (127.0.0.1) is damaged" in error_reply(played, message)


def test_scratch_is_shared_by_servers_and_may_be_gone_at_the_next_start(sandbox):
    scratch = sandbox.path / "scratch"
    played = WireRun(sandbox, HTTP_RELEASE, "--blob-store", scratch)
    message = send(played)
    Server(sandbox, None, "--blob-store", scratch, name="neighbour").start()
    assert len(list(scratch.glob("*/*"))) == 1
    assert not played.server.blob_files()

    played.server.stop()
    shutil.rmtree(scratch)
    played.restart()
    assert "is damaged" in error_reply(played, message)
    again = send(played, BLOB[::-1])
    assert played.node.receive()[1] == again.objects


@pytest.mark.root
def test_a_scratch_folder_of_another_user_is_refused(sandbox):
    server = Server(sandbox, None, "--blob-store", sandbox.path / "scratch").start()
    server.stop()
    (folder,) = (sandbox.path / "scratch").iterdir()
    shutil.chown(folder, "nobody")
    assert "is another user's" in server.spawn().expect(Exit.FAILED).stderr


def test_s3_needs_an_endpoint_and_keys(sandbox):
    endpoint = ["--s3-endpoint", f"http://127.0.0.1:{sandbox.reserve_port()}"]
    key_id, secret = ["--s3-access-key-id", "id"], {"UMBEL_S3_SECRET_ACCESS_KEY": "secret"}
    for place, flags, env, complaint in [
        ("s3://bucket", key_id, secret, "needs --s3-endpoint"),
        ("s3://bucket", endpoint, secret, "needs --s3-access-key-id"),
        ("s3://bucket", endpoint + key_id, {}, "--s3-secret-key-file"),
        ("s3://bucket", [*key_id, "--s3-endpoint", "127.0.0.1"], secret, "not of the form"),
        ("s3://a b/c", endpoint + key_id, secret, "not of the form"),
        ("s3://bucket/../c", endpoint + key_id, secret, "not of the form"),
        ("gs://bucket", endpoint + key_id, secret, "s3://BUCKET/PREFIX or a folder"),
    ]:
        server = Server(sandbox, None, "--blob-store", place, *flags, env=env)
        assert complaint in server.spawn().expect(Exit.USAGE).stderr


@pytest.mark.s3
def test_a_wrong_secret_or_bucket_is_reported_at_the_start(sandbox, bucket):
    for wrong, complaint in [
        ({"UMBEL_S3_SECRET_ACCESS_KEY": "wrong-secret"}, "403"),
        ({"UMBEL_BLOB_STORE": "s3://no-such-bucket"}, "NoSuchBucket"),
    ]:
        log = Server(sandbox, None, env=bucket.env | wrong).spawn().expect(Exit.FAILED).stderr
        assert "cannot write to the bucket" in log
        assert complaint in log
        assert "wrong-secret" not in log


@pytest.mark.s3
@pytest.mark.postgres
def test_another_host_carries_on_from_the_database_and_the_bucket(sandbox, bucket, postgres_url):
    played = WireRun(sandbox, HTTP_RELEASE, "--database", postgres_url, *bucket.flags)
    asked, reply = answer(played)
    queued = send(played, os.urandom(9 << 20))
    live = set(bucket.keys(BLOBS))
    assert len(live) == 2
    # The end of a name counts the blobs of its server.
    orphan, foreign = min(live)[:-4] + "ffff", BLOBS + "notes"
    for key in (orphan, foreign):
        bucket.put(key, b"left behind")

    played.server.kill()
    shutil.rmtree(played.server.dir)
    played.restart()
    wait_until(lambda: orphan not in bucket.keys(BLOBS), "the sweep")
    assert set(bucket.keys()) == live | {foreign}
    assert not played.server.blob_files(), "nothing is fetched until it is wanted"

    assert played.app.receive(asked.id)[1] == reply.objects
    assert played.node.receive()[1] == queued.objects
    wait_until(lambda: bucket.keys() == [foreign], "delivered blobs to be deleted")
    wait_until(lambda: not played.server.blob_files(), "the cache to empty")


@pytest.mark.s3
@pytest.mark.parametrize("second", ["new", "copy"])
def test_a_second_database_on_the_prefix_deletes_none_of_the_firsts_blobs(sandbox, bucket, second):
    played = WireRun(sandbox, HTTP_RELEASE, *bucket.flags)
    asked, reply = answer(played)
    other = Server(sandbox, None, "--isolation", "process", *bucket.flags, name="other")
    played.server.kill()
    if second == "copy":
        shutil.copytree(played.server.dir, other.dir, symlinks=True)
    played.restart()
    queued = send(played, BLOB[::-1])
    live = set(bucket.keys(BLOBS))

    # The sweep of an orphan of its own shows that the second server has looked at them all.
    wire = Wire(sandbox, HTTP_RELEASE, other.start().address)
    app, node = WireApp(wire, WireControl(wire).start_run()), WireNode(wire).join()
    app.push(app.message_to(node.id, BLOB))
    (own,) = set(bucket.keys(BLOBS)) - live
    orphan = own[:-4] + "ffff"
    bucket.put(orphan, b"left behind")
    if second == "copy":
        Umbel(sandbox, other.dir).json("stop", played.id)
    other.kill()
    other.start()
    wait_until(lambda: orphan not in bucket.keys(BLOBS), "the sweep")
    assert set(bucket.keys(BLOBS)) == live | {own}

    played.crash()
    assert played.app.receive(asked.id)[1] == reply.objects
    assert played.node.receive()[1] == queued.objects


def test_a_second_database_in_the_blob_folder_deletes_none_either(sandbox):
    played = WireRun(sandbox, HTTP_RELEASE, "--blob-store", sandbox.path / "scratch")
    message = send(played)
    played.server.stop()
    played.server.flags += ["--database", sandbox.path / "mistyped.db"]
    played.server.start().stop()
    del played.server.flags[-2:]
    played.restart()
    assert played.node.receive()[1] == message.objects


@pytest.mark.s3
def test_an_outage_of_s3_costs_retries(sandbox, bucket):
    played = WireRun(sandbox, HTTP_RELEASE, *bucket.flags)
    app, node = played.app, played.node
    asked, reply = answer(played)
    queued = send(played, BLOB[::-1])
    played.crash()
    node.pull()
    later = app.message_to(node.id, BLOB[1:])
    calls = [
        lambda: app.pull(asked.id),
        lambda: node.pull_object(played.id, queued.chunk),
        lambda: app.push(later),
    ]
    with bucket.stopped():
        for call in calls:
            assert_told_to_retry(call)
        assert node.heartbeat().success
    for call in calls:
        retrying(call)
    assert app.receive(asked.id)[1] == reply.objects
    assert node.receive()[1] == queued.objects

    with bucket.stopped():
        app.finish()
        assert played.umbel.wait(played.id)["short"] is None
    wait_until(lambda: not bucket.keys(), "the deletions to be made up for")


@pytest.mark.s3
@pytest.mark.slow
def test_a_frozen_s3_is_reported_before_a_client_gives_up(sandbox, bucket):
    played = WireRun(sandbox, HTTP_RELEASE, *bucket.flags)
    message = played.app.message_to(played.node.id, BLOB)
    with bucket.frozen():
        assert_told_to_retry(lambda: played.app.push(message))
    played.app.push(message)
    assert played.node.receive()[1] == message.objects


@pytest.mark.s3
def test_a_blob_changed_or_lost_in_the_bucket_ends_in_an_error_reply(sandbox, bucket):
    played = WireRun(sandbox, HTTP_RELEASE, *bucket.flags)
    asked, _ = answer(played)
    (changed,) = bucket.keys(BLOBS)
    queued = send(played, BLOB[::-1])
    (lost,) = set(bucket.keys(BLOBS)) - {changed}
    bucket.put(changed, bucket.get(changed)[:-1] + b"?")
    bucket.delete(lost)
    played.crash()

    assert "is damaged" in error_reply(played, asked)
    played.node.pull()
    assert_told_to_retry(lambda: played.node.pull_object(played.id, queued.chunk))
    assert "is damaged" in error_reply(played, queued)


@pytest.mark.s3
@pytest.mark.slow
def test_stock_clients_train_through_s3(sandbox, release, bucket):
    cluster = Cluster(sandbox, release, *bucket.flags)
    assert model_digest(cluster.train(SEEDED, size=100_000)) == expected_digest(size=100_000)
    wait_until(lambda: not bucket.keys(BLOBS), "all blobs to be deleted")
    keys = bucket.keys()
    assert all(key.endswith("umbel_final_model.npz") for key in keys)


def peak_megabytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // 1000


@pytest.mark.s3
@pytest.mark.slow
def test_memory_does_not_grow_with_what_passes_through_s3(sandbox, bucket):
    played = WireRun(sandbox, HTTP_RELEASE, *bucket.flags, "--node-timeout", "1h")
    idle = peak_megabytes(played.server)
    sizes = [150_000_000] + [5_000_000] * 16
    with ThreadPoolExecutor(len(sizes)) as pool:
        sent = list(pool.map(lambda size: send(played, os.urandom(size)), sizes))
    uploading = peak_megabytes(played.server)
    played.crash()
    received = {}
    for _ in sent:
        received |= played.node.receive()[1]
    assert all(received[message.chunk] == message.objects[message.chunk] for message in sent)
    downloading = peak_megabytes(played.server)
    print(f"peak MB: {idle} idle, {uploading} uploading, {downloading} downloading")
    assert max(uploading, downloading) - idle < 100
