"""A ClientApp that fails costs one error reply, which says why."""

import pytest

from harness import RELEASES, Cluster, Exit, Sandbox, report_in, write_app

NEWEST = RELEASES[-1]
CLIENT = """
    import ctypes, signal

    def fail(how, message, state):
        if how == "raise":
            raise ValueError("no data \\udcff")
        if how == "exit":
            sys.exit(3)
        if how == "quit":
            os._exit(0)
        if how == "segfault":
            ctypes.string_at(0)
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "huge":
            return Message(RecordDict({"metrics": MetricRecord({"n": 2**70})}), reply_to=message)
        if how == "state":
            state["count"] = 2**70
            return answer(message)

    @client.query()
    def query(message, context):
        state = context.state.config_records.setdefault("state", ConfigRecord({"count": 0}))
        state["count"] += 1
        if how := message.content["config"]["how"]:
            return fail(how, message, state)
        return answer(message, count=state["count"])
"""
SERVER = """
    @server.main()
    def main(grid, context):
        report(answers=[ask(grid, how=how)[0] for how in ("", context.run_config["how"], "")])
"""
pytestmark = pytest.mark.xdist_group("crashes")


@pytest.fixture(scope="module", params=["fresh", "warm"])
def cluster(request, tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp(request.param)) as sandbox:
        yield Cluster(sandbox, NEWEST, nodes=1, runner=request.param)


@pytest.mark.parametrize(
    ("how", "code", "phrases", "last_count"),
    [
        ("raise", 2, ["<class 'ValueError'>:<'no data ?'>\nTraceback", "in fail"], 3),
        ("exit", 2, ["<class 'SystemExit'>:<'3'>", "in fail"], 3),
        ("nothing", 2, ["must return Message"], 3),
        ("quit", 2, ["the ClientApp exited with status 0"], 2),
        ("segfault", 2, ["killed by signal 11 (SIGSEGV)\nTraceback", "in fail"], 2),
        ("killed", 8, ["killed by signal 9"], 2),
        ("huge", 2, ["'n' does not fit into 64 bits"], 3),
        ("state", 2, ["'count' does not fit into 64 bits"], 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_run_goes_on_with_the_nodes_state(cluster, how, code, phrases, last_count):
    run = cluster.submit(write_app(cluster.sandbox, CLIENT, SERVER, config={"how": ""}), how=how)
    ended = cluster.umbel.wait(run)

    first, error, last = report_in(cluster.umbel.logs(run))["answers"]
    assert (first, error["code"], last) == ({"count": 1}, code, {"count": last_count})
    assert [phrase for phrase in phrases if phrase not in error["reason"]] == []
    assert "worker.py" not in error["reason"]
    assert (ended["error_replies"], bool(ended["short"])) == (1, how == "killed")
    why = cluster.umbel.call("why", run).expect(0).stdout
    assert phrases[0].partition("\n")[0] in why


def test_an_app_that_cannot_be_loaded_is_explained(cluster):
    app = write_app(cluster.sandbox, "import not_installed", SERVER, config={"how": ""})
    run = cluster.submit(app)
    assert "No module named 'not_installed'" in cluster.umbel.wait(run, Exit.FAILED)["details"]
    assert report_in(cluster.umbel.logs(run))["answers"][0]["code"] == 1


def test_a_node_whose_flwr_is_broken_is_explained(sandbox):
    (sandbox.dir("shadow") / "numpy.py").write_text("raise ImportError('this numpy is damaged')")
    cluster = Cluster(sandbox, NEWEST, nodes=1, env={"PYTHONPATH": str(sandbox.dir("shadow"))})
    run = cluster.submit(write_app(sandbox, CLIENT, SERVER, config={"how": ""}))
    assert cluster.umbel.wait(run, Exit.FAILED)["short"]
    assert "this numpy is damaged" in cluster.umbel.call("why", run).expect(0).stdout
