"""What a campaign's ServerApps write by relative paths is kept with each run."""

import json
import os
import shutil
import subprocess
from textwrap import dedent

import pytest

from harness import RELEASES, SNIPPET, UMBEL, Exit, Server, Umbel, report_in, wait_until
from storage.props import pulled, write_files

OLDEST, NEWEST = RELEASES
LARGE = bytes(2 << 20)


class Folder:
    """The app's folder, in which the server works and keeps its state."""

    def __init__(self, sandbox, files, env=None, inside="server-cwd"):
        self.sandbox = sandbox
        self.server = Server(sandbox, NEWEST, env=env)
        self.server.cwd = sandbox.dir(inside)
        self.path, self.server.dir = self.server.cwd, self.server.cwd / ".umbel"
        self.app = self.path
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(SNIPPET, self.path, ignore=ignore, dirs_exist_ok=True)
        write_files(self.path, files)
        self.server.start()
        self.umbel = Umbel(sandbox, self.server.dir, NEWEST)

    def move_app(self, to):
        for name in ("pyproject.toml", "snippet"):
            (self.path / name).rename(to / name)
        self.app = to
        return to

    def start(self, code, seeds, policy="", *flags):
        config = f"config.code = {json.dumps(dedent(code))}\nsweep.seed = {seeds}"
        file = self.path / "mia.toml"
        file.write_text(f'name = "mia"\napp = "{self.app}"\n{config}\n[policy]\n{policy}')
        return self.umbel.start("campaign", "run", file, *flags)

    def rows(self):
        return self.umbel.json("campaign", "results", "mia")

    def outputs(self):
        return [pulled(self.sandbox, self.umbel, row["run"]) for row in self.rows()]

    def facts(self):
        """What shows any change to a real file, but for the campaign's own."""
        files = self.own_files()
        return {it: (files[it], it.stat().st_ctime_ns) for it in files if it.name != "mia.toml"}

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
        size, names = len(open("set.bin").read()), os.listdir()
        shards = [name for _, _, names in os.walk("shards") for name in names]
        report(is_real=Path("set.bin").samefile("{folder.path}/set.bin"), size=size, names=names)
        assert len(shards) == 9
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
        assert (report["is_real"], report["size"]) == (True, len(LARGE))
        assert (".umbel" in report["names"], row["details"]) == (False, "")
    wait_until(
        lambda: not list(folder.server.dir.glob("umbel.lineages/*/work")), "the mirrors to go"
    )


def test_a_run_removes_a_tree_of_many_folders_from_its_mirror(sandbox):
    folder = Folder(sandbox, {f"splits/{a}/{b}/x": b"x" for a in range(4) for b in range(3)})
    real = folder.facts()
    code = "import shutil; shutil.rmtree('splits'); assert not Path('splits').exists()"
    folder.start(code, [1]).expect(0)
    assert folder.facts() == real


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


WRITES = """
    import ctypes, shutil, subprocess
    from concurrent.futures import ThreadPoolExecutor
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(libc.fopen(b"in/deep/fopen", b"a"))
    libc.fputs(b"+", stream), libc.fclose(stream)
    os.truncate("in/truncated", 1)
    os.chmod("mode", 0o600), os.utime("time", (1, 1))
    os.rename("renamed", "new-name"), os.rename("moved", "new-place")
    os.unlink("gone/file"), shutil.rmtree("tree")
    Path("resolved/file").resolve().write_text("+")
    os.symlink("aliased", "alias"), open("alias", "a").write("+")
    os.link("linked", "hard"), open("hard", "a").write("+")
    open("latest/file", "a").write("+"), open("outside", "a").write("+")
    open("opened", "r+").close()
    os.close(os.open("file", os.O_WRONLY | os.O_TRUNC, dir_fd=os.open("at", os.O_RDONLY)))
    subprocess.run("cd shell; echo >> file; sed -i s/l/+/ edited; rm -r x", shell=True, env={})
    assert os.path.exists("up/../new-name") and open("up/../new-name").read() == "old"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: open("busy/a/b/log", "a").write("+"), range(8)))
"""


def test_no_way_of_writing_reaches_the_real_folder(sandbox):
    names = """in/deep/fopen in/truncated mode time renamed moved/a/file gone/file tree/a/b/file
        resolved/file aliased linked run-1/file opened at/file shell/file shell/edited shell/x/y
        up/file busy/a/b/log"""
    folder = Folder(sandbox, dict.fromkeys(names.split(), b"old"))
    (outside := sandbox.path / "outside").write_text("old")
    (folder.path / "outside").symlink_to(outside)
    (folder.path / "latest").symlink_to("run-1")
    before = folder.facts()
    folder.start(WRITES, [1, 2]).expect(0)
    assert folder.facts() == before
    appended = ["in/deep/fopen", "aliased", "linked", "hard", "run-1/file", "outside"]
    expected = dict.fromkeys(appended, b"old+") | {
        "in/truncated": b"o",
        "time": b"old",
        "new-name": b"old",
        "new-place/a/file": b"old",
        "resolved/file": b"+",
        "at/file": b"",
        "shell/file": b"old\n",
        "shell/edited": b"o+d",
        "busy/a/b/log": b"old" + b"+" * 8,
    }
    assert folder.outputs() == [expected] * 2


WAYS_OUT = """
    import subprocess, tempfile
    def add(path):
        with open(path, "a") as file:
            file.write("+")
    add("data/../a"), add("data/deep/../../a"), add(Path("data").resolve().parent / "b")
    os.chdir("data/deep"), add("../../c"), add(Path.cwd().parents[1] / "c")
    os.close(tempfile.mkstemp(dir="../..")[0]), os.chdir(".."), add("own"), os.chdir(".."), add("c")
    subprocess.run("cd -P data; echo >> ../d; cd -P ..; echo >> d", shell=True, env={})
    with open("mode") as file:
        os.fchmod(file.fileno(), 0o600), os.utime(file.fileno(), (1, 1))
    assert os.stat("mode").st_mtime == 1 and open("data/../a").read() == "old++"
    assert open("pyproject.toml").read().endswith("# A comment\\n")
    subprocess.run(["./static"], check=True)
"""
STATIC = '#include <stdio.h>\nint main(void) { return fputs("+", fopen("e", "a")) < 0; }'


def test_no_write_leaves_the_mirror_by_a_shared_folder_a_descriptor_or_a_static_program(sandbox):
    folder = Folder(sandbox, dict.fromkeys([*"abcde", "mode", "data/deep/x"], b"old"))
    with (folder.path / "pyproject.toml").open("a") as project:
        project.write("# A comment\n")
    compiler = ["cc", "-static", "-o", folder.path / "static", "-xc", "-"]
    subprocess.run(compiler, input=STATIC.encode(), check=True)

    def facts():
        return {it.name: it.stat().st_ctime_ns for it in folder.own_files() if it.stem != "mia"}

    before = facts()
    folder.start(WAYS_OUT, [1]).expect(0)
    after = facts()
    assert after.pop("own")
    assert after == before
    (outputs,) = folder.outputs()
    written = [outputs[name] for name in "abcde"]
    assert written == [b"old++", b"old+", b"old+++", b"old\n\n", b"old+"]

    with (folder.path / "huge").open("wb") as sparse:
        sparse.truncate(1 << 30)
    folder.start(WAYS_OUT, [2]).expect(Exit.FAILED)
    assert "refusing to start ./static" in folder.umbel.logs(folder.rows()[-1]["run"])
    assert (folder.path / "e").read_text() == "old"


REOPENS = """
    import ctypes, socket, subprocess
    libc = ctypes.CDLL(None)
    libc.opendir.restype = libc.fopen.restype = libc.freopen.restype = ctypes.c_void_p
    for name, way in (("proc", "/proc/self/fd"), ("dev", "/dev/fd")):
        with open(name) as reading, open(f"{way}/{reading.fileno()}", "a") as writing:
            writing.write("+")
    subprocess.run("echo >> /dev/stdin", shell=True, stdin=open("stdin"), check=True)
    stream = ctypes.c_void_p(libc.freopen(None, b"a", ctypes.c_void_p(libc.fopen(b"stream", b"r"))))
    libc.fputs(b"+", stream), libc.fclose(stream)
    listed = libc.dirfd(ctypes.c_void_p(libc.opendir(b"listed")))
    os.write(os.open("file", os.O_WRONLY | os.O_APPEND, dir_fd=listed), b"+")
    socket.socket(socket.AF_UNIX).bind("bound/socket"), os.mknod("made/file")

    with open("theirs") as file:
        assert os.system(f"echo >> /proc/{os.getpid()}/fd/{file.fileno()}")
    with open("removed") as file:
        os.unlink("removed")
        assert libc.open(f"/dev/fd/{file.fileno()}".encode(), os.O_WRONLY | os.O_TRUNC) < 0
    memory = os.memfd_create("memory")
    Path(f"/proc/self/fd/{memory}").write_text("+")
    assert os.read(memory, 9) == b"+"
"""


def test_no_write_reaches_a_real_file_or_folder_that_was_opened_for_reading(sandbox):
    written = ["proc", "dev", "stream", "listed/file"]
    names = [*written, "stdin", "theirs", "removed", "bound/x", "made/x"]
    folder = Folder(sandbox, dict.fromkeys(names, b"old"))
    before = folder.facts()
    folder.start(REOPENS, [1]).expect(0)
    assert folder.facts() == before
    assert not (folder.path / "bound/socket").exists()
    expected = dict.fromkeys(written, b"old+") | {"stdin": b"old\n", "made/file": b""}
    assert folder.outputs() == [expected]
    assert folder.umbel.logs(folder.rows()[0]["run"]).count("which has your real file open") == 2


APPENDER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int main(int count, char **words) {
    char *path = count > 1 ? words[1] : getenv("OUT");
    return fputs("+", fopen(strchr(path, '=') ? strchr(path, '=') + 1 : path, "a")) < 0;
}
"""


def folder_with_appender(sandbox, names):
    """Its own files are all that lies above it, so that those can be copied."""
    folder = Folder(sandbox, dict.fromkeys(names, b"old"), inside="top/parent/work")
    compiler = ["cc", "-static", "-o", folder.path / "add", "-xc", "-"]
    subprocess.run(compiler, input=APPENDER.encode(), check=True)
    return folder


# The first program that starts gets the whole mirror copied, so each way needs a run of its own.
STARTS = """
    import ctypes, subprocess
    libc = ctypes.CDLL(None)

    def forked(start):
        if not os.fork():
            start(), os._exit(1)
        os.wait()

    def spawn_in(folder, *words):
        actions, child = ctypes.create_string_buffer(256), ctypes.c_int()
        libc.posix_spawn_file_actions_init(actions)
        libc.posix_spawn_file_actions_addchdir_np(actions, folder)
        words = (ctypes.c_char_p * 3)(*words)
        libc.posix_spawn(ctypes.byref(child), words[0], actions, None, words, None), os.wait()

    def without_variables(start):
        kept = dict(os.environ)
        os.environ.clear(), start(), os.environ.update(kept)

    libc.popen.restype = ctypes.c_void_p
    WAYS[seed]()
"""
WAYS_TO_START = [
    'forked(lambda: libc.execl(b"./add", b"add", b"in/file", None))',
    'forked(lambda: libc.execlp(b"./add", b"add", b"in/file", None))',
    'forked(lambda: libc.execle(b"./add", b"add", None, (ctypes.c_char_p * 2)(b"OUT=in/file")))',
    'forked(lambda: os.execve(os.open("add", os.O_RDONLY), ["add", "in/file"], {}))',
    'spawn_in(b"in", b"../add", b"file")',
    'without_variables(lambda: os.system("./add in/file"))',
    'without_variables(lambda: libc.pclose(ctypes.c_void_p(libc.popen(b"./add in/file", b"r"))))',
    'os.system("env -i ./add in/file")',
]
WAYS_UP = [
    'subprocess.run(["./add", Path.cwd().parent / "up"])',
    'subprocess.run(["./add"], env={"OUT": "../up"})',
    'os.system("cd ..; work/add up")',
]


def test_a_static_program_writes_to_the_mirror_however_it_is_started(sandbox):
    folder = folder_with_appender(sandbox, ["in/file", "../up"])
    ways = [*WAYS_TO_START, *WAYS_UP]
    code = STARTS.replace("WAYS", f"[{', '.join(f'lambda: {way}' for way in ways)}]")
    folder.start(code, list(range(len(ways)))).expect(0)
    expected = [{"in/file": b"old+"}] * len(WAYS_TO_START) + [{"_up/up": b"old+"}] * len(WAYS_UP)
    assert folder.outputs() == expected
    assert [(folder.path / name).read_text() for name in ("in/file", "../up")] == ["old"] * 2


def test_a_static_program_is_refused_a_path_that_leaves_a_shared_folder(sandbox):
    folder = folder_with_appender(sandbox, ["file", "data/deep/x"])
    ways = ["./add data/../file", "./add --out=data/deep/../../file", "OUT=data/../file ./add"]
    ways += ["cd data; ../add ../file"]
    code = f"assert all(map(os.system, {ways})) and not os.system('./add data/deep/../new')"
    folder.start(code, [1]).expect(0)
    log = folder.umbel.logs(folder.rows()[0]["run"])
    assert log.count("../file would lead it from a shared folder to your real files") == len(ways)
    assert [(folder.path / name).read_text() for name in ("file", "data/new")] == ["old", "+"]


def test_a_crowded_parent_looks_the_same_and_costs_only_what_is_asked_for(sandbox):
    there = ["../read", "../in/file", "../gone", "../sets/a", "../libs/kept"]
    folder = Folder(sandbox, dict.fromkeys(there, b"old"), inside="parent/work")
    for number in range(10_000):
        os.link(folder.path / "../read", folder.path / f"../{number}")
    code = """
        import ctypes
        assert Path("../read").read_text() == Path("../libs/kept").read_text() == "old"
        assert not os.path.exists("../missing") and not os.system("test -r ../7")
        open(Path.cwd().parent / "in/file", "a").write("+"), Path("../new").write_text("+")
        # The C library lists a folder here without Umbel's library seeing it.
        assert 0 < ctypes.CDLL(None).scandir(b"..", (ctypes.c_void_p * 1)(), None, None) < 20
        if seed == 1:
            os.unlink("../gone")
            assert not os.path.exists("../gone")
        assert len(os.listdir("..")) == 10_005 + seed
    """
    (folder.path / "../libs/cache").mkdir()
    policy = 'shared = ["../sets", "../libs/cache"]'
    folder.start(code, [1, 2], policy).expect(0)
    assert folder.outputs() == [{"_up/in/file": b"old+", "_up/new": b"+"}] * 2
    assert [(folder.path / name).read_text() for name in there] == ["old"] * len(there)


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
