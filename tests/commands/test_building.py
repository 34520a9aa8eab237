"""What goes into the FAB that nodes get."""

import hashlib
import io
import shutil
import zipfile

import pytest

from harness import RELEASES, SNIPPET, UMBEL, Flwr, Server, Umbel, report_in
from harness.wire import Refused, Wire, WireControl, fab_bytes
from storage.props import query, write_files

OLDEST, NEWEST = RELEASES
RUN = "12345678901234567890"


def copy_of_app(sandbox, name="app"):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(SNIPPET, sandbox.path / name, ignore=ignore)


def stored_files(server):
    server.stop()
    ((digest, content),) = query(server.dir, [], "SELECT hash, content FROM fabs")
    assert digest == hashlib.sha256(content).hexdigest()
    return files_of(content)


def files_of(fab):
    with zipfile.ZipFile(io.BytesIO(fab)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    return files | {".info/CONTENT": files[".info/CONTENT"].split()}


@pytest.mark.parametrize("state", [".umbel", "my-state"])
def test_flwr_run_sends_no_state_and_no_outputs_along(sandbox, state):
    app = copy_of_app(sandbox)
    write_files(app, {"conf.json": b"{}"})
    server = Server(sandbox, NEWEST)
    server.dir = app / state
    server.start()
    flwr, umbel = Flwr(sandbox, NEWEST, server.address), Umbel(sandbox, server.dir)
    write_files(app, {f"{state}/outputs/7/private.json": b"{}", f"{RUN}/pulled.json": b"{}"})

    code = "import snippet; report(files=os.listdir(Path(snippet.__file__).parents[1]))"
    run = flwr.submit(app, code=code)
    umbel.wait(run)
    installed = set(report_in(umbel.logs(run))["files"])
    assert installed & {"conf.json", state, RUN} == {"conf.json"}
    assert [name for name in stored_files(server) if name.endswith(".json")] == ["conf.json"]


def test_umbel_packs_what_flwr_build_does_less_its_own_files(sandbox, release):
    app, temporary = copy_of_app(sandbox), sandbox.dir("scratch")
    # Older releases match these against the whole path, in which a copy would have the first.
    (app / ".gitignore").write_text("scratch/\nshards/\n")
    write_files(app, {"shards/0.json": b"{}", "notes.md": b"kept", "images/0.png": b""})
    write_files(app, {"LICENSE": b"kept", "deep/er/conf.yaml": b"a: 1"})
    (app / "mia.toml").write_text('name = "mia"\napp = "."')
    project = (app / "pyproject.toml").read_text()
    excluding = 'publisher = "umbel"\nfab-exclude = ["mia.toml", ".gitignore"]'
    (app / "pyproject.toml").write_text(project.replace('publisher = "umbel"', excluding))
    expected = files_of(Flwr(sandbox, release, "unused:1").build(app).read_bytes())
    expected.pop("mia.toml", None)
    expected[".info/CONTENT"] = [e for e in expected[".info/CONTENT"] if b"mia.toml" not in e]

    # Past flwr's limits of size and depth, and in a folder whose name `flwr build` refuses.
    write_files(app / ".umbel", {"big.md": bytes(11 << 20), f"{'deep/' * 12}a.py": b""})
    app = app.rename(app.with_name("my_app"))
    server = Server(sandbox, None, "--isolation", "process").start()
    command = [UMBEL, "run", app, "--dir", server.dir]
    sandbox.run("umbel", command, release=release, env={"TMPDIR": str(temporary)}).expect(0)
    assert stored_files(server) == expected
    assert "snippet/apps.py" in expected
    assert not list(temporary.iterdir()) + list(sandbox.path.glob("*.fab"))


def test_a_deeply_nested_pyproject_is_refused(sandbox):
    server = Server(sandbox, None).start()
    control = WireControl(Wire(sandbox, NEWEST, server.address))
    nested = f"{{{'.'.join('a' * 50)} = " * 50 + "1" + "}" * 50
    project = (SNIPPET / "pyproject.toml").read_text() + f"deep = {nested}\n"
    with pytest.raises(Refused, match="nested more than 32 levels"):
        control.start_run(fab_bytes({"pyproject.toml": project}))
    assert control.runs() == {}

    (sandbox.path / "mia.toml").write_text(f'name = "mia"\napp = "."\nconfig.deep = {nested}')
    refusal = Umbel(sandbox, server.dir).call("campaign", "run", "mia.toml").expect(2).stderr
    assert "mia.toml, line 3" in refusal
    assert "nested more than 32 levels" in refusal


def test_a_server_app_finds_its_app_installed_whole(sandbox, release):
    """flwr's own installation is not atomic, and runs that start together would race in it."""
    server = Server(sandbox, release).start()
    umbel = Umbel(sandbox, server.dir, release)
    run = umbel.json("run", SNIPPET, "--wait", "--run-config", 'code="report(ran=True)"')["id"]
    assert report_in(umbel.logs(run)) == {"ran": True}
    assert "Successfully installed" not in umbel.logs(run)
    assert len(list(sandbox.path.glob("homes/server/apps/*"))) == 1
