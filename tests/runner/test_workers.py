"""What a ClientApp finds in its process, and what it leaves behind."""

import contextlib
import gzip
import os
from textwrap import dedent

import pytest

from harness import RELEASES, Cluster, Sandbox, report_in, wait_until, write_app

NEWEST = RELEASES[-1]
FOUR_TIMES = """
    @server.main()
    def main(grid, context):
        report(answers=[ask(grid)[0] for _ in range(4)])
"""
pytestmark = pytest.mark.xdist_group("workers")


class Bench(Cluster):
    """One node, with a folder of libraries that tests can add to."""

    def __init__(self, sandbox, runner="fresh"):
        self.libraries = sandbox.dir("site-packages")
        env = {"PYTHONPATH": str(self.libraries), "PYTHONDONTWRITEBYTECODE": ""}
        super().__init__(sandbox, NEWEST, nodes=1, runner=runner, env=env)

    def install(self, name, code):
        draft = self.libraries / "draft"
        draft.write_text("import os\nIMPORTED_BY = os.getpid()\n" + dedent(code))
        draft.rename(self.libraries / f"{name}.py")

    def answers(self, client, *, preloads=True, **options):
        """Return each fact of four answers as a list, and the run's log."""
        names = [path.stem for path in self.libraries.glob("*.py") if preloads]
        options["tail"] = f"[tool.umbel]\npreload = {names}"
        log = self.train(write_app(self.sandbox, client, FOUR_TIMES, **options))
        answers = report_in(log)["answers"]
        return {key: [answer[key] for answer in answers] for key in answers[0]}, log


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("fresh")) as sandbox:
        yield Bench(sandbox)


def test_each_message_has_new_globals_and_the_same_seed(fresh):
    facts, log = fresh.answers("""
        random.seed(0)
        np.random.seed(0)
        count = 0

        @client.query()
        def query(message, context):
            global count
            count += 1
            was_set = "LEFT_BEHIND" in os.environ
            os.environ["LEFT_BEHIND"] = "1"
            draws = [random.random(), np.random.random()]
            return answer(message, count=count, was_set=was_set, draws=draws, pid=os.getpid())
    """)
    assert (facts["count"], facts["was_set"]) == ([1] * 4, [False] * 4)
    assert facts["draws"] == [[0.8444218515250481, 0.5488135039273248]] * 4
    assert len(set(facts["pid"])) == 4
    assert "runner: fresh" in log
    assert "node node-0 has runner fresh" in log


def test_unseeded_noise_differs_although_libraries_are_imported_once(fresh):
    code = """
        import random
        import numpy as np
        unseeded = [random.Random(), np.random.default_rng(), np.random.RandomState()]
        unseeded.append(random.Random(os.urandom(16)))
        unseeded.append(np.random.default_rng(int.from_bytes(os.urandom(8), "little")))
        seeded = [random.Random(1), np.random.default_rng(2**127 + 1), np.random.RandomState(1)]
    """
    fresh.install("noisy", code)
    facts, _ = fresh.answers("""
        import noisy

        @client.query()
        def query(message, context):
            noise = [each.random() for each in (random, np.random, *noisy.unseeded)]
            fixed = [each.random() for each in noisy.seeded]
            origin = dict(by=noisy.IMPORTED_BY, parent=os.getppid())
            return answer(message, noise=noise, fixed=fixed, **origin)
    """)
    assert facts["by"][1:] == facts["parent"][1:]
    assert len({number for noise in facts["noise"] for number in noise}) == 4 * 7
    assert facts["fixed"] == facts["fixed"][:1] * 4


def test_a_message_finds_what_the_last_process_wrote_on_its_way_out(fresh, tmp_path):
    client = f"""
        import atexit, gzip, threading

        folder = Path("{tmp_path}")
        before = [(folder / name).read_text() if (folder / name).exists() else "" for name in "abc"]
        never_closed = open(folder / "a", "a")
        packed = gzip.open(folder / "packed", "at")

        def append(name):
            time.sleep(0.05)
            with open(folder / name, "a") as file:
                file.write("x")

        @client.query()
        def query(message, context):
            never_closed.write("x")
            packed.write("x")
            atexit.register(append, "b")
            threading.Thread(target=append, args="c").start()
            return answer(message, before=before)
    """
    facts, _ = fresh.answers(client)
    assert facts["before"] == [["x" * count] * 3 for count in range(4)]

    def unpacked():
        with contextlib.suppress(EOFError):
            return gzip.decompress((tmp_path / "packed").read_bytes())

    wait_until(lambda: unpacked() == b"xxxx", "the last worker to close its file")


def test_a_library_sees_what_the_app_has_set_before_importing_it(fresh):
    fresh.install("backend", "CHOSEN = os.environ.get('BACKEND')")
    facts, _ = fresh.answers("""
        inherited = os.environ.get("BACKEND")
        os.environ["BACKEND"] = "mine"
        import backend

        @client.query()
        def query(message, context):
            is_preloaded = backend.IMPORTED_BY == os.getppid()
            return answer(message, seen=[inherited, backend.CHOSEN], is_preloaded=is_preloaded)
    """)
    assert facts["seen"] == [[None, "mine"]] * 4
    assert facts["is_preloaded"] == [False, True, True, True]


@pytest.mark.parametrize(
    ("name", "library", "before", "cause"),
    [
        (
            "threaded",
            "import threading, time\n"
            "threading.Thread(target=time.sleep, args=[999], daemon=True).start()",
            "pass",
            "starts the thread",
        ),
        ("seeding", "import random; random.seed(1)", "pass", "global random generators"),
        ("drawing", "import numpy; numpy.random.random()", "pass", "global random generators"),
        ("opening", "file = open(__file__)", "pass", "opening.py open"),
        ("needing", "import written.server", "pass", "without the app"),
        ("tensorflow", "", "pass", "tensorflow is not known to be safe to fork"),
        ("plain", "", "os.environ['DEVICE'] = str(os.getpid())", "sets DEVICE for a message"),
        ("sometimes", "", "if not message: del os.environ['MODE']", "sets MODE for a message"),
        ("chatty", "import logging; logging.basicConfig()", "pass", "configures logging"),
        (
            "importing",
            "import sys; sys.path.append(os.path.dirname(__file__) + '/..'); import editable",
            "pass",
            "imports editable, which is editable",
        ),
    ],
    ids=lambda value: value if value.isalpha() else "",
)
def test_a_library_that_a_fork_would_change_is_imported_each_time(
    fresh, name, library, before, cause
):
    fresh.install(name, library)
    (fresh.libraries.parent / "editable.py").touch()
    facts, log = fresh.answers(f"""
        @client.query()
        def query(message, context):
            {before}
            import {name}
            return answer(message, is_own={name}.IMPORTED_BY == os.getpid())
    """)
    assert facts["is_own"] == [True] * 4
    assert log.count("anew for each worker") == 1
    assert cause in log


def test_the_notice_names_what_a_variable_from_a_library_keeps_from_being_preloaded(fresh):
    fresh.install("early", "")
    fresh.install("setting", "def configure(): os.environ['MODE'] = 'quiet'")
    fresh.install("late", "")
    facts, log = fresh.answers("""
        import early, setting

        @client.query()
        def query(message, context):
            setting.configure()
            import late
            return answer(message, is_own=[it.IMPORTED_BY == os.getpid() for it in (early, late)])
    """)
    assert facts["is_own"][1:] == [[False, True]] * 3
    assert "imports late and what follows anew" in log
    assert "imports libraries anew" not in log


def test_the_last_worker_has_let_go_of_its_device_before_the_next_message(fresh):
    # A driver frees a GPU when the kernel closes its file, which comes after freeing the memory.
    facts, _ = fresh.answers(f"""
        import fcntl

        @client.query()
        def query(message, context):
            device = os.open("{fresh.libraries.parent}/gpu", os.O_RDWR | os.O_CREAT)
            fcntl.flock(device, fcntl.LOCK_EX | fcntl.LOCK_NB)
            sys.ballast = b"1" * (200 << 20)
            return answer(message, is_free=True)
    """)
    assert facts["is_free"] == [True] * 4


def test_a_library_that_umbel_does_not_know_is_imported_in_its_run_and_after_the_apps_code(fresh):
    fresh.install("stranger", "import numpy; numpy.seterr(over='raise'); HERE = os.getcwd()")
    client = """
        np.seterr(over="ignore")
        import stranger

        @client.query()
        def query(message, context):
            is_own = (stranger.IMPORTED_BY, stranger.HERE) == (os.getpid(), os.getcwd())
            return answer(message, is_own=is_own, overflow=np.geterr()["over"])
    """
    facts, _ = fresh.answers(client, preloads=False)
    assert facts == {"is_own": [True] * 4, "overflow": ["raise"] * 4}


def test_the_folder_that_a_preloaded_library_notes_is_each_workers_own(fresh):
    fresh.install("noting", "HERE = os.path.abspath('.')")
    facts, _ = fresh.answers("""
        import noting

        @client.query()
        def query(message, context):
            if noting.IMPORTED_BY != os.getpid():
                os.chdir(os.environ["UMBEL_RUN_DIR"])
            is_own = os.path.samefile(noting.HERE, ".")
            return answer(message, is_own=is_own, is_preloaded=noting.IMPORTED_BY == os.getppid())
    """)
    assert facts == {"is_own": [True] * 4, "is_preloaded": [False, True, True, True]}


def test_a_library_never_keeps_the_folder_of_an_earlier_run(fresh):
    fresh.install("first", "")
    fresh.install("caching", "CACHE = os.environ['CACHE']")
    client = """
        import first
        os.environ["CACHE"] = os.environ["UMBEL_RUN_DIR"] + "/cache"
        import caching

        @client.query()
        def query(message, context):
            return answer(message, is_own=caching.CACHE == os.environ["CACHE"])
    """
    for _ in range(2):
        assert fresh.answers(client)[0]["is_own"] == [True] * 4


def test_a_temporary_folder_of_a_library_outlasts_each_worker(fresh):
    code = """
        import atexit, shutil, tempfile
        FOLDER = tempfile.mkdtemp(dir=os.path.dirname(__file__) + "/..")
        atexit.register(shutil.rmtree, FOLDER)
    """
    fresh.install("tidy", code)
    facts, _ = fresh.answers("""
        import tidy

        @client.query()
        def query(message, context):
            return answer(message, is_there=os.path.isdir(tidy.FOLDER))
    """)
    assert facts["is_there"] == [True] * 4


def test_a_worker_that_is_ended_in_mid_message_unwinds_and_closes_its_files(fresh, tmp_path):
    client = f"""
        never_closed = open("{tmp_path}/log", "w")

        @client.query()
        def query(message, context):
            try:
                never_closed.write("began, ")
                Path("{tmp_path}/reached").touch()
                time.sleep(999)
            finally:
                never_closed.write("unwound")
    """
    server = f"""
        @server.main()
        def main(grid, context):
            (node,) = grid.get_node_ids()
            grid.push_messages([Message(RecordDict(), node, "query")])
            while not Path("{tmp_path}/reached").exists():
                time.sleep(0.01)
    """
    fresh.train(write_app(fresh.sandbox, client, server))
    wait_until(
        lambda: (tmp_path / "log").read_text() == "began, unwound", "the worker's last words"
    )


def test_a_library_does_not_hide_a_module_of_the_app(fresh):
    fresh.install("utils", "WHOSE = 'installed'")
    fresh.install("helper", "import utils")
    client = """
        import helper, utils

        @client.query()
        def query(message, context):
            return answer(message, whose=utils.WHOSE)
    """
    facts, _ = fresh.answers(client, files={"utils.py": "WHOSE = 'app'"})
    assert facts["whose"] == ["app"] * 4


def test_libraries_stay_imported_between_runs_until_the_environment_changes(fresh):
    client = """
        import versioned

        @client.query()
        def query(message, context):
            is_preloaded = versioned.IMPORTED_BY == os.getppid()
            return answer(message, version=versioned.VERSION, is_preloaded=is_preloaded)
    """
    fresh.install("versioned", "VERSION = 1")
    fresh.answers(client)
    assert fresh.answers(client)[0] == {"version": [1] * 4, "is_preloaded": [True] * 4}
    fresh.install("versioned", "VERSION = 22")
    assert fresh.answers(client)[0]["version"] == [22] * 4


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_app_can_have_a_pool_of_processes(fresh, method):
    facts, _ = fresh.answers(f"""
        import multiprocessing

        @client.query()
        def query(message, context):
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                return answer(message, sizes=pool.map(abs, [-1, -2]))
    """)
    assert facts["sizes"] == [[1, 2]] * 4


def test_a_forked_child_dies_of_sigterm_without_running_python(fresh):
    facts, _ = fresh.answers("""
        import multiprocessing, signal

        @client.query()
        def query(message, context):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                handler = pool.apply(signal.getsignal, [signal.SIGTERM])
                blocked = pool.apply(signal.pthread_sigmask, [signal.SIG_BLOCK, []])
            return answer(message, ends=handler == signal.SIG_DFL and signal.SIGTERM not in blocked)
    """)
    assert facts["ends"] == [True] * 4


def test_an_app_has_a_folder_for_each_run_and_sees_nothing_of_the_runner(fresh):
    client = """
        @client.query()
        def query(message, context):
            folder = Path(os.environ["UMBEL_RUN_DIR"])
            (folder / str(os.getpid())).touch()
            is_first = Path(sys.path[0], "written").is_dir()
            strays = [entry for entry in sys.path if Path(entry, "worker.py").exists()]
            count = len(list(folder.iterdir()))
            rest = [is_first, strays, sys.stdin.read(), os.getcwd()]
            return answer(message, count=count, rest=rest)
    """
    for _ in range(2):
        facts, _ = fresh.answers(client)
        assert facts["count"] == [1, 2, 3, 4]
        assert facts["rest"][0] == [True, [], "", os.fspath(fresh.sandbox.path)]


def test_a_warm_worker_keeps_its_globals_for_one_run(sandbox):
    warm = Bench(sandbox, "warm")
    client = """
        count = 0

        @client.query()
        def query(message, context):
            global count
            count += 1
            state = context.state.config_records.setdefault("state", ConfigRecord({"count": 0}))
            state["count"] += 1
            return answer(message, counts=[count, state["count"]], noise=np.random.random())
    """
    (first, log), (second, _) = warm.answers(client), warm.answers(client)
    assert first["counts"] == second["counts"] == [[count, count] for count in (1, 2, 3, 4)]
    assert len({*first["noise"], *second["noise"]}) == 8
    assert "node node-0 has runner warm" in log
