"""A fingerprint covers what the runs have used: no more, and no less."""

import contextlib
import shutil
import sqlite3
import subprocess
from textwrap import dedent, indent

import pytest

from campaigns.lab import Lab
from harness import RELEASES, UMBEL, Exit, Server

OLD = RELEASES[0]
REQUEUED = {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"}
# The ServerApp waits at the desk before its round, and prints what both sides have found.
APP = """
import os, time
from pathlib import Path

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()

def on_client(config):
{client}

def on_server(config):
{server}

@client.train()
def train(message, context):
    found = ConfigRecord(dict(found=str(on_client(context.run_config))))
    return Message(RecordDict(dict(own=found)), reply_to=message)

def ask(grid):
    (reply,) = grid.send_and_receive([Message(RecordDict(), *grid.get_node_ids(), "train")])
    return reply.content["own"]["found"]

@server.main()
def main(grid, context):
    seed, desk = context.run_config["seed"], Path(context.run_config["desk"])
    found = [str(on_server(context.run_config)), ask(grid)]
    (desk / f"reached-{{seed}}").write_text(str(os.getpid()))
    while (desk / f"hold-{{seed}}").exists():
        time.sleep(0.05)
    print("found", *found, ask(grid), "in all")
"""


class Project(Lab):
    """An app on a release that packs no YAML, and a library of the user's beside its folder."""

    def __init__(self, sandbox, server="return 0", client="return 0", campaign="", release=OLD):
        super().__init__(sandbox, release)
        bodies = {"server": server, "client": client}
        bodies = {side: indent(dedent(body), "    ") for side, body in bodies.items()}
        self.put("swept/apps.py", APP.format(**bodies))
        self.library = sandbox.dir("library")
        self.env = {"PYTHONPATH": str(self.library)}
        self.write(campaign)

    def put(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def begin(self, seeds, *words, name="mia", env=None):
        words = ["campaign", "run", f"{name}.toml", f"seed={seeds}", "--local", 1, *words]
        return self.start(*words, env=self.env | (env or {}))

    def found(self, number):
        log = self.campaign("logs", number).expect(0).stdout
        return log.partition("found ")[2].partition(" in all")[0]

    def pooled(self):
        done = self.campaign("results", "--over=seed", "--format=json").expect(0)
        return [row["n"] for row in done.json()], done.stderr

    def code(self, number):
        folder = self.sandbox.path / f"code-{number}"
        run = self.results()[number - 1]["run"]
        self.start("pull", run, "--code", "--to", folder).expect(0)
        return folder


@pytest.mark.parametrize("nodes", ["", "[simulation]"], ids=["real", "virtual"])
def test_a_library_counts_and_is_stored_and_a_requeued_job_goes_on_with_it(sandbox, nodes):
    lab = Project(
        sandbox,
        server="import theirs; return theirs.X",
        client="import ours.model; return ours.model.X + open(ours.__path__[0] + '/x.txt').read()",
        campaign=nodes,
    )
    files = {"theirs.py": "X = 'a'", "ours/__init__.py": "", "ours/model.py": "X = 'b'"}
    for name, text in (files | {"ours/x.txt": "c", "ours/unused.py": ""}).items():
        lab.put(lab.library / name, text)
    lab.begin("1").expect(0)

    lab.put(lab.library / "theirs.py", "X = 'edited'")
    lab.put(lab.library / "ours/model.py", "X = 'edited'")
    lab.put(lab.library / "ours/unused.py", "X = 'edited'")
    refusal = lab.begin("1,2").expect(Exit.USAGE).stderr
    assert f"in {lab.library}/ours/model.py, {lab.library}/theirs.py. " in refusal

    (lab.library / "theirs.py").unlink()
    lab.begin("1,2", env=REQUEUED).expect(0)
    assert lab.found(2) == "a bc bc"
    assert lab.pooled() == ([2], "")
    stored = lab.code(2) / "used/_root" / lab.library.relative_to("/")
    texts = {str(it.relative_to(stored)): it.read_text() for it in stored.rglob("*.*")}
    assert texts == files | {"ours/x.txt": "c"}


def test_another_library_gives_another_fingerprint_in_one_campaign_and_in_two(sandbox):
    lab = Project(sandbox, client="import ours; return ours.X")
    lab.put(lab.library / "ours.py", "X = 1")
    lab.begin("1").expect(0)
    lab.put(lab.library / "ours.py", "X = 20")
    lab.write("", name="other")
    lab.begin("1", name="other").expect(0)
    assert lab.results()[0]["fingerprint"] != lab.results("other")[0]["fingerprint"]

    lab.begin("1,2", "--changed-app=mix").expect(0)
    counts, warning = lab.pooled()
    assert (counts, lab.found(2)) == ([1, 1], "0 20 20")
    assert f"They differ in {lab.library}/ours.py;" in warning
    assert lab.results()[1]["fingerprint"] == lab.results("other")[0]["fingerprint"]


def test_only_used_files_count_whatever_their_names(sandbox):
    lab = Project(sandbox, client="return open(config['note']).read()")
    for name in ("outputs/first.params", "unused.yaml", "plot.py"):
        lab.put(name, "1")
    lab.hold(1)
    driver = lab.begin("1", "note=outputs/first.params")
    driver.wait_for(lambda: lab.reached(1), "the run")
    # A person prepares the next experiment.
    lab.put("second.yaml", "2")
    lab.let_go(1)
    driver.expect(0)

    for name in ("unused.yaml", "plot.py", "swept/new.py"):
        lab.put(name, "3")
    lab.begin("1", "note=second.yaml").expect(0)
    assert len({row["fingerprint"] for row in lab.results()}) == 1
    assert (lab.code(2) / "app/second.yaml").read_text() == "2"
    assert not (lab.code(1) / "app/second.yaml").exists()

    lab.put("second.yaml", "4")
    (lab.path / "outputs/first.params").unlink()
    refusal = lab.begin("1,2", "note=second.yaml").expect(Exit.USAGE).stderr
    assert "in outputs/first.params, second.yaml. " in refusal


def test_a_run_that_meets_two_versions_of_a_file_is_pooled_with_no_other(sandbox):
    # A module is replaced by its stored copy wherever it lies, and this file only in a mirror.
    rate = sandbox.path / "lab/rate"
    lab = Project(sandbox, client=f"import ours; return ours.X + open('{rate}').read()")
    lab.put(lab.library / "ours.py", "X = 'a'")
    lab.put("rate", "1")
    lab.hold(2)
    driver = lab.begin("1,2,3")
    driver.wait_for(lambda: lab.reached(2), "the second run")
    lab.put(lab.library / "ours.py", "X = 'edited'")
    lab.put("rate", "20")
    lab.let_go(2)
    driver.expect(0)

    assert [lab.found(number) for number in (1, 2, 3)] == ["0 a1 a1", "0 a1 a20", "0 a20 a20"]
    assert lab.pooled()[0] == [1, 1, 1]
    _, second, third = lab.results()
    assert "rate changed while the run was using it" in second["details"]
    assert third["details"].endswith("it used another version of rate")


def put_database(path, value, padding=0):
    path.parent.mkdir(exist_ok=True)
    with contextlib.closing(sqlite3.connect(path.with_name("draft"))) as database:
        database.execute(f"CREATE TABLE t AS SELECT {value} AS x, zeroblob({padding})")
    path.with_name("draft").replace(path)


SELECT = "import sqlite3; return sqlite3.connect({}).execute('SELECT x FROM t').fetchone()[0]"


@pytest.mark.parametrize(
    ("name", "padding"), [("splits.db", 2 << 20), ("data/splits.db", 0), ("data/large.db", 2 << 20)]
)
def test_a_file_that_a_c_library_reads_parts_the_runs_when_it_is_replaced(sandbox, name, padding):
    lab = Project(sandbox, client=SELECT.format(repr(name)))
    put_database(lab.path / name, 1, padding)
    lab.begin("1,2").expect(0)
    put_database(lab.path / name, 2, padding)
    lab.begin("1,2,3", "--changed-app=mix").expect(0)
    counts, warning = lab.pooled()
    assert (counts, lab.found(3)) == ([2, 1], "0 2 2")
    assert f"They differ in {name};" in warning


def test_a_small_database_is_stored_and_one_that_the_run_makes_does_not_count(sandbox):
    server = """
        import sqlite3
        with sqlite3.connect("splits.db") as given, sqlite3.connect("own.db") as own:
            given.execute(f"INSERT INTO t VALUES ({config['seed']}, 0)")
            own.execute(f"CREATE TABLE t AS SELECT {config['seed']} AS x")
        return given.execute("SELECT x FROM t").fetchone()[0]
    """
    lab = Project(sandbox, server, SELECT.format("'own.db'"))
    put_database(lab.path / "splits.db", 7)
    lab.begin("1,2").expect(0)
    put_database(lab.path / "splits.db", 8)
    assert "in splits.db. " in lab.begin("1,2,3").expect(Exit.USAGE).stderr
    lab.begin("1,2,3", "--changed-app=keep").expect(0)
    assert (lab.pooled()[0], lab.found(3)) == ([3], "7 3 3")


def test_a_file_that_is_replaced_before_a_c_librarys_read_is_hashed_parts_that_run(sandbox):
    server = """
        import ctypes
        ctypes.CDLL(None).open(b"rate", os.O_RDONLY)
        os.mkdir(Path(config["desk"], f"read-{config['seed']}"))
        while config["seed"] == 2 and not os.path.exists(Path(config["desk"], "replaced")):
            time.sleep(0.05)
    """
    lab = Project(sandbox, server)
    lab.put("rate", "1")
    driver = lab.begin("1,2")
    driver.wait_for((lab.desk / "read-2").exists, "the second run's read")
    lab.put("rate", "20")
    (lab.desk / "replaced").touch()
    driver.expect(0)
    assert lab.pooled()[0] == [1, 1]
    assert "rate changed while the run was using it" in lab.results()[1]["details"]


def test_a_copied_file_counts_if_its_origin_cannot_be_noted(sandbox):
    server = """
        import shutil
        (folder,) = Path(config["desk"]).parent.glob("lab/.umbel/campaigns/mia/apps/*/scope")
        folder.with_name("origins").symlink_to("/dev/full")
        return open(shutil.copy("rate", "copy")).read()
    """
    lab = Project(sandbox, server)
    lab.put("rate", "1")
    lab.begin("1").expect(0)
    lab.put("rate", "2")
    assert "in rate. " in lab.begin("1,2").expect(Exit.USAGE).stderr


def test_an_input_that_is_replaced_in_mid_campaign_parts_the_runs(sandbox):
    # No audit hook sees this read.
    lab = Project(sandbox, server="return os.popen('cat splits/a.csv').read()")
    lab.put("mia.toml", 'inputs = ["splits"]\n' + (lab.path / "mia.toml").read_text())
    lab.put("splits/a.csv", "1")
    lab.hold(2)
    driver = lab.begin("1,2,3,4")
    driver.wait_for(lambda: lab.reached(2), "the second run")
    lab.put("splits/a.csv", "2")
    lab.let_go(2)
    driver.expect(0)

    counts, warning = lab.pooled()
    assert counts == [1, 1, 2]
    assert "They differ in the input splits;" in warning
    assert "the input splits changed while the run was using it" in lab.results()[1]["details"]
    assert [(lab.code(n) / "inputs/splits/a.csv").read_text() for n in (1, 4)] == ["1", "2"]


@pytest.mark.parametrize("policy", ["", "chdir = false"], ids=["mirror", "real folder"])
def test_what_runs_write_and_read_back_does_not_count(sandbox, policy):
    server = """
        for name in ("results.json", "data/cache.json"):
            Path(name).write_text(str(config["seed"]))
        os.system(f"echo {config['seed']} > state.txt")
    """
    client = "return [Path(it).read_text() for it in ('state.txt', 'data/cache.json')]"
    lab = Project(sandbox, server, client, f"[policy]\n{policy}")
    lab.put("results.json", "")
    lab.put("data/cache.json", "")
    lab.begin("1,2").expect(0)
    lab.begin("1,2,3").expect(0)
    assert lab.pooled() == ([3], "")


def test_files_above_the_project_are_seen_copied_on_write_and_counted(sandbox):
    server = """
        import sys
        sys.path.append(str(Path(__file__).resolve().parents[2] / "common"))
        import util
        open("../prior", "a").write("+")
        return util.X + open("../prior").read()
    """
    client = "import glob; return [open(it).read() for it in glob.glob('../sets/*.csv')]"
    lab = Project(sandbox, server, client)
    for name, text in {"common/util.py": "X = 'a'", "prior": "b", "sets/1.csv": "c"}.items():
        lab.put(f"../{name}", text)
    lab.begin("1,2").expect(0)
    assert lab.found(1) == lab.found(2) == "ab+ ['c'] ['c']"
    assert ((sandbox.path / "prior").read_text(), lab.pooled()) == ("b", ([2], ""))
    lab.put("../common/util.py", "X = 'edited'")
    lab.put("../sets/1.csv", "edited")
    refusal = lab.begin("1,2,3").expect(Exit.USAGE).stderr
    assert f"in {sandbox.path}/common/util.py, {sandbox.path}/sets/1.csv. " in refusal


def test_state_that_runs_hand_on_in_real_files_fails_a_run_and_a_cache_does_not(sandbox):
    # No audit event tells of the large file's write, as with `torch.save`.
    client = """
        os.makedirs("data", exist_ok=True)
        if not os.path.exists("data/cache"):
            Path("data/cache").write_text("1")
        Path("data/cache").read_text()
        old = Path("data/large").read_bytes() if os.path.exists("data/large") else b""
        os.system(f"head -c {len(old) + 2000000} /dev/zero > data/large")
    """
    lab = Project(sandbox, "import ours; return ours.step()", client)
    library = """
        from pathlib import Path
        def step():
            state = Path(__file__).with_name("state")
            state.write_text((state.read_text() if state.exists() else "") + "1")
    """
    lab.put(lab.library / "ours/__init__.py", dedent(library))
    lab.begin("1,2").expect(Exit.FAILED)
    named = f"read {lab.library}/ours/state, data/large as another run left it, and changed it"
    first, second = lab.results()
    assert (first["status"], first["details"]) == ("completed", "")
    assert (second["status"], second["metrics"]) == ("failed", {})
    assert named in second["details"]
    assert lab.pooled()[0] == [1]


def test_state_is_noticed_however_it_is_read_and_what_is_only_opened_is_no_state(sandbox):
    server = """
        import contextlib, ctypes, shutil, sqlite3
        mark = str(config["seed"])
        Path(shutil.copy("data/copied", "work")).read_text()
        Path("data/copied").write_text(mark)
        with open("data/appended", "a") as file:
            file.write(mark)
        Path("data/appended").read_text()
        for name in ("both", "_log"):
            with open(f"data/{name}", "a+") as file:
                file.write(mark)
                file.seek(0)
                name == "both" and file.read()
        with contextlib.closing(sqlite3.connect("data/db")) as database, database:
            database.execute("INSERT INTO t VALUES (1, 0)")
        # No sample covers this byte.
        table = bytearray(Path("data/table").read_bytes())
        table[20_000] += 1
        Path("data/table").write_bytes(table)
        Path("data/_same").write_bytes(Path("data/_same").read_bytes())
        # HDF5 does this to a file that is opened with mode "a".
        os.pwrite(ctypes.CDLL(None).open(b"data/_h5", os.O_RDWR), b"1", 0)
    """
    client = """
        for number in range(210):
            Path(f"data/set/{number}").read_text()
        Path("data/late").write_text(Path("data/late").read_text() + "1")
    """
    lab = Project(sandbox, server, client)
    for name in (*(f"set/{it}" for it in range(210)), "copied", "appended", "both", "_log", "late"):
        lab.put(f"data/{name}", "0")
    for name, size in {"table": 2 << 20, "_same": 2 << 20, "_h5": 1}.items():
        lab.put(f"data/{name}", "1" * size)
    put_database(lab.path / "data/db", 0)
    lab.begin("1,2").expect(Exit.FAILED)
    first, second = lab.results()
    assert (first["details"], first["fingerprint"]) == ("", second["fingerprint"])
    # The files that are no state would come first.
    names = "data/appended, data/both, data/copied, data/db, data/late, and 1 more"
    assert f"it read {names} as another run left it" in second["details"]


def test_a_run_that_reads_what_another_wrote_and_makes_a_file_like_it_says_so(sandbox):
    server = """
        for old in Path("data").glob("model*"):
            old.read_text()
        Path(f"data/model{config['seed']}").write_text("1")
    """
    lab = Project(sandbox, server)
    lab.put("data/other", "")
    lab.begin("1,2").expect(0)
    first, second = (row["details"] for row in lab.results())
    assert first == ""
    assert "it read data/model1, which another run wrote, and made data/model2" in second


@pytest.mark.parametrize("has_ended", [False, True], ids=["going on", "ended"])
def test_a_run_fails_if_one_beside_it_wrote_over_a_file_that_it_reads_back(sandbox, has_ended):
    server = """
        desk, seed = Path(config["desk"]), config["seed"]
        while seed == 2 and not (desk / "reached-1").exists():
            time.sleep(0.05)
        Path("data/part").write_text(str(seed))
        Path("data/same").write_text("1")
    """
    client = "return Path('data/part').read_text() + Path('data/same').read_text()"
    lab = Project(sandbox, server, client, "[policy]\nconcurrency = 2")
    lab.put("data/part", "")
    for seed in (1,) if has_ended else (1, 2):
        lab.hold(seed)
    driver = lab.begin("1,2")
    driver.wait_for(lambda: lab.reached(2), "the second run's write")
    apps = lab.path / ".umbel/campaigns/mia/apps"
    driver.wait_for(lambda: len([*apps.glob("*/written")]) == 2 - has_ended, "its end")
    lab.let_go(1)
    driver.wait_for(lambda: len([*apps.glob("*/written")]) < 2, "the first run's end")
    (lab.desk / "hold-2").unlink(missing_ok=True)
    driver.expect(Exit.FAILED)
    first, second = lab.results()
    assert (first["status"], second["status"], second["details"]) == ("failed", "completed", "")
    assert "it read data/part as another run left it" in first["details"]


def test_data_and_a_compiled_library_that_are_replaced_before_a_run_reads_them_part_it(sandbox):
    server = """
        import ctypes
        Path(config["desk"], f"began-{config['seed']}").touch()
        while config["seed"] == 2 and not os.path.exists(Path(config["desk"], "replaced")):
            time.sleep(0.05)
        ctypes.CDLL("./own.so")
        return open("data/large").read(1), open("data/mapped", "r+").read()
    """
    lab = Project(sandbox, server)

    def put_all(mark):
        lab.put("data/large", mark * (2 << 20))
        lab.put("data/mapped", mark)
        command = ["cc", "-shared", "-xc", "-", "-o", lab.path / "own.so"]
        subprocess.run(command, input=f"int x = {mark};", text=True, check=True)

    put_all("1")
    driver = lab.begin("1,2")
    driver.wait_for((lab.desk / "began-2").exists, "the second run")
    put_all("2")
    (lab.desk / "replaced").touch()
    driver.expect(0)
    counts, warning = lab.pooled()
    assert counts == [1, 1]
    assert "They differ in data/large, data/mapped, own.so;" in warning


@pytest.mark.parametrize("policy", ['shared = ["data", "data/index"]', "chdir = false"])
def test_a_file_that_runs_are_meant_to_hand_on_is_named_beside_the_table(sandbox, policy):
    server = 'Path("data/index").write_text(Path("data/index").read_text() + "1")'
    lab = Project(sandbox, server, campaign=f"[policy]\n{policy}")
    lab.put("data/index", "")
    lab.begin("1,2").expect(0)
    counts, warning = lab.pooled()
    assert (counts, (lab.path / "data/index").read_text()) == ([2], "11")
    assert "read data/index as another run left it, and changed it" in warning


def test_an_edit_to_what_a_run_left_or_to_a_config_beside_a_library_is_a_change(sandbox):
    server = """
        import ours
        if not os.path.exists("data/cache"):
            Path("data/cache").write_text("1")
        Path("data/same").write_text(Path("data/same").read_text())
        return open("data/cache").read(), open(ours.__path__[0] + "/../conf/a.yaml").read()
    """
    lab = Project(sandbox, server)
    for name in ("data/same", lab.library / "ours/__init__.py", lab.library / "conf/a.yaml"):
        lab.put(name, "1")
    lab.begin("1").expect(0)
    lab.put("data/cache", "2")
    lab.put("data/same", "2")
    lab.begin("1,2,3").expect(0)
    counts, warning = lab.pooled()
    assert counts == [1, 2]
    assert "They differ in data/cache, data/same;" in warning
    assert "independent" not in warning
    lab.put(lab.library / "conf/a.yaml", "2")
    assert f"in {lab.library}/conf/a.yaml" in lab.begin("1,2,3,4").expect(Exit.USAGE).stderr


def test_a_hidden_file_is_not_stored_under_any_name(sandbox):
    lab = Project(sandbox, "return [open(it).read() for it in ('.env', 'twin', 'link')]")
    for name, text in {".env": "1", "twin": "1", ".token": "secret"}.items():
        lab.put(name, text)
    (lab.path / "link").symlink_to(".token")
    lab.begin("1").expect(0)
    stored = {path.name for path in (lab.code(1) / "app").iterdir()}
    assert stored & {".env", "twin", "link", ".token"} == {"twin"}


def test_a_file_that_earlier_runs_looked_for_in_vain_is_a_change(sandbox):
    server = """
        try:
            import local_settings
        except ImportError:
            pass
        return Path("local.yaml").exists()
    """
    client = "import configparser; return configparser.ConfigParser().read('site.ini')"
    lab = Project(sandbox, server, client)
    lab.hold(1)
    driver = lab.begin("1,2")
    driver.wait_for(lambda: lab.reached(1), "the first run")
    lab.put("local.yaml", "")
    lab.let_go(1)
    driver.expect(0)
    assert lab.pooled()[0] == [1, 1]
    assert "local.yaml has come or gone" in lab.results()[1]["details"]
    for name in ("local_settings.py", "site.ini", "plot.py"):
        lab.put(name, "")
    refusal = lab.begin("1,2,3").expect(Exit.USAGE).stderr
    assert "in local.yaml, local_settings.py, site.ini. " in refusal


def test_a_new_file_in_a_listed_folder_parts_runs_unless_it_is_unused_or_for_a_new_run(sandbox):
    server = """
        import subprocess
        os.listdir()
        # A cache that another program makes is the runs' own work.
        if not os.path.exists("data/cache"):
            subprocess.run("echo > data/cache", shell=True)
        return {it.stem: it.read_text() for it in Path("conf").glob("*.yaml")}[config["note"]]
    """
    lab = Project(sandbox, server, "import glob; return len(glob.glob('data/*.bin'))")
    for name in ("conf/a.yaml", "data/1.bin"):
        lab.put(name, "1")
    lab.begin("1", "note=a").expect(0)
    for name in ("conf/b.yaml", "plot.py", "data/notes.txt"):
        lab.put(name, "2")
    lab.begin("1", "note=a,b").expect(0)
    assert len({(row["fingerprint"], row["details"]) for row in lab.results()}) == 1

    lab.put("extra.csv", "")
    lab.begin("1,2", "note=a").expect(0)
    assert lab.results()[-1]["details"].endswith("in a folder that they listed: extra.csv")
    lab.put("data/2.bin", "")
    lab.begin("1,2,3", "note=a").expect(0)
    assert lab.pooled()[0] == [2, 1, 1]
    assert "in data/2.bin. " in lab.begin("1,2,3", "note=a").expect(Exit.USAGE).stderr


def test_a_file_counts_if_it_is_touched_outside_the_mirror_or_copied_for_another_process(sandbox):
    server = """
        import shutil
        Path("data/touched").touch()
        os.system("touch data/shell")
        shutil.copy("for-client", "first"), shutil.copy("for-cat", "second")
        return [open(it).read() for it in ("data/touched", "data/shell")], os.system("cat second")
    """
    lab = Project(sandbox, server, "return open('first').read()")
    names = ["data/shell", "data/touched", "for-cat", "for-client"]
    for seeds, text, status in (("1", "1", 0), ("1,2", "2", Exit.USAGE)):
        for name in names:
            lab.put(name, text)
        done = lab.begin(seeds).expect(status)
        # The shared files are identical to stored ones.
        assert status or not (lab.code(1) / "app/data").exists()
    assert f"in {', '.join(names)}. " in done.stderr
    assert not (lab.path / "swept/__pycache__").exists()


def test_a_snapshot_counts_only_as_far_as_it_is_read(sandbox):
    server = """
        import shutil
        shutil.copytree(".", "out/code", ignore=shutil.ignore_patterns("out", ".*", "__pycache__"))
        return open("out/code/rate").read()
    """
    lab = Project(sandbox, server)
    lab.put("rate", "1")
    lab.put("notes.txt", "1")
    lab.begin("1").expect(0)
    lab.put("notes.txt", "2")
    lab.begin("1,2").expect(0)
    assert lab.pooled() == ([2], "")
    lab.put("rate", "2")
    assert "in rate. " in lab.begin("1,2,3").expect(Exit.USAGE).stderr


def test_the_campaign_file_and_the_log_of_its_command_do_not_count(sandbox):
    lab = Project(sandbox, "return [len(open(it).read()) for it in ('mia.toml', 'run.log')]")
    script = '"$0" campaign run mia.toml --local 1 --dir "$1" > run.log 2>&1'
    for seeds in ([1, 2], [1, 2, 3]):
        lab.write(f"[sweep]\nseed = {seeds}")
        command = ["sh", "-c", script, UMBEL, lab.state]
        sandbox.start("umbel", command, release=OLD, cwd=lab.path).expect(0)
    assert lab.pooled() == ([3], "")


@pytest.mark.parametrize("folder", ["libs", "."])
def test_a_library_in_the_working_directory_writes_to_the_mirror(sandbox, folder):
    lab = Project(sandbox, *["import ours; return ours.step()"] * 2)
    # The app's own tree would cover the library.
    (lab.path / "app").mkdir()
    for name in ("swept", "pyproject.toml"):
        (lab.path / name).rename(lab.path / "app" / name)
    lab.put("mia.toml", (lab.path / "mia.toml").read_text().replace('app = "."', 'app = "app"'))
    library = """
        from pathlib import Path
        def step():
            state = Path(__file__).with_name("state.txt")
            state.write_text(state.read_text() + "1")
            return state.read_text()
    """
    lab.put(f"{folder}/ours.py", dedent(library))
    lab.put(f"{folder}/state.txt", "0")
    lab.env = {"PYTHONPATH": str(lab.path / folder)}
    lab.begin("1,2").expect(0)
    assert lab.found(1) == lab.found(2) == "01 011 0111"
    assert (lab.path / folder / "state.txt").read_text() == "0"
    assert lab.pooled() == ([2], "")
    lab.put(f"{folder}/ours.py", "")
    assert "ours.py. " in lab.begin("1,2,3").expect(Exit.USAGE).stderr


def test_a_file_that_is_touched_or_moved_before_it_is_read_counts(sandbox):
    server = """
        Path("touched").touch()
        os.rename("moved", "used")
        return open("touched").read() + open("used").read()
    """
    lab = Project(sandbox, server)
    for seeds, text, status in (("1", "1", 0), ("1,2", "2", Exit.USAGE)):
        lab.put("touched", text)
        lab.put("moved", text)
        done = lab.begin(seeds).expect(status)
    assert "in moved, touched. " in done.stderr


def test_another_version_of_a_package_stops_nothing_and_is_told_beside_the_table(sandbox):
    lab = Project(sandbox, client="import fancy")
    packages = sandbox.dir("site-packages")
    lab.env = {"PYTHONPATH": str(packages)}

    def install(version):
        shutil.rmtree(packages)
        for name, module in (("fancy_tools", "fancy"), ("idle", "idle")):
            lab.put(packages / f"{module}.py", f"# {version}")
            lab.put(packages / f"{name}-{version}.dist-info/RECORD", f"{module}.py,,\n")

    install("1.0")
    lab.begin("1").expect(0)
    install("2.0")
    lab.begin("1,2").expect(0)
    counts, warning = lab.pooled()
    assert counts == [2]
    assert "imported different versions of fancy (1.0, 2.0);" in warning

    lab.campaign("retry", 1).expect(0)
    lab.begin("1,2").expect(0)
    assert lab.pooled() == ([2], "")


def test_a_run_that_reads_more_files_than_are_hashed_says_so(sandbox):
    lab = Project(
        sandbox, "return sum(len(it.read_text()) for it in Path(config['note']).iterdir())"
    )
    for number in range(1100):
        lab.put(f"data/{number}", "x")
    shutil.copytree(lab.path / "data", lab.path / "images")
    lab.begin("1", "note=data,images").expect(0)
    shared, other = (row["details"] for row in lab.results())
    assert "more shared files than Umbel compares" in shared
    assert "it read more files than its fingerprint covers" in other


def test_a_simulation_on_a_standing_server_is_watched_too(sandbox):
    lab = Project(sandbox, client="return open('rate').read()")
    lab.put("rate", "1")
    lab.write("[simulation]\nnum-supernodes = 1")
    server = Server(sandbox, OLD)
    server.cwd, server.dir = lab.path, lab.state
    server.start()
    lab.campaign("run").expect(0)
    lab.put("plot.py", "")
    lab.put("rate", "2")
    assert "in rate. " in lab.campaign("run").expect(Exit.USAGE).stderr


@pytest.mark.full
def test_a_stock_node_works_in_the_mirror_and_is_watched(sandbox):
    write = "open(Path(__file__).with_name('{}'), 'a').write('x')"
    client = write.format("kept") + "; open('swept/relative', 'a').write(open('split.csv').read())"
    lab = Project(sandbox, write.format("own"), client)
    lab.put("split.csv", "1")
    lab.put("unused.yaml", "1")
    lab.begin("1", "--runner=stock").expect(0)
    (row,) = lab.results()
    beside = (lab.state / "campaigns/mia/outputs" / row["run"] / "swept").iterdir()
    assert ({it.name: it.read_text() for it in beside}, row["details"]) == (
        {"own": "x", "kept": "xx", "relative": "11"},
        "",
    )
    assert not (lab.path / "swept/relative").exists()
    for name in ("plot.py", "split.csv", "unused.yaml"):
        lab.put(name, "2")
    assert "in plot.py, split.csv. " in lab.begin("1,2", "--runner=stock").expect(Exit.USAGE).stderr


def test_every_small_file_counts_where_a_node_cannot_be_watched(sandbox):
    lab = Project(sandbox)
    lab.put("split.csv", "1")
    server = Server(sandbox, OLD)
    server.cwd, server.dir = lab.path, lab.state
    server.start()
    sandbox.start("node", [UMBEL, "node", "--dir", lab.state], release=OLD)
    lab.write("[placement]\nmin-nodes = 1")
    lab.campaign("run").expect(0)
    lab.put("split.csv", "2")
    assert "in split.csv. " in lab.campaign("run").expect(Exit.USAGE).stderr


@pytest.mark.slow
def test_a_file_that_only_rays_client_apps_read_counts(sandbox, with_ray):
    lab = Project(sandbox, client="return open('split.csv').read()", release=with_ray)
    lab.write("[simulation]\nclient-resources-num-cpus = 1")
    lab.put("split.csv", "1")
    lab.put("unused.txt", "1")
    lab.begin("1", "--engine=ray").expect(0)
    for name in ("split.csv", "unused.txt", "plot.py"):
        lab.put(name, "2")
    assert "in split.csv. " in lab.begin("1,2", "--engine=ray").expect(Exit.USAGE).stderr
