"""The runner with releases of flwr beyond those served, and with an app's dependencies."""

import shutil

import pytest

from harness import (
    LEGACY,
    RELEASES,
    UMBEL,
    Cluster,
    Exit,
    Release,
    Server,
    Umbel,
    model_digest,
    report_in,
    start_node,
    write_app,
)
from harness.layout import ROOT
from harness.runner import write_wheel

NEWEST = RELEASES[-1]
ASKING = """
    @server.main()
    def main(grid, context):
        report(answers=ask(grid))
"""
ANSWERING = """
    @client.query()
    def query(message, context):
        return answer(message, is_native="_umbel_runner.client.worker" in sys.modules)
"""


def run_locally(sandbox, release, app, *flags, env=None):
    return sandbox.run("umbel", [UMBEL, "run", app, "--local", 2, *flags], release=release, env=env)


@pytest.mark.parametrize(
    "version",
    ["1.18.0", *(pytest.param(v, marks=pytest.mark.slow) for v in ("1.19.0", "1.20.0", "nightly"))],
)
def test_other_releases_give_the_same_model(sandbox, version):
    logs = [
        run_locally(sandbox, release, LEGACY).expect(0).stdout
        for release in (Release(version).installed(), RELEASES[0])
    ]
    assert model_digest(logs[0]) == model_digest(logs[1])
    assert "runner: fresh" in logs[0]
    assert "umbel: warning" not in logs[0]


def future_release(sandbox):
    """The variables of an environment that has the newest flwr under a later number."""
    bin_ = sandbox.dir("future/bin")
    for program in NEWEST.bin.glob("fl*"):
        shutil.copy(program, bin_)
    sandbox.dir("future/lib/python3/site-packages/flwr-1.99.0.dist-info")
    return {"PATH": f"{bin_}:/usr/bin:/bin"}


def test_a_newer_release_is_used_if_it_passes_the_self_check(sandbox):
    app = write_app(sandbox, ANSWERING, ASKING)
    log = run_locally(sandbox, None, app, env=future_release(sandbox)).expect(0).stdout
    assert report_in(log) == {"answers": [{"is_native": True}] * 2}


@pytest.mark.full
def test_flowers_processes_are_used_if_it_does_not(sandbox):
    change = "import flwr.serverapp; flwr.serverapp.Grid.broadcast = None"
    (sandbox.dir("changed") / "sitecustomize.py").write_text(change)
    env = future_release(sandbox) | {"PYTHONPATH": str(sandbox.dir("changed"))}
    command = [UMBEL, "run", write_app(sandbox, ANSWERING, ASKING), "--local", 1]
    log = sandbox.run("umbel", command, env=env).expect(0).stdout
    assert report_in(log) == {"answers": [{"is_native": False}]}
    assert "runner: stock, because flwr 1.99.0 fails the runner's self-check" in log
    assert "Grid has new methods: broadcast" in log


@pytest.mark.parametrize("runner", ["fresh", pytest.param("stock", marks=pytest.mark.full)])
def test_a_newer_release_may_drop_the_old_home_of_a_name(sandbox, runner):
    change = "import flwr.server; del flwr.server._LAZY_EXPORTS['ServerApp']"
    (sandbox.dir("changed") / "sitecustomize.py").write_text(change)
    env = future_release(sandbox) | {"PYTHONPATH": str(sandbox.dir("changed"))}
    server = "from flwr.serverapp import ServerApp\nserver = ServerApp()\n"
    server += "server.main()(lambda grid, context: print('has run'))"
    app = write_app(sandbox, files={"written/server.py": server})
    log = run_locally(sandbox, None, app, f"--runner={runner}", env=env).expect(0).stdout
    assert f"runner: {runner}" in log
    assert "has run" in log


def test_the_self_check_covers_each_name_that_is_imported_on_demand(sandbox):
    script = """if True:
        from umbel.runner.compat import on_demand
        from umbel.runner.server import check

        def refusal():
            try:
                check.main(None)
            except ImportError as error:
                return str(error)

        assert refusal() is None
        for name, places in list(on_demand._PLACES.items()):
            on_demand._PLACES[name] = "flwr:moved"
            del vars(on_demand)[name]
            assert "moved" in refusal(), name
            on_demand._PLACES[name] = places
            getattr(on_demand, name)
        del on_demand.History.add_loss_centralized
        print(refusal())
    """
    command, env = [NEWEST.bin / "python", "-c", script], {"PYTHONPATH": str(ROOT / "python")}
    told = sandbox.run("python", command, env=env).expect(0).stdout
    assert "History has no add_loss_centralized" in told


@pytest.mark.slow
def test_a_training_that_should_stop_has_the_same_end_and_figures_when_resumed(sandbox):
    client = """
        @client.train()
        def train(message, context):
            (weights,) = message.content["arrays"].to_numpy_ndarrays()
            metrics = MetricRecord({"num-examples": 1, "size": float(weights[0])})
            content = RecordDict({"arrays": ArrayRecord([weights + 1]), "metrics": metrics})
            return Message(content, reply_to=message)
    """
    server = """
        from flwr.serverapp.strategy import FedAvg

        class Patience:
            left = 6

            def __call__(self, number, result):
                if number == 4 and os.environ["UMBEL_ATTEMPT"] == "1":
                    os.kill(os.getpid(), 9)
                self.left -= 1
                return self.left == 0

        @server.main()
        def main(grid, context):
            afford_every_checkpoint()
            strategy, model = FedAvg(fraction_evaluate=0), ArrayRecord([np.zeros(1)])
            result = strategy.start(grid, model, 50, should_stop=Patience())
            (weights,) = result.arrays.to_numpy_ndarrays()
            report(model=weights.tolist(), rounds=list(result.train_metrics_clientapp))
    """
    nightly = Release("nightly").installed()
    command = [UMBEL, "run", write_app(sandbox, client, server), "--simulate", 2]
    sandbox.run("umbel", command, release=nightly).expect(Exit.FAILED)
    umbel = Umbel(sandbox, sandbox.path / ".umbel", nightly)
    (first,) = umbel.runs()
    log = umbel.call("resume", first).expect(0).stdout
    assert "after round" in log
    assert report_in(log) == {"model": [6.0], "rounds": [1, 2, 3, 4, 5, 6]}
    (second,) = set(umbel.runs()) - {first}
    figures = [row for row in umbel.json("metrics", second) if not row["node"]]
    sizes = [(row["round"], row["values"]["size"]) for row in figures]
    assert sizes == [(number, number - 1) for number in range(1, 7)]


def test_the_environment_behind_a_version_managers_shims_is_found(sandbox):
    shims = sandbox.dir("pyenv/shims")
    for name in ("python3", "flwr-serverapp", "flower-supernode"):
        (shims / name).write_text(f'#!/bin/sh\nexec {NEWEST.bin / name} "$@"')
        (shims / name).chmod(0o755)
    app, env = write_app(sandbox, ANSWERING, ASKING), {"PATH": f"{shims}:/usr/bin:/bin"}
    log = run_locally(sandbox, None, app, env=env).expect(0).stdout
    assert report_in(log) == {"answers": [{"is_native": True}] * 2}


def test_dependencies_are_installed_once_for_each_app_where_that_is_allowed(sandbox):
    write_wheel(sandbox.dir("wheels"))
    (sandbox.path / "uv.toml").write_text(
        f'no-index = true\nfind-links = ["{sandbox.dir("wheels")}"]'
    )
    env = {"UV_CONFIG_FILE": str(sandbox.path / "uv.toml"), "UV_CACHE_DIR": str(sandbox.dir("uv"))}
    server = Server(sandbox, NEWEST, env=env, installs_dependencies=True).start()
    umbel, allow = Umbel(sandbox, server.dir), "--allow-runtime-dependency-installation"
    allowed = start_node(sandbox, NEWEST, server.address, 0, 2, allow, env=env)
    start_node(sandbox, NEWEST, server.address, 1, 2, env=env)
    umbel.wait_for_ready_nodes(2)
    client = """
        import declared

        @client.query()
        def query(message, context):
            return answer(message, number=declared.ANSWER)
    """
    app = write_app(sandbox, client, "\n    import declared" + ASKING, dependencies=["declared"])

    for installations in (1, 0):
        umbel.wait(run := umbel.submit(app))
        first, second = report_in(umbel.logs(run))["answers"]
        assert first == {"number": 42}
        assert "No module named 'declared'" in second["reason"]
        assert umbel.logs(run).count("installing the app's dependencies") == installations
    assert allowed.stderr.count("installing the app's dependencies") == 1

    run = umbel.submit(write_app(sandbox, server=ASKING, dependencies=["nowhere"]))
    assert "nowhere" in umbel.wait(run, Exit.FAILED)["details"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--node-config", "a=b"], "--node-config: `a=b` is not a number"),
        (["--node-config", "a=[1]"], "must be a bool, an integer, a float or a string"),
        (["--runner", "warm", "--", "flower-supernode"], "cannot be used with"),
        (["--runner", "hot"], "possible values: fresh, warm, stock"),
    ],
)
def test_a_nodes_mistaken_flags_are_named(sandbox, words, cause):
    node = sandbox.run("node", [UMBEL, "node", "--name", "a", *words], release=NEWEST)
    assert cause in node.expect(Exit.USAGE).stderr


def test_a_node_without_flwr_says_so(sandbox):
    node = sandbox.run("node", [UMBEL, "node", "--name", "a"], env={"PATH": "/nowhere"})
    assert "flwr is not on PATH" in node.expect(Exit.USAGE).stderr


def test_node_config_keeps_its_types(sandbox):
    cluster = Cluster(sandbox, NEWEST, nodes=0)
    pairs = "rate=1e-3 is.on=true path='/a b'"
    start_node(sandbox, NEWEST, cluster.server.address, 0, 1, "--node-config", pairs)
    cluster.umbel.wait_for_ready_nodes(1)
    client = """
        @client.query()
        def query(message, context):
            return answer(message, **context.node_config)
    """
    (config,) = cluster.report(write_app(sandbox, client, ASKING))["answers"]
    assert config == {
        "partition-id": 0,
        "num-partitions": 1,
        "rate": 0.001,
        "is.on": True,
        "path": "/a b",
    }
