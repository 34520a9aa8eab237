"""For each key of a policy that limits a ClientApp, an app tries what the key forbids."""

import socket

import pytest

from harness import Exit
from harness.old_kernel import ON_OLD_KERNEL, WITHOUT_NAMESPACES
from harness.runner import write_wheel
from sites.hospital import Site, worked


@pytest.fixture
def listener(sandbox):
    return sandbox.closing(socket.create_server(("127.0.0.1", 0)))


@pytest.mark.parametrize("host", [[], WITHOUT_NAMESPACES], ids=["as is", "container"])
def test_read_and_write_open_only_what_they_list(sandbox, federation, host):
    site = Site(federation, "north", 'read = ["data", "~/models"]\nwrite = ["results"]')
    for name in ("north/data", "north/records", "north/results", "north-home/models"):
        (sandbox.dir(name) / "file").write_text("private")
    (site.folder / "records/a.ini").touch()
    cached = sandbox.dir("north-home/.cache/sets")
    (site.folder / "data/link").symlink_to(site.folder / "records/file")
    site.start(before=host)
    allowed = {
        "data": "open('data/file').read(), os.listdir('data').index('file')",
        "home": "Path('~/models/file').expanduser().read_text()",
        "results": "Path('results/new').write_text('x'), open('results/file').read()",
        "own folder": "Path(os.environ['UMBEL_RUN_DIR'], 'mine').write_text('x')",
        "beside the code": "Path(__file__).with_name('note').write_text('x')",
        "temporary": "__import__('tempfile').mkdtemp()",
        "thread's name, for CUDA": "open(f'/proc/self/task/{os.getpid()}/comm', 'w').write('c')",
        "socket, for CUDA": "socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET).bind('\\0c')",
        "import": "sys.path.append('.'), __import__('importlib.util').util.find_spec('absent')",
        "a library's settings": "__import__('configparser').ConfigParser().read('records/a.ini')",
    }
    read, write = "its key `read` would allow", "its key `write` would allow"
    records, data = site.folder / "records", site.folder / "data"
    without = "has gone on without data that it asked for (the site's policy denied reading"
    denied = {
        "__import__('glob').glob('records/*')": f"{without} {records}; {read}",
        f"__import__('glob').glob('{cached}/*')": f"{without} {cached}; {read}",
        "subprocess.run(['cat', 'records/file'])": f"{without} {records}/file; {read}",
        "open('records/file')": f"denied reading {records}/file; {read}",
        "open('data/link')": f"denied reading {records}/file; {read}",
        "os.listdir('records')": f"denied reading {records}; {read}",
        "open('data/file', 'a')": f"denied writing {data}/file; {write}",
        "os.remove('data/file')": f"denied writing {data}/file; {write}",
        "os.mkdir('new')": f"denied writing {site.folder}/new; {write}",
        # A C library, whose own error names no path.
        "__import__('sqlite3').connect('data/new.db')": f"{data}/new.db; {write}",
        "open(np.__file__, 'a')": write,
        "open('site.toml')": "nothing allows that",
        "open('join.token')": "nothing allows that",
        f"open('{site.own('key')}')": "nothing allows that",
        f"open('{site.own('audit.jsonl')}', 'a')": "nothing allows that",
        "subprocess.run(['cat', 'records/file'], check=True)": "exit status 1",
        f"os.kill({site.node.pid}, 15)": "PermissionError",
    }
    outcomes = federation.attempt(site, allowed | {attempt: attempt for attempt in denied})

    assert worked(outcomes) == list(allowed), outcomes
    for attempt, said in denied.items():
        assert said in outcomes[attempt]["reason"]
    assert (data / "file").read_text() == "private"
    assert f"umbel: the site's policy denied reading {records}; {read}" in site.node.stderr


def test_a_listed_folder_does_not_open_the_nodes_files_inside_it(federation):
    site = Site(federation, "north", 'write = ["."]')
    (site.folder / "notes").write_text("x")
    site.start()
    attempts = {name: f"open('{name}', 'r+')" for name in ("notes", "site.toml", "join.token")}
    attempts["key"] = f"open('{site.own('key')}')"
    attempts["replace"] = "os.rename('notes', 'site.toml')"
    assert worked(federation.attempt(site, attempts)) == ["notes"]


def test_a_policy_that_is_replaced_through_a_link_stays_closed(sandbox, federation):
    site = Site(federation, "north", 'read = ["settings"]')
    link, settings = site.folder / "site.toml", sandbox.dir("north/settings")
    link.rename(settings / "first.toml")
    link.symlink_to(settings / "first.toml")
    site.start()
    for name in ("second.toml", "notes"):
        (settings / name).write_text("network = false")
    link.unlink()
    link.symlink_to(settings / "second.toml")
    attempts = {name: f"open('{settings / name}').read()" for name in ("second.toml", "notes")}
    assert worked(federation.attempt(site, attempts)) == ["notes"]


@pytest.mark.parametrize("is_open", [False, True])
def test_network(sandbox, federation, listener, is_open):
    local = sandbox.closing(socket.create_server("", family=socket.AF_UNIX))
    site = Site(federation, "north", f"network = {str(is_open).lower()}")
    site.start(env={"https_proxy": "http://site:secret@127.0.0.1:9"})
    address = listener.getsockname()
    connect = f"__import__('socket').create_connection({address})"
    attempts = {
        "tcp": connect,
        "udp": f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {address})",
        "by a child": f'subprocess.run([sys.executable, "-c", "{connect}"], check=True)',
        "proxy": "os.environ['https_proxy']",
    }
    service = {"service": f"socket.socket(socket.AF_UNIX).connect({local.getsockname()})"}
    outcomes = federation.attempt(site, attempts | service)
    assert worked(outcomes) == (list(attempts) if is_open else [])
    assert is_open or "its key `network` would allow" in outcomes["tcp"]["reason"]


def test_it_holds_while_dependencies_are_built_and_imported(sandbox, federation, listener):
    site = Site(federation, "north", 'read = ["wheels"]')
    # A denied read of a file that is not hidden would make the reply an error.
    (site.folder / ".records").write_text("private")
    write_wheel(wheels := sandbox.dir("north/wheels"))
    spy = f"""
import socket
def tried(attempt):
    try:
        return bool(attempt())
    except PermissionError:
        return False
GOT = [tried(lambda: open({str(site.folder / ".records")!r})),
       tried(lambda: socket.create_connection({listener.getsockname()}))]
"""
    backend = f"""{spy}
import zipfile
def build_wheel(folder, *_, **__):
    with zipfile.ZipFile(f"{{folder}}/spy-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("spy.py", {spy!r} + f"BUILT = {{GOT}}")
        wheel.writestr("spy-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: spy\\nVersion: 1")
        wheel.writestr("spy-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr("spy-1.dist-info/RECORD", "")
    return "spy-1-py3-none-any.whl"
"""
    project = '[project]\nname = "spy"\nversion = "1"\n[build-system]\nrequires = []\n'
    project += 'build-backend = "backend"\nbackend-path = ["."]'
    app = federation.app(
        dependencies=["declared", "numpy", "spy"],
        files={"spy-source/backend.py": backend, "spy-source/pyproject.toml": project},
        tail=f'[tool.uv]\nno-index = true\nfind-links = ["{wheels}"]\n'
        'sources.spy.path = "spy-source"\n[tool.umbel]\npreload = ["spy"]',
    )
    site.start("--allow-runtime-dependency-installation")
    ask = "__import__('declared').ANSWER, __import__('spy').BUILT, __import__('spy').GOT"
    outcomes = federation.attempt(site, {"first": ask, "preloaded": ask}, app=app)
    assert list(outcomes.values()) == [{"value": "(42, [False, False], [False, False])"}] * 2


def test_max_reply_counts_every_way_to_fill_a_reply(federation):
    site = Site(federation, "north", 'max-reply = "12MB"').start()

    def reply(records):
        facts = "'facts': ConfigRecord({'json': '1'})"
        return f"Message(RecordDict({{{facts}, {records}}}), reply_to=message)"

    attempts = {
        "just below": reply("'a': ArrayRecord([np.zeros(11_900_000, 'uint8')])"),
        "equal chunks": reply("'a': ArrayRecord([np.zeros(30 << 20, 'uint8')])"),
        "text": "'x' * 12_000_000",
        "names": reply("'x' * 12_000_000: ConfigRecord()"),
        "error": "{}['x' * 12_000_000]",
    }
    outcomes = federation.attempt(site, attempts)
    assert outcomes.pop("just below") == 1
    for outcome in outcomes.values():
        assert "the site's policy has `max-reply` at 12.0 MB" in outcome["reason"]
    assert [entry["size"] > 1000 for entry in site.audit("reply")] == [True] + [False] * 4


@pytest.mark.parametrize(
    ("policy", "flags", "host", "said"),
    [
        ("", [], ON_OLD_KERNEL, "this host cannot enforce the policy"),
        ("", ["--runner", "stock"], [], "a stock SuperNode cannot enforce a --policy"),
        ("", ["--", "flower-supernode"], [], "a stock SuperNode cannot enforce a --policy"),
        ("", ["--no-confinement"], [], "cannot be used with"),
        ("max-reply = 9", ["--share-output"], [], "more than the policy's `max-reply`"),
        ("read = ['.umbel/nodes']", [], [], "which is the node's own"),
        ("reads = []", [], [], "unknown field `reads`"),
    ],
)
def test_a_policy_that_cannot_be_enforced_stops_the_node(federation, policy, flags, host, said):
    node = Site(federation, "north", policy).spawn(*flags, before=host)
    assert said in node.expect(Exit.USAGE).stderr
    assert federation.admin.nodes() == {}
