"""What a campaign's ServerApps write by relative paths is kept with each run."""

import json
import shutil
from textwrap import dedent

import pytest

from harness import RELEASES, SNIPPET, UMBEL, Exit, Server, Umbel, report_in, wait_until
from storage.props import pulled, write_files

OLDEST, NEWEST = RELEASES
LARGE = bytes(2 << 20)


class Folder:
    """The app's folder, in which the server works and keeps its state."""

    def __init__(self, sandbox, files):
        self.sandbox = sandbox
        self.server = Server(sandbox, NEWEST)
        self.path, self.server.dir = self.server.cwd, self.server.cwd / ".umbel"
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(SNIPPET, self.path, ignore=ignore, dirs_exist_ok=True)
        write_files(self.path, files)
        self.server.start()
        self.umbel = Umbel(sandbox, self.server.dir, NEWEST)

    def start(self, code, seeds, policy=""):
        config = f"config.code = {json.dumps(dedent(code))}\nsweep.seed = {seeds}"
        file = self.path / "mia.toml"
        file.write_text(f'name = "mia"\napp = "."\n{config}\n[policy]\n{policy}')
        return self.umbel.start("campaign", "run", file)

    def rows(self):
        return self.umbel.json("campaign", "results", "mia")

    def outputs(self):
        return [pulled(self.sandbox, self.umbel, row["run"]) for row in self.rows()]

    def own_files(self):
        tops = [top for top in self.path.iterdir() if top.name != ".umbel"]
        paths = [path for top in tops for path in (top, *top.rglob("*"))]
        return {
            path: path.read_bytes() for path in paths if path.is_file() and path.suffix != ".pyc"
        }


def test_runs_side_by_side_keep_what_each_wrote_and_read_what_is_there(sandbox):
    shards = {f"shards/{n}.bin": bytes(500_000) for n in range(9)}
    there = {"conf.yaml": b"lr: 1", "results/old.csv": b"old\n", "final_model.pt": LARGE}
    folder = Folder(sandbox, there | shards | {"set.bin": LARGE})
    meeting = sandbox.dir("meeting")
    code = f"""
        Path("{meeting}", str(seed)).touch()
        wait_for(Path("{meeting}", str(3 - seed)))
        Path("final_model.pt").write_text(open("conf.yaml").read() + str(seed))
        Path("results/metrics.json").write_text(str(seed))
        open("results/old.csv", "a").write(str(seed))
        Path("../above").write_text(str(seed))
        Path(os.environ["UMBEL_RUN_DIR"], "twice").write_text("given")
        Path("twice").write_text("relative")
        linked = [name for name in ("set.bin", "shards/0.bin") if Path(name).is_symlink()]
        report(linked=linked, size=len(open("set.bin").read()), names=os.listdir())
    """
    driver = folder.start(code, [1, 2], "concurrency = 2")
    before = folder.own_files()
    driver.expect(0)

    for seed, outputs in zip((b"1", b"2"), folder.outputs(), strict=True):
        assert outputs == {
            "final_model.pt": b"lr: 1" + seed,
            "results/metrics.json": seed,
            "results/old.csv": b"old\n" + seed,
            "_up/above": seed,
            "twice": b"given",
            "_cwd/twice": b"relative",
        }
    assert folder.own_files() == before
    for row in folder.rows():
        report = report_in(folder.umbel.logs(row["run"]))
        assert (report["linked"], report["size"]) == (["set.bin", "shards/0.bin"], len(LARGE))
        assert (".umbel" in report["names"], row["details"]) == (False, "")
    wait_until(lambda: not list(folder.server.dir.glob("runs/*/work")), "the mirrors to go")


def test_a_download_is_shared_and_is_no_change_of_the_app(sandbox):
    folder = Folder(sandbox, {})
    code = """
        if not os.path.exists("data"):
            os.mkdir("data")
            Path("data/labels.json").write_text(str(seed))
        Path("seen").write_text(open("data/labels.json").read())
    """
    folder.start(code, [1, 2]).expect(0)
    assert folder.outputs() == [{"seen": b"1"}] * 2
    assert "data/labels.json" in folder.umbel.logs(folder.rows()[0]["run"])
    wait_until(lambda: not any((folder.server.dir / "apps").iterdir()), "the apps to have gone")

    folder.start(code, [1, 2]).expect(0)
    (folder.path / "data/labels.json").write_text("edited")
    assert "in data/labels.json. " in folder.start(code, [1, 2]).expect(Exit.USAGE).stderr


def test_a_write_that_reaches_the_real_file_is_told_and_kept(sandbox):
    many = {f"many/{n}": b"" for n in range(1001)}
    folder = Folder(sandbox, many | {"out.bin": LARGE})
    code = 'Path("out.bin").write_text(str(seed)); Path("many/new").write_text(str(seed))'
    driver = folder.start(code, [1, 2]).expect(0)
    assert folder.outputs() == [{"out.bin": seed, "many/new": seed} for seed in (b"1", b"2")]
    warning = f"many/new, out.bin changed in {folder.path} itself"
    assert warning in driver.stderr
    first = folder.rows()[0]
    assert warning in first["details"]
    assert warning in folder.umbel.runs()[first["run"]]["details"]


def test_a_failed_run_keeps_its_files_too_and_chdir_keeps_its_meaning(sandbox):
    folder = Folder(sandbox, {})
    code = 'Path("partial.json").write_text("1"); report(cwd=os.getcwd()); assert seed > 1'
    folder.start(code, [1]).expect(Exit.FAILED)
    assert folder.outputs() == [{"partial.json": b"1"}]

    folder.start(code, [2], "chdir = false").expect(0)
    assert report_in(folder.umbel.logs(folder.rows()[1]["run"]))["cwd"] == str(folder.path)
    wait_until(lambda: not any((folder.server.dir / "apps").iterdir()), "the apps to have gone")
    folder.start(code, [2], "chdir = false").expect(0)


@pytest.mark.parametrize("path", ["/data", "a/../b", "..", "../../../data"])
def test_shared_takes_only_paths_that_a_mirror_has(sandbox, path):
    (sandbox.path / "mia.toml").write_text(f'name = "mia"\napp = "."\npolicy.shared = ["{path}"]')
    refusal = sandbox.run("umbel", [UMBEL, "campaign", "run", "mia.toml"]).expect(Exit.USAGE)
    assert "mia.toml, line 3" in refusal.stderr
    assert "takes relative paths" in refusal.stderr
