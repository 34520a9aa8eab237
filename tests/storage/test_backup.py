"""`umbel backup` and `umbel restore`."""

import hashlib
import io
import json
import tarfile

import grpc
import pytest
from google.protobuf.wrappers_pb2 import BytesValue

from harness import Exit, Umbel, wait_until
from harness.postgres import fresh_database
from harness.wire import WireRun
from storage.props import FILES, files_in, pulled, query, write_files
from survival.props import BLOB, HTTP_RELEASE

SEAL_AND_END = 1536


class Busy(WireRun):
    """Has a stopped run with outputs, and a running one with a large message queued."""

    def __init__(self, sandbox, *flags):
        super().__init__(sandbox, HTTP_RELEASE, *flags)
        self.old = self.control.start_run()
        self.umbel.json("stop", self.old)
        write_files(self.server.dir / f"outputs/{self.old}")
        self.app.log("said before the backup: 'é'\n")
        self.message = self.app.message_to(self.node.id, BLOB)
        self.app.push(self.message)

    def move(self, backup, *flags):
        """Restore into a new directory, and carry on there."""
        self.server.stop()
        self.server.dir = self.server.dir.with_name(f"{self.server.dir.name}-moved")
        self.umbel = Umbel(self._sandbox, self.server.dir)
        self.umbel.call("restore", backup, *flags).expect(0)
        self.server.flags = ["--isolation", "process", *flags]
        self.restart()

    def assert_carries_on(self):
        assert pulled(self._sandbox, self.umbel, self.old) == FILES
        assert "said before the backup: 'é'" in self.umbel.logs(self.id)
        envelope, objects = self.node.receive()
        assert objects == self.message.objects
        reply = self.node.reply_to(envelope, BLOB[::-1])
        self.node.push(reply)
        assert self.app.receive(self.message.id)[1] == reply.objects
        self.app.finish()
        assert self.umbel.wait(self.id)["short"] is None


@pytest.fixture
def backup(sandbox):
    Busy(sandbox).umbel.json("backup", "backup.tar")
    return sandbox.path / "backup.tar"


def test_a_restored_server_carries_on(sandbox, database_flags):
    busy = Busy(sandbox, *database_flags)
    runs, events = busy.umbel.runs(), busy.umbel.json("events")
    report = busy.umbel.json("backup", "backup.tar")
    assert (report["rows"]["runs"], report["blobs"], report["outputs"]) == (2, 1, len(FILES))
    assert (sandbox.path / "backup.tar").stat().st_mode & 0o777 == 0o600
    assert "exists already" in busy.umbel.call("backup", "backup.tar").expect(Exit.USAGE).stderr
    assert busy.umbel.json("restore", "backup.tar", "--check") == report
    busy.control.start_run()

    busy.move("backup.tar")
    assert busy.umbel.runs() == runs
    assert busy.umbel.json("events")[: len(events)] == events
    busy.assert_carries_on()


@pytest.mark.s3
@pytest.mark.postgres
def test_from_sqlite_and_disk_to_postgres_and_s3_and_back(sandbox, postgres_url, bucket):
    busy = Busy(sandbox)
    runs = busy.umbel.runs()
    busy.umbel.json("backup", "first.tar")
    busy.move("first.tar", "--database", postgres_url, *bucket.flags)
    assert busy.umbel.runs() == runs
    assert len(bucket.keys()) == len(FILES) + 1
    assert files_in(busy.server.dir / "outputs") == {}

    with fresh_database() as second_url:
        other = Umbel(sandbox, sandbox.path / "other")
        for flags in (["--database", postgres_url], ["--database", second_url, *bucket.flags]):
            refusal = other.call("restore", "first.tar", *flags).expect(Exit.FAILED)
            assert "is not empty, and was left untouched" in refusal.stderr

    busy.umbel.json("backup", "second.tar")
    busy.move("second.tar")
    assert busy.umbel.runs() == runs
    busy.assert_carries_on()


def test_a_backup_with_no_server_finds_the_blobs_on_scratch(sandbox):
    busy = Busy(sandbox, "--blob-store", "scratch")
    busy.server.kill()
    assert busy.umbel.json("backup", "backup.tar")["blobs"] == 1
    (blob,) = busy.server.cwd.glob("scratch/*/*")
    blob.unlink()
    assert "error replies: 1" in busy.umbel.call("backup", "short.tar").expect(0).stderr
    busy.server.start()
    busy.move("backup.tar")
    busy.assert_carries_on()


def test_a_backup_is_of_one_moment_while_the_server_goes_on(sandbox, database_flags):
    busy = Busy(sandbox, *database_flags)
    # More than the server reads ahead, so that the backup stalls in the table of logs.
    for _ in range(32):
        busy.app.log("x" * 250_000)
    options = [("grpc.http2.bdp_probe", 0)]
    channel = sandbox.closing(grpc.insecure_channel(busy.server.address, options))
    pieces = channel.unary_stream("/umbel.v1.Operator/Backup")(b"")
    first = next(pieces)

    assert busy.node.receive()[1] == busy.message.objects
    busy.umbel.json("stop", busy.id)
    assert busy.server.blob_files(), "the backup has yet to copy it"
    prune = busy.umbel.call("prune", "--older-than", "0").expect(Exit.USAGE)
    assert "under way" in prune.stderr
    archive = b"".join(BytesValue.FromString(piece).value for piece in [first, *pieces])
    (sandbox.path / "backup.tar").write_bytes(archive)
    wait_until(lambda: not busy.server.blob_files(), "the blob to be deleted")

    busy.move("backup.tar")
    busy.assert_carries_on()


def test_a_damaged_backup_is_refused_before_anything_is_written(sandbox, backup):
    whole, target = backup.read_bytes(), sandbox.path / "target"
    middle = len(whole) // 2 // 512 * 512

    def flipped(offset):
        return whole[:offset] + bytes([whole[offset] ^ 1]) + whole[offset + 1 :]

    damaged = [whole[:100], whole[:middle], whole[:-1], whole[:-SEAL_AND_END], whole + b"\0"]
    damaged += map(flipped, [600, middle, len(whole) - SEAL_AND_END, len(whole) - 1])
    cases = [(content, "damaged or cut off") for content in damaged]
    for content, complaint in [*cases, (b"", "not an Umbel backup")]:
        backup.write_bytes(content)
        assert complaint in Umbel(sandbox, target).call("restore", backup).expect(1).stderr
        assert not target.exists()


def resealed(backup, change):
    """A backup with a true hash, whose entries by name `change` has been at."""
    with tarfile.open(backup) as archive:
        entries = {member.name: archive.extractfile(member).read() for member in archive}
    seal = entries.pop("sha256")
    change(entries)
    buffer = io.BytesIO()
    archive = tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT)  # noqa: SIM115
    for name, content in (entries | {"sha256": seal}).items():
        member = tarfile.TarInfo(name)
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    sealed = buffer.getvalue()[:-512]
    path = backup.with_name("resealed.tar")
    path.write_bytes(
        sealed + hashlib.sha256(sealed).hexdigest().encode().ljust(SEAL_AND_END, b"\0")
    )
    return path


def test_a_backup_that_is_newer_or_wrong_leaves_the_target_empty(sandbox, backup):
    target = Umbel(sandbox, sandbox.path / "target")

    def manifest(**fields):
        name = "umbel-backup.json"
        return lambda e: e.update({name: json.dumps(json.loads(e[name]) | fields).encode()})

    for change, complaint in [
        (manifest(format=999), "newer Umbel"),
        (manifest(layout=2), "newer Umbel"),
        (manifest(tables={"runs; DROP TABLE nodes": ["id"]}), "not those of its format"),
        (lambda e: e.update({"outputs/1/../../../escaped": b""}), "not a regular file inside"),
        (lambda e: e.update({"admin.token": b"mine"}), "has no place in a backup"),
        (lambda e: e.update({"tables/logs/9.jsonl": b"[1]\n"}), "values"),
    ]:
        assert complaint in target.call("restore", resealed(backup, change)).expect(1).stderr
        assert set(files_in(sandbox.path / "target")) == {".gitignore", "owner"}
    assert not (sandbox.path / "escaped").exists()
    target.call("restore", resealed(backup, lambda _: None)).expect(0)


def test_a_target_that_is_in_use_or_not_empty_is_left_alone(sandbox, backup):
    in_use = Umbel(sandbox, sandbox.path / "server-state")
    assert "in use" in in_use.call("restore", backup).expect(1).stderr
    for taken in ("umbel.db", "umbel.db-wal", "umbel.blobs/blob", "outputs/1/model"):
        target = write_files(sandbox.dir(f"target-{taken.replace('/', '-')}"), {taken: b"mine"})
        assert "is not empty" in Umbel(sandbox, target).call("restore", backup).expect(1).stderr
        assert files_in(target) == {taken: b"mine", "owner": b""}


def test_a_table_that_a_later_release_adds_is_backed_up(sandbox, database_flags):
    busy = Busy(sandbox, *database_flags)
    busy.server.stop()
    table = 'CREATE TABLE later (id BIGINT, "odd name" DOUBLE PRECISION)'
    query(busy.server.dir, database_flags, table, "INSERT INTO later VALUES (-1, 0.1), (2, NULL)")
    busy.umbel.json("backup", "backup.tar", *database_flags)
    with tarfile.open(sandbox.path / "backup.tar") as archive:
        assert (
            archive.extractfile("tables/later/2.jsonl").read() == b'[-1,{"real":"0.1"}]\n[2,null]\n'
        )
        assert "umbel" not in json.load(archive.extractfile("umbel-backup.json"))["tables"]
