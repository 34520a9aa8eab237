"""Who gets in when nobody has said."""

import json
import re
import shlex
import shutil

import httpx
import pytest

from harness import RELEASES, SCRIPTED, UMBEL, Exit, Server, Umbel
from harness.server import announcement
from harness.wire import Refused, Wire, WireControl, WireNode, fab_bytes
from security.credentials import bearer
from security.server import SecureServer
from storage.props import query, unpack, write_files

OLDEST, NEWEST = RELEASES


def assert_refused(call):
    with pytest.raises(Refused) as refusal:
        call()
    assert refusal.value.code == "UNAUTHENTICATED"


def assert_kept_out(node):
    with pytest.raises(Refused, match="registered key"):
        node.join()
    assert_refused(node.pull)


@pytest.mark.parametrize("command", ["run", "campaign"])
def test_a_local_server_admits_only_its_own_nodes(sandbox, command):
    (sandbox.path / "mia.toml").write_text(
        f'name = "mia"\napp = "{SCRIPTED}"\nconfig.ending = "wait"'
    )
    words = {
        "run": ["run", SCRIPTED, "--run-config", 'ending="wait"'],
        "campaign": ["campaign", "run", "mia.toml"],
    }[command]
    driver = sandbox.start("umbel", [UMBEL, *words, "--local", 1], release=OLDEST)
    (file,) = driver.wait_for(lambda: list(sandbox.path.rglob("server.json")), "its server")
    address = json.loads(file.read_text())["addresses"]["fleet"]
    for release in RELEASES:
        assert_kept_out(WireNode(Wire(sandbox, release, address)))
    assert len(Umbel(sandbox, file.parent).wait_for_ready_nodes(1)) == 1


def test_accounts_keep_unknown_nodes_out_unless_a_flag_lets_them_in(sandbox, release):
    server = SecureServer(sandbox, None).start()
    assert_kept_out(server.stranger(release))
    server.stop()
    server.flags.append("--allow-any-node")
    assert server.start().stranger(release).join().id


def test_the_lines_that_init_prints_work_as_pasted(sandbox):
    state = sandbox.path / "it's my $HOME"
    printed = sandbox.run("init", [UMBEL, "init", "--dir", state, "--host", "localhost"]).stdout
    port = sandbox.reserve_port()
    lines = re.findall(r"^  ([(a-z][^=\n]*)$", printed.replace(":8000", f":{port}"), re.M)
    serve, token, supervised, keygen, register, plain = lines
    env = {"PATH": f"{UMBEL.parent}:{NEWEST.bin}:/usr/bin:/bin"}

    def paste(line, how=sandbox.run):
        return how("pasted", ["sh", "-c", line], env=env)

    announcement(state, paste(f"exec {serve} --host 127.0.0.1 --port {port}", sandbox.start))
    shutil.copy(state / "tls/ca.pem", sandbox.path)
    for line in (token, keygen, register):
        paste(line).expect(0)
    paste(supervised, sandbox.start)
    paste(f"{plain} --port {sandbox.reserve_port()}", sandbox.start)
    Umbel(sandbox, state).wait_for_ready_nodes(2)
    assert shlex.split(serve)[3] == str(state)


def assert_has_accounts(sandbox, directory, *flags):
    server = Server(sandbox, None, *flags)
    server.dir = directory
    wire = Wire(sandbox, NEWEST, server.start().address)
    assert_refused(WireControl(wire).start_run)
    assert_kept_out(WireNode(wire))
    server.stop()
    return server


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
def test_a_restored_server_has_the_accounts_of_the_original(sandbox, database_flags, is_running):
    original = Server(sandbox, None, "--auth").start()
    if not is_running:
        original.stop()
    Umbel(sandbox, original.dir).json("backup", "state.tar")
    Umbel(sandbox, sandbox.path / "new").json("restore", "state.tar", *database_flags)
    assert_has_accounts(sandbox, sandbox.path / "new", *database_flags)


def test_so_has_one_whose_original_was_not_started_again_after_init(sandbox):
    original = Server(sandbox, None).start()
    original.stop()
    Umbel(sandbox, original.dir).call("init").expect(0)
    Umbel(sandbox, original.dir).json("backup", "state.tar")
    Umbel(sandbox, sandbox.path / "new").json("restore", "state.tar")
    assert_has_accounts(sandbox, sandbox.path / "new")


def test_a_database_keeps_its_accounts_in_a_new_directory_until_told(sandbox, database_flags):
    flags = database_flags or ["--database", sandbox.path / "state.db"]
    Server(sandbox, None, "--auth", *flags).start().stop()
    server = assert_has_accounts(sandbox, sandbox.path / "new", *flags)
    for extra in (["--no-auth"], []):
        server.flags = [*flags, *extra]
        assert WireControl(Wire(sandbox, NEWEST, server.start().address)).start_run()
        server.stop()


def test_a_backup_of_format_4_has_accounts_if_its_rows_name_one(sandbox):
    folder, _ = unpack(sandbox, 4, [])
    query(folder / "state", [], "UPDATE runs SET owner = 'admin'")
    assert Umbel(sandbox, folder / "state").json("backup", "old.tar")["format"] == 4
    Umbel(sandbox, sandbox.path / "new").json("restore", "old.tar")
    assert_has_accounts(sandbox, sandbox.path / "new")


@pytest.mark.parametrize("ending", ["revoked", "expired"])
@pytest.mark.full
def test_open_calls_and_links_end_with_their_token(sandbox, ending):
    server = Server(sandbox, None, "--auth", "--isolation", "process").start()
    admin, token = Umbel(sandbox, server.dir), sandbox.path / "token"
    lifetime = ["--expires", "15s"] if ending == "expired" else []
    created = admin.json("token", "create", "student", *lifetime)
    token.write_text(created["token"])
    (sandbox.path / "app.fab").write_bytes(fab_bytes())
    run = admin.json("run", "app.fab", "--token-file", token)["id"]
    write_files(server.dir / "outputs" / run, {"model": b"private"})
    wire = Wire(sandbox, NEWEST, server.address)
    link = wire.call("Control/PullArtifacts", bearer(created["token"]), run_id=int(run)).url
    assert httpx.get(link, trust_env=False).status_code == 200
    follower = admin.start("logs", run, "--follow", "--token-file", token)
    follower.wait_for_output("umbel: waiting")

    if ending == "revoked":
        admin.json("token", "revoke", created["info"]["id"])
    assert "expired or was revoked" in follower.expect(Exit.FAILED).stderr
    assert httpx.get(link, trust_env=False).status_code == 403


def test_a_login_ends_with_the_token_that_approved_it(sandbox):
    server = SecureServer(sandbox, None).start()
    created = server.umbel.json("token", "create", "student")
    anyone = WireControl(server.wire(NEWEST))

    def approved_with(token):
        login = anyone.call("GetLoginDetails")
        code = login.verification_uri_complete.rsplit("/", 1)[1]
        server.umbel_with(token, "login", "approve", code).expect(0)
        return lambda: anyone.call("GetAuthTokens", device_code=login.device_code).access_token

    first = approved_with(created["token"])()
    second, unredeemed = approved_with(first)(), approved_with(first)
    server.umbel_with(second, "runs").expect(0)
    server.umbel.json("token", "revoke", created["info"]["id"])
    assert_refused(unredeemed)
    assert server.umbel.json("token", "list") == []
