"""A command that reads without a server never changes or locks what it reads."""

import json
import os
import shlex
import signal
import subprocess
import time

import pytest

from harness import UMBEL, Server, Umbel, wait_until
from harness.wire import Wire, WireControl, WireRun
from storage.props import files_in
from survival.props import BLOB, HTTP_RELEASE

# Makes a program's locks its own affair, as if it ran on another host under Lustre's `localflock`.
LOCAL_LOCKS = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
int flock(int file, int operation) { return 0; }
#define PASS_ON(name) int name(int file, int command, void *argument) { \
    if (command == 6 || command == 7) return 0; /* F_SETLK and F_SETLKW */ \
    if (command == 5) return *(short *)argument = 2, 0; /* F_GETLK finds F_UNLCK */ \
    return ((int (*)(int, int, ...))dlsym(RTLD_NEXT, #name))(file, command, argument); }
PASS_ON(fcntl) PASS_ON(fcntl64)
"""


@pytest.fixture
def local_locks(sandbox):
    """The variables that bring them about."""
    source, library = sandbox.path / "locks.c", sandbox.path / "locks.so"
    source.write_text(LOCAL_LOCKS)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return {"LD_PRELOAD": str(library)}


def test_a_reader_that_is_left_open_keeps_no_server_out(sandbox):
    played = WireRun(sandbox, HTTP_RELEASE)
    played.app.log("more than a pipe holds\n" * 50_000)
    played.server.kill()
    before, temporary = files_in(played.server.dir), sandbox.dir("tmp")
    words = shlex.join(map(str, [UMBEL, "logs", played.id, "--dir", played.server.dir]))
    pager = "read line; touch reading; until [ -e go ]; do sleep 0.1; done; wc -l"
    command = ["sh", "-c", f"{words} | ({pager})"]
    reader = sandbox.start("reader", command, env={"TMPDIR": str(temporary)})
    wait_until((sandbox.path / "reading").exists, "the reader to print")
    assert files_in(played.server.dir) == before
    assert not any(temporary.iterdir())

    played.restart()
    played.app.finish()
    (sandbox.path / "go").touch()
    assert int(reader.expect(0).stdout) == 49_999


def test_a_reader_on_another_host_costs_a_suspended_server_nothing(sandbox, local_locks):
    played = WireRun(sandbox, HTTP_RELEASE)
    state = played.server.dir
    played.server.process.send(signal.SIGSTOP)
    (state / "server.json").unlink()
    os.utime(state / "umbel.db.owner", (time.time() - 65,) * 2)
    command = [UMBEL, "runs", "--format", "json", "--dir", state]
    (run,) = sandbox.run("reader", command, env=local_locks).expect(0).json()
    assert run["id"] == str(played.id)

    played.server.process.send(signal.SIGCONT)
    acknowledged = played.control.start_run()
    played.crash()
    assert set(played.control.runs()) == {played.id, acknowledged}


@pytest.mark.full
def test_a_suspended_server_that_was_replaced_writes_no_more(sandbox, local_locks):
    old = Server(sandbox, None, "--isolation", "process").start()
    old.process.send(signal.SIGSTOP)
    # The new server watches the record of a server on another host before it takes over.
    for record in (old.dir / "owner", old.dir / "umbel.db.owner"):
        elsewhere = json.loads(record.read_text()) | {"host": "elsewhere"}
        record.write_text(json.dumps(elsewhere))
    new = Server(sandbox, None, "--isolation", "process", name="new", env=local_locks)
    new.dir = old.dir
    run = WireControl(Wire(sandbox, HTTP_RELEASE, new.start().address)).start_run()

    old.process.send(signal.SIGCONT)
    assert "another server took over" in old.process.expect(1).stderr
    new.kill()
    assert list(Umbel(sandbox, new.dir).runs()) == [str(run)]


MOUNTS = {
    "read-only": 'mount --bind "$0" disk && mount -o remount,bind,ro disk',
    "full": 'mount -t tmpfs -o size=16m tmpfs disk && cp -r "$0"/. disk && ! cp /dev/zero disk/',
}


@pytest.mark.root
@pytest.mark.parametrize("disk", MOUNTS)
def test_state_is_read_and_backed_up_where_nothing_can_be_written(sandbox, disk):
    played = WireRun(sandbox, HTTP_RELEASE)
    played.app.push(played.app.message_to(played.node.id, BLOB))
    played.app.log("only in the write-ahead log\n")
    played.server.kill()
    sandbox.dir("disk")
    read = f'"$1" logs {played.id} && "$1" backup state.tar'
    script = f"{MOUNTS[disk]} && export UMBEL_DIR=disk TMPDIR=disk && {read}"
    command = ["unshare", "--mount", "sh", "-c", script, played.server.dir, UMBEL]
    printed = sandbox.run("reader", command).expect(0).stdout
    assert "only in the write-ahead log" in printed
    assert "1 runs, 1 nodes, 0 output files and 1 blobs" in printed
