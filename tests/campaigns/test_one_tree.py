"""A run's code executes from a tree of its own, and its paths are the same in all attempts."""

import json

import pytest

from campaigns.test_working_folder import NEWEST, Folder
from harness import SNIPPET, Exit, Server, Umbel, report_in, start_node, wait_until, write_app
from storage.props import pulled, write_files

# As setuptools writes one for a package that is not where its name says.
FINDER = """
import importlib.util, sys

class Finder:
    def find_spec(self, name, path=None, target=None):
        if name == "mapped":
            return importlib.util.spec_from_file_location(name, "{}/other/other_name.py")

sys.meta_path.append(Finder())
"""


def test_every_way_to_the_code_leads_to_the_stored_files_in_the_working_directory(sandbox):
    site, app = sandbox.dir("site"), Server(sandbox, NEWEST).cwd
    (site / "sitecustomize.py").write_text(FINDER.format(app))
    files = {"src/helper.py": b"STEP = 1", "other/other_name.py": b"STEP = 1", "set.bin": b"data"}
    folder = Folder(sandbox, files, env={"PYTHONPATH": f"{app}/src:{site}"})
    code = """
        import subprocess, sys, helper, mapped, snippet
        tops = {Path(each.__file__).resolve().parents[1] for each in (helper, mapped, snippet)}
        assert tops == {Path.cwd()}, tops
        child = subprocess.check_output([sys.executable, "-c", "import helper; print(helper.STEP)"])
        data = Path(helper.__file__, "../../set.bin").resolve().read_text()
        seen = f"{helper.STEP}{mapped.STEP}{int(child)}{data}"
        Path(helper.__file__).with_name("seen").write_text(seen)
    """
    folder.start(code, [1]).expect(0)
    write_files(folder.path, {"src/helper.py": b"STEP = 2", "other/other_name.py": b"STEP = 2"})
    folder.start(code, [1, 2], "", "--changed-app", "keep").expect(0)
    assert folder.outputs() == [{"src/seen": b"111data"}] * 2


@pytest.mark.parametrize("policy", ["", "chdir = true", "chdir = false"])
def test_an_app_far_from_the_working_directory_has_its_own_tree_too(sandbox, policy):
    folder = Folder(sandbox, {})
    app = folder.move_app(sandbox.dir("a/b/c/app"))
    write_files(app, {"count.bin": b"1"})
    code = """
        import snippet
        count = Path(snippet.__file__).parents[1] / "count.bin"
        count.write_text(count.read_text() + "1")
    """
    folder.start(code, [1, 2], policy).expect(0)
    assert [list(outputs.values()) for outputs in folder.outputs()] == [[b"11"]] * 2
    assert (app / "count.bin").read_text() == "1"


def test_each_run_on_a_standing_node_has_its_own_copy_and_hears_what_is_not_packed(sandbox):
    server = Server(sandbox, NEWEST).start()
    umbel = Umbel(sandbox, server.dir, NEWEST)
    start_node(sandbox, NEWEST, server.address, 0, 1)
    umbel.wait_for_ready_nodes(1)
    client = """
        from pathlib import Path

        @client.query()
        def query(message, context):
            with Path(__file__).with_name("calls").open("a") as calls:
                calls.write("x")
            Path(__file__).with_name(f"unpacked-{Path(calls.name).read_text()}").read_bytes()
    """
    main = """
        @server.main()
        def main(grid, context):
            for _ in range(2):
                (node,) = grid.get_node_ids()
                (reply,) = grid.send_and_receive([Message(RecordDict(), node, "query")])
                print(reply.error.reason.splitlines()[0])
    """
    fab = write_app(sandbox, client, main)
    for _ in range(2):
        run = umbel.json("run", fab)["id"]
        umbel.call("wait", run)
        for name in ("unpacked-x", "unpacked-xx"):
            assert f"{name}''> (the file was not packed into the app's FAB" in umbel.logs(run)
    assert len(list(sandbox.path.rglob("*.app/written/calls"))) == 2


def test_a_plain_run_keeps_what_it_writes_beside_its_code(sandbox):
    server = Server(sandbox, NEWEST).start()
    umbel = Umbel(sandbox, server.dir, NEWEST)
    code = "import snippet; p = Path(snippet.__file__); open(p.with_name('log'), 'a').write('x')"
    config = f"code={json.dumps(code + '; open(p.with_name(str(1)))')}"
    for _ in range(2):
        run = umbel.json("run", SNIPPET, "--run-config", config)["id"]
        umbel.call("wait", run).expect(Exit.FAILED)
        assert "was not packed" in umbel.runs()[run]["details"]
        wait_until(lambda: not any((server.dir / "apps").iterdir()), "the app to have gone")
        assert pulled(sandbox, umbel, run) == {"_app/snippet/log": b"x"}


def test_all_attempts_see_the_same_paths_and_keep_their_own_outputs(sandbox):
    folder = Folder(sandbox, {})
    code = """
        import snippet
        attempt, outputs = os.environ["UMBEL_ATTEMPT"], os.environ["UMBEL_RUN_DIR"]
        report(paths=[os.getcwd(), outputs, snippet.__file__])
        Path(outputs, "attempt").write_text(attempt)
        if attempt == "1":
            os.kill(os.getpid(), 9)
    """
    folder.start(code, [1]).expect(0)
    runs = list(folder.umbel.runs())
    first, second = (report_in(folder.umbel.logs(run))["paths"] for run in runs)
    assert first == second
    kept = [(folder.server.dir / "outputs" / run / "attempt").read_text() for run in runs]
    assert sorted(kept) == ["1", "2"]
