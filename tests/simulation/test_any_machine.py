"""A simulation's result does not depend on its workers."""

import os

import pytest

from harness import Umbel, report_in, write_app
from simulation.apps import column
from simulation.test_one_command import simulate
from storage.props import pulled

ONE_CORE = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
ROUNDS = """
    @server.main()
    def main(grid, context):
        report(rounds=[ask(grid, round=number) for number in range(4)])
"""
DRAWING = """
    own, older = np.random.default_rng(SEED), np.random.RandomState(SEED)
    python = random.Random(SEED)
    table = None

    @client.query()
    def query(message, context):
        global table
        table = np.arange(9.0) if table is None else table
        draws = [random.random(), np.random.normal(), own.normal(), older.normal(), python.random()]
        return answer(message, draws=draws)
"""


def facts_of(sandbox, client, server=ROUNDS, nodes=6, tail="", **how):
    app = write_app(sandbox, client, server, tail=tail)
    process = simulate(sandbox, app, nodes, "--node-cpus=1", **how).expect(0)
    return report_in(process.stdout), process.stdout


def draws_of(sandbox, client, server, **how):
    facts, log = facts_of(sandbox, client + DRAWING, server + ROUNDS, **how)
    assert "number of workers" not in log
    return [answer["draws"] for answers in facts["rounds"] for answer in answers]


@pytest.mark.parametrize(
    ("client", "server"),
    [
        ("    SEED = 1; random.seed(2); np.random.seed(3)", ""),
        ("    SEED = np.random.randint(99999)", "    np.random.seed(5)"),
    ],
    ids=["at-import", "in-the-server-app"],
)
def test_one_seed_gives_the_same_draws_on_any_workers_and_no_two_messages_share_any(
    sandbox, client, server
):
    several = draws_of(sandbox, client, server)
    assert draws_of(sandbox, client, server, before=ONE_CORE) == several
    assert len({draw for draws in several for draw in draws}) == 4 * 6 * 5


CACHES = """
    import functools

    np.random.seed(4)
    table, splits = None, {}

    class Model:
        @classmethod
        def get(cls):
            if not hasattr(cls, "made"):
                cls.made = np.random.rand()
            return cls.made

    @functools.lru_cache
    def shuffled(count):
        return np.random.permutation(count).tolist()

    def split(own):
        if own in splits:
            return splits[own]
        splits[own] = np.random.rand()
        return splits[own]

    @client.query()
    def query(message, context):
        global table
        first = np.random.rand()
        if table is None:
            table = np.random.rand(2).tolist()
        alike = [table, shuffled(9), Model.get()]
        own = split(context.node_config["partition-id"])
        return answer(message, alike=alike, own=own, draws=[first, np.random.rand()])
"""


def test_a_cache_that_is_filled_with_random_numbers_is_the_same_on_every_worker(sandbox):
    (several, log), (one, _) = facts_of(sandbox, CACHES), facts_of(sandbox, CACHES, before=ONE_CORE)
    assert several == one
    answers = [answer for answers in several["rounds"] for answer in answers]
    assert len({repr(each) for each in column(answers, "alike")}) == 1
    assert len(set(column(answers, "own"))) == 6
    assert len({draw for draws in column(answers, "draws") for draw in draws}) == 4 * 6 * 2
    assert "number of workers" not in log


def test_without_a_seed_each_run_has_other_draws(sandbox):
    first, second = (draws_of(sandbox, "    SEED = None", "")[0] for _ in range(2))
    assert set(first).isdisjoint(second)


def test_a_node_whose_state_is_in_a_global_stays_with_its_worker(sandbox):
    client = """
        seen = {}

        @client.query()
        def query(message, context):
            own = context.node_config["partition-id"]
            seen[own] = seen.get(own, 0) + 1
            # The other worker is idle meanwhile.
            time.sleep(0.06 * (own % 2))
            return answer(message, count=seen[own])
    """
    facts, log = facts_of(sandbox, client, nodes=10)
    assert [column(each, "count") for each in facts["rounds"]] == [[n] * 10 for n in (1, 2, 3, 4)]
    assert "variable written.client.seen, so each node stays with one worker" in log
    assert "number of workers" not in log


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("box.total += 1", "share written.client.box"),
        ("box.numbers[0] += 1", "share written.client.box"),
        (
            "box.data = np.random.rand(3) if box.data is None else box.data",
            "filled written.client.box",
        ),
        ("box.total = box.total or np.random.seed(1) or 1", "first message of each worker"),
        (
            "if context.node_config['partition-id'] == 0: box.total = 1",
            "only some workers have changed written.client.box",
        ),
        (
            "box.total = box.total or 1 + context.node_config['partition-id']",
            "filled written.client.box with different values",
        ),
    ],
    ids=["attribute", "array", "random-cache", "seeding-cache", "set-once", "first-node"],
)
def test_a_result_that_depends_on_the_workers_says_so(sandbox, change, cause):
    client = f"""
        class Box:
            total, numbers, data = 0, np.zeros(3), None
        box = Box()
        del Box

        @client.query()
        def query(message, context):
            {change}
            return answer(message)
    """
    facts_of(sandbox, client)
    (run,) = Umbel(sandbox, sandbox.path / ".umbel").runs().values()
    assert "may depend on the number of workers" in run["details"]
    assert cause in run["details"]


@pytest.mark.parametrize("when", ["own()", "None"], ids=["at-import", "at-first-use"])
def test_a_folder_that_the_app_keeps_is_its_nodes_own_and_open_files_are_flushed(sandbox, when):
    client = f"""
        def own():
            return open(Path(os.environ["UMBEL_RUN_DIR"], "log"), "a")
        log = {when}

        @client.query()
        def query(message, context):
            global log
            log = log or own()
            before = Path(log.name).read_text()
            log.write(str(context.node_config["partition-id"]))
            return answer(message, before=before)
    """
    facts, _ = facts_of(sandbox, client, nodes=3, before=ONE_CORE)
    assert column(facts["rounds"][-1], "before") == ["000", "111", "222"]
    umbel = Umbel(sandbox, sandbox.path / ".umbel")
    (run,) = umbel.runs()
    assert pulled(sandbox, umbel, run) == {f"nodes/{n}/log": b"%d" % n * 4 for n in range(3)}


def test_only_a_node_that_is_itself_late_misses_a_timeout(sandbox):
    client = """
        @client.query()
        def query(message, context):
            own = context.node_config["partition-id"]
            time.sleep(600 * (own == 0 and message.content["config"]["round"] == 0))
            began = time.process_time()
            while time.process_time() < began + 0.15:
                pass
            return answer(message, own=own)
    """
    server = """
        @server.main()
        def main(grid, context):
            def ask_briefly(number):
                questions = [question(node, round=number) for node in grid.get_node_ids()]
                return [facts(it)["own"] for it in grid.send_and_receive(questions, timeout=1.5)]
            report(rounds=[ask_briefly(0), ask_briefly(1)])
    """
    facts, log = facts_of(sandbox, client, server, nodes=14, before=ONE_CORE)
    assert facts["rounds"] == [list(range(1, 14))] * 2
    assert "stopped waiting for node virtual:0 to answer the query message of round 1" in log


def test_sleepers_arrive_in_the_order_of_their_own_times(sandbox):
    client = """
        @client.query()
        def query(message, context):
            time.sleep(2 - 0.5 * (own := context.node_config["partition-id"]))
            return answer(message, own=own)
    """
    server = """
        @server.main()
        def main(grid, context):
            ids, order = set(grid.push_messages(map(question, grid.get_node_ids()))), []
            while ids:
                for reply in grid.pull_messages(ids):
                    ids.remove(reply.metadata.reply_to_message_id)
                    order.append(facts(reply)["own"])
                time.sleep(0.01)
            report(order=order)
    """
    assert facts_of(sandbox, client, server, nodes=4, before=ONE_CORE)[0]["order"] == [3, 2, 1, 0]


def test_a_context_keeps_what_it_does_on_ray_and_a_message_can_be_sent_again(sandbox):
    client = """
        @client.query()
        def query(message, context):
            context.visits = getattr(context, "visits", 0) + 1
            if "history" not in context.state:
                context.state["history"] = MetricRecord({"loss": [0]})
            context.state["history"]["loss"].append(np.float32(0.5))
            kinds = [type(each).__name__ for each in context.state["history"]["loss"]]
            return answer(message, visits=context.visits, kinds=kinds)
    """
    server = """
        @server.main()
        def main(grid, context):
            questions = [question(node) for node in (*grid.get_node_ids(), 99)]
            for _ in range(3):
                replies = grid.send_and_receive(questions)
            report(last=[facts(it) for it in replies])
    """
    *answers, stranger = facts_of(sandbox, client, server, nodes=3)[0]["last"]
    assert answers == [{"visits": 3, "kinds": ["int", *["float32"] * 3]}] * 3
    assert stranger == {"code": 5, "reason": "node 99 is not registered"}


def test_a_worker_that_outgrows_its_memory_is_replaced(sandbox):
    client = """
        import ctypes
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p

        @client.query()
        def query(message, context):
            ctypes.memset(libc.malloc(30_000_000), 1, 30_000_000)
            time.sleep(0.02)
            return answer(message, pages=int(Path("/proc/self/statm").read_text().split()[1]))
    """
    limited = ["prlimit", "--rss=500000000", *ONE_CORE]
    rounds = facts_of(sandbox, client, nodes=8, before=limited)[0]["rounds"]
    pages = [each for answers in rounds for each in column(answers, "pages")]
    assert max(pages) * os.sysconf("SC_PAGE_SIZE") < 500_000_000
