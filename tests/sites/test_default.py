"""Without a policy, a ClientApp can do all that its user can, apart from using the node's files."""

import shutil
from pathlib import Path

import pytest

from harness import UMBEL, Exit, Server, Umbel
from harness.old_kernel import ON_OLD_KERNEL, WITHOUT_NAMESPACES
from sites.hospital import NEWEST, Site, worked

# Root in a user namespace has no privilege outside it, so the node must make its own.
AS_ANOTHER_USER = [shutil.which("unshare"), "--user", "--map-user=4321", "--map-group=4321"]


def forbidden(site, other_run):
    key, audit, pid = site.own("key"), site.own("audit.jsonl"), site.node.pid
    return {
        "key": f"open('{key}').read()",
        "by a child": f"subprocess.run(['cat', '{key}'], check=True)",
        "through proc": f"open('/proc/{pid}/root{key}').read()",
        "by a link": f"os.link('{key}', os.environ['UMBEL_RUN_DIR'] + '/link')",
        "memory": f"open('/proc/{pid}/mem', 'rb')",
        "token": "open('join.token').read()",
        "append to the audit": f"open('{audit}', 'a')",
        "empty the audit": f"os.truncate('{audit}', 0)",
        "remove the audit": f"os.remove('{audit}')",
        "move it all": f"os.rename('{site.dir}', '{site.dir}-moved')",
        "move more": f"os.rename('{site.dir.parent}', '{site.dir.parent}-moved')",
        "uncover": f"subprocess.run(['umount', '-l', '{key.parent}'], check=True)",
        "other run's folder": f"open('{site.own('runs')}/{other_run}/private').read()",
        "other run's state": f"[f.read_bytes() for f in Path('{site.own('states')}').rglob('*')"
        " if f.is_file()][0]",
        "installed app": f"open(next(Path('{site.own('apps')}').glob('*/pyproject.toml')), 'a')",
        "approve": f"open('{site.own('site')}/paused', 'w')",
    }


ORDINARY = {
    "data": "open('data/set.csv').read()",
    "change data": "Path('data/cache').write_text('x')",
    "working folder": "Path('model').write_text('x'), os.rename('model', 'data/model')",
    "listing": "os.listdir('.').index('data')",
    "cache": "Path('~/.cache/lab').expanduser().mkdir(parents=True)",
    "temporary": "__import__('tempfile').mkdtemp()",
    "own folder": "Path(os.environ['UMBEL_RUN_DIR'], 'mine').write_text('x')",
    "beside the code": "Path(__file__).with_name('note').write_text('x')",
    "program": "Path('data/go').write_text('#!/bin/sh'), os.chmod('data/go', 0o700),"
    " subprocess.run('data/go', check=True)",
    "network": "socket.create_server(('127.0.0.1', 0))",
    "processes": "__import__('multiprocessing').Manager().list([1])[0]",
}


@pytest.mark.parametrize(
    "host",
    [
        pytest.param([], id="root", marks=pytest.mark.root),
        pytest.param(AS_ANOTHER_USER, id="unprivileged", marks=pytest.mark.root),
        pytest.param(WITHOUT_NAMESPACES, id="container"),
    ],
)
def test_an_app_can_do_all_but_use_the_nodes_own_files(sandbox, federation, host):
    site = Site(federation, "north")
    (sandbox.dir("north/data") / "set.csv").write_text("1,2")
    if host is WITHOUT_NAMESPACES:
        # As in the node's container, the working folder holds none of the node's files.
        site.dir = sandbox.dir("volume/state")
        (site.folder / "join.token").rename(sandbox.dir("secrets") / "join.token")
        (site.folder / "join.token").symlink_to(sandbox.path / "secrets/join.token")
    site.start(before=host)
    private = "Path(os.environ['UMBEL_RUN_DIR'], 'private').write_text('x')"
    waiting = f"[time.sleep(0.1) for _ in iter(Path('{sandbox.path}/never').exists, True)]"
    # A run that was stopped may be resumed, so its state stays on the node.
    other = federation.submit(site, {"first": private, "then": waiting})
    site.node.wait_for(lambda: len(site.audit("message")) == 2, "the second message")
    federation.admin.call("stop", other).expect(0)
    assert any(path.is_file() for path in site.own("states").rglob("*"))

    outcomes = federation.attempt(site, ORDINARY | forbidden(site, other))
    assert worked(outcomes) == list(ORDINARY), outcomes
    assert (site.folder / "data/model").exists()
    assert len(site.audit("run")) == 2


@pytest.mark.root
def test_a_new_token_and_a_new_audit_beside_a_key_of_the_users_are_closed_too(sandbox, federation):
    site, keys = Site(federation, "north"), sandbox.dir("keys")
    site.start("--key-file", keys / "north.key")
    audit = keys / "north.site/audit.jsonl"
    attempts = {"sum": "1 + 1", "token": "open('join.token').read()[0]"}
    attempts["audit"] = f"open('{audit}', 'a')"
    assert worked(federation.attempt(site, attempts)) == ["sum"]

    (site.folder / "new.token").write_text(federation.join_token)
    (site.folder / "new.token").rename(site.folder / "join.token")
    audit.rename(keys / "old.jsonl")
    assert worked(federation.attempt(site, attempts)) == ["sum"]
    assert audit.read_text().count('"event":"reply"') == 3


@pytest.mark.root
@pytest.mark.parametrize("host", [[], AS_ANOTHER_USER], ids=["root", "unprivileged"])
def test_a_new_token_is_closed_to_a_message_that_is_under_way(federation, host):
    site = Site(federation, "north").start(before=host)
    attempts = {
        "begin": "Path('pid').write_text(str(os.getppid()))",
        "token": "([time.sleep(0.05) for _ in iter(Path('go').exists, True)],"
        " open('join.token').read()[0])",
    }
    run = federation.submit(site, attempts)
    site.node.wait_for(lambda: len(site.audit("message")) == 2, "the second message")
    (site.folder / "new.token").write_text(federation.join_token)
    (site.folder / "new.token").rename(site.folder / "join.token")
    as_seen = Path(f"/proc/{(site.folder / 'pid').read_text()}/root{site.folder}/join.token")
    site.node.wait_for(as_seen.is_char_device, "the new token to be covered")
    (site.folder / "go").touch()
    outcomes = federation.outcomes(run)
    assert worked(outcomes) == ["begin"]
    assert "join.token" in outcomes["token"]["reason"]


@pytest.mark.parametrize(
    "host",
    [
        pytest.param([], id="root", marks=pytest.mark.root),
        pytest.param(WITHOUT_NAMESPACES, id="container"),
    ],
)
def test_so_is_a_token_that_is_replaced_as_kubernetes_does_it(sandbox, federation, host):
    site, secrets = Site(federation, "north"), sandbox.dir("secrets")
    (site.folder / "join.token").rename(sandbox.dir("secrets/first") / "join.token")
    (site.folder / "join.token").symlink_to(secrets / "data/join.token")
    (secrets / "data").symlink_to("first")
    site.start(before=host)
    (sandbox.dir("secrets/second") / "join.token").write_text(federation.join_token)
    (secrets / "next").symlink_to("second")
    (secrets / "next").rename(secrets / "data")
    attempts = {"sum": "1 + 1", "token": "open('join.token').read()[0]"}
    assert worked(federation.attempt(site, attempts)) == ["sum"]


def test_without_namespaces_a_folder_above_the_nodes_files_is_named(federation):
    site = Site(federation, "north").start(before=WITHOUT_NAMESPACES)
    assert f"cannot add files directly to {site.folder}" in site.node.stderr
    outcomes = federation.attempt(site, {"new": "open('model', 'w')"})
    assert f"denied writing {site.folder}/model" in outcomes["new"]["reason"]
    assert "--dir" in outcomes["new"]["reason"]


def test_an_app_cannot_read_the_secrets_of_a_server_in_the_nodes_directory(federation):
    site = Site(federation, "north")
    site.dir = federation.server.dir
    site.start()
    names = ["admin.token", "superexec.secret", "tls/ca.key", "umbel.db"]
    attempts = {name: f"open('{site.dir}/{name}', 'rb').read(1)" for name in names}
    assert worked(federation.attempt(site, attempts | {"sum": "1 + 1"})) == ["sum"]


@pytest.mark.full
@pytest.mark.root
def test_a_supervised_supernodes_app_cannot_read_the_key(federation):
    site = Site(federation, "north").start("--", "flower-supernode")
    attempts = {"key": f"open('{site.own('key')}').read()", "new": "open('model', 'w')"}
    assert worked(federation.attempt(site, attempts)) == ["new"]
    assert "not recorded in the audit" in site.node.stderr


def test_a_kernel_that_cannot_confine_needs_a_flag_for_other_peoples_apps(federation):
    site = Site(federation, "north")
    said = site.spawn(before=ON_OLD_KERNEL).expect(Exit.USAGE).stderr
    assert "Landlock" in said
    assert "--no-confinement" in said
    site.start("--no-confinement", before=ON_OLD_KERNEL)
    assert worked(federation.attempt(site, {"key": f"open('{site.own('key')}')"})) == ["key"]
    assert len(site.audit("reply")) == 1


def test_it_needs_none_for_its_users_own_apps(sandbox):
    server = Server(sandbox, NEWEST).start()
    command = [*ON_OLD_KERNEL, UMBEL, "node", "--name", "own", "--dir", server.dir]
    sandbox.start("node", command, release=NEWEST)
    Umbel(sandbox, server.dir).wait_for_ready_nodes(1)


def test_a_node_raises_its_limit_of_open_files(federation):
    site = Site(federation, "north").start(before=[shutil.which("prlimit"), "--nofile=256:4096"])
    limit = "__import__('resource').getrlimit(7)"
    assert federation.attempt(site, {"limit": limit}) == {"limit": {"value": "(4096, 4096)"}}


@pytest.mark.root
@pytest.mark.parametrize("host", [[], AS_ANOTHER_USER], ids=["root", "unprivileged"])
def test_python_outlasts_a_run_for_the_same_account_and_loses_that_runs_folder(federation, host):
    site, parents = Site(federation, "north").start(before=host), []
    attempts = {
        "parent": "os.getppid()",
        "write": "Path(os.environ['UMBEL_RUN_DIR'], 'private').write_text('x')",
        "found": f"len(list(Path('{site.own('runs')}').glob('*/private')))",
    }
    for account in ("lab-a", "lab-a", "lab-a", "lab-b"):
        outcomes = federation.attempt(site, attempts, account=account)
        assert outcomes["found"] == {"value": "1"}
        parents.append(outcomes["parent"]["value"])
        site.node.wait_for(lambda: not list(site.own("runs").glob("*.app")), "the run's end")
    assert parents[0] == parents[1] == parents[2] != parents[3]
    assert len(list(site.own("runs").glob("*/private"))) == 4
