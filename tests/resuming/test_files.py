"""After an interruption, a run's files are those of an unbroken run, and nobody else's are lost."""

from textwrap import dedent, indent

import pytest

from harness import RELEASES, UMBEL, Cluster, Exit, report_in, start_node, wait_until, write_app
from resuming.props import Desk, resumed
from resuming.test_campaigns import Campaign

OLD = RELEASES[0]
CLIENT = """
    @client.train()
    def train(message, context):
        number = message.content["config"]["server-round"]
        partition, metrics = context.node_config["partition-id"], {{"num-examples": 1}}
{}
        content = {{"arrays": message.content["arrays"], "metrics": MetricRecord(metrics)}}
        return Message(RecordDict(content), reply_to=message)
"""
SERVER = """
    import datetime, gzip, shutil, sqlite3, subprocess, zipfile
    from flwr.serverapp.strategy import FedAvg

    @server.main()
    def main(grid, context):
        afford_every_checkpoint()
        output, facts = Path(os.environ["UMBEL_RUN_DIR"]), {{}}
        attempt = int(os.environ["UMBEL_ATTEMPT"])
{}
        def evaluate(number, arrays):
{}
            if context.run_config["desk"] and (attempt, number) in {}:
                os.kill(os.getpid(), 9)

        strategy = FedAvg(fraction_evaluate=0)
        result = strategy.start(grid, ArrayRecord([np.zeros(1)]), 6, evaluate_fn=evaluate)
{}
        report(last=dict(result.train_metrics_clientapp[6]), **facts)
"""
PERSONAL = """
    own = Path(FOLDER, f"personal-{partition}")
    own.write_text((own.read_text() if own.exists() else "") + "x")
    metrics["steps"] = len(own.read_text())
"""
ROUNDS = "0\n1\n2\n3\n4\n5\n6\n"


def app(sandbox, before="", during="", after="", client="", kills=((1, 4),)):
    """A run with a `desk` is killed at each attempt and round in `kills`."""

    def block(text, depth):
        return indent(dedent(text), "    " * depth)

    server = SERVER.format(block(before, 2), block(during, 3), kills, block(after, 2))
    config = {"desk": "", "lead": 0.0, "pause": 0.0}
    return write_app(sandbox, CLIENT.format(block(client, 2)), server, config=config)


def tree(folder):
    """A link has its target, and a folder has `None`."""
    found = {}
    for path in folder.rglob("*"):
        name = str(path.relative_to(folder))
        if not name.startswith(".umbel") and path.suffix != ".npz":
            is_file = path.is_file() and not path.is_symlink()
            link = path.is_symlink() and f"-> {path.readlink()}"
            found[name] = path.read_text() if is_file else link or None
    return found


@pytest.fixture(scope="module")
def cluster(shared_sandbox, release):
    return Cluster(shared_sandbox, release)


@pytest.fixture
def folder(cluster, request):
    """One of the user's, in the server's working directory."""
    (made := cluster.server.cwd / request.node.originalname).mkdir()
    return made


def killed(cluster, **parts):
    return cluster.umbel.wait(cluster.submit(app(cluster.sandbox, **parts), desk="x"), Exit.FAILED)


def outputs(cluster, run):
    return cluster.server.dir / "outputs" / run["id"]


def test_a_dated_folder_stays_the_first_attempts_through_two_interruptions(cluster):
    before = """
        dated = output / datetime.datetime.now().strftime("%Y-%m-%d/%H-%M-%S.%f")
        dated.mkdir(parents=True)
        log, unrestored = open(dated / "open", "w"), [dated / "late", Path.cwd]
    """
    during = """
        print(number, file=log)
        with open(dated / "rounds", "a") as file:
            print(number, file=file)
    """
    after = "unrestored[0].write_text(dated.name)"
    first = killed(cluster, before=before, during=during, after=after, kills=((1, 3), (2, 5)))
    (dated,) = outputs(cluster, first).glob("*/*")
    last = resumed(cluster.umbel, resumed(cluster.umbel, first, Exit.FAILED))
    assert (bool(last["resumed"]), last["details"]) == (True, "")
    (kept,) = outputs(cluster, last).glob("*/*")
    assert tree(kept) == {"open": ROUNDS, "rounds": ROUNDS, "late": dated.name}


@pytest.mark.parametrize(
    ("before", "during", "name"),
    [
        ("log = gzip.open(output / 'log.gz', 'wt')", "log.write('x')", "GzipFile keeps log.gz"),
        ("log = zipfile.ZipFile(output / 'all.zip', 'w')", "", "ZipFile keeps all.zip"),
        ("log = os.open(output / 'raw', os.O_WRONLY | os.O_CREAT)", "os.write(log, b'x')", "raw"),
    ],
    ids=["compressed", "archive", "descriptor"],
)
def test_a_stream_that_could_not_go_on_is_named_after_round_1(cluster, before, during, name):
    run = killed(cluster, before=before, during=during, kills=((1, 2),))
    assert f"{name} open for writing" in run["no_checkpoint"]
    assert not run["checkpoint"]


def test_a_plain_run_sets_back_what_it_has_written_and_nothing_else(cluster, folder):
    mine = {"table": "old\n", "stale": "stale", "late": "late", "notes": "notes"}
    for name, text in mine.items():
        (folder / name).write_text(text)
    before = f"""
        here = Path({folder.name!r})
        (here / "made").mkdir(exist_ok=True)
        with open(here / "table", "a") as file:
            print("header", file=file)
    """
    during = """
        subprocess.run(f"echo {number} >> {here}/table", shell=True, check=True)
        if number == 1:
            (here / "stale").unlink()
            (here / "draft").mkdir()
            (here / "draft/model").write_text("1")
            (here / "draft").rename(here / "best")
        if number == 4:
            (here / "late").write_text((here / "late").read_text() + " 4")
            (here / "made/once").mkdir()
            (here / "best").rename(here / "final")
    """
    first = killed(cluster, before=before, during=during)
    (folder / "made/plot").write_text("the user's")
    (folder / "notes").write_text("more notes")
    last = resumed(cluster.umbel, first)
    assert (bool(last["resumed"]), last["details"]) == (True, "")
    assert tree(folder) == {
        "table": f"old\nheader\n{ROUNDS}",
        "late": "late 4",
        "notes": "more notes",
        "made": None,
        "made/once": None,
        "made/plot": "the user's",
        "final": None,
        "final/model": "1",
    }
    replaced = cluster.server.dir / "runs" / last["id"] / "replaced"
    assert str(replaced) in cluster.umbel.logs(last["id"])
    assert (replaced / folder.name / "table").read_text() == "old\nheader\n0\n1\n2\n3\n4\n"


def appending_to(path):
    return f"with open({str(path)!r}, 'a') as file: print(number, file=file)"


def test_a_plain_run_is_refused_while_someone_elses_change_is_in_its_way(cluster, folder):
    first = killed(cluster, during=f"{appending_to(folder / 'a')}\n{appending_to(folder / 'b')}")
    (folder / "a").write_text("edited")
    before = tree(folder)
    for _ in range(2):
        refusal = cluster.umbel.call("resume", first["id"]).expect(Exit.FAILED).stderr
        assert f"someone else has changed {folder / 'a'}," in refusal
        assert tree(folder) == before
    (folder / "a").rename(folder / "mine")
    assert resumed(cluster.umbel, first)["resumed"]
    assert tree(folder) == {"a": ROUNDS, "b": ROUNDS, "mine": "edited"}


def test_the_code_before_the_training_destroys_no_file_that_has_come_since(cluster, folder):
    before = f"import shutil; shutil.rmtree('{folder}/out', True); os.mkdir('{folder}/out')"
    first = killed(cluster, before=before, during=appending_to(folder / "out/log"))
    (folder / "out/notes").write_text("mine")
    refusal = resumed(cluster.umbel, first, Exit.FAILED)["cannot_resume"]
    assert refusal.startswith(f"the code before the training has changed {folder / 'out/notes'},")
    assert tree(folder / "out") == {"log": ROUNDS[: 2 * first["checkpoint"] + 2], "notes": "mine"}
    (folder / "out/notes").unlink()
    assert resumed(cluster.umbel, first)["resumed"]
    assert tree(folder / "out") == {"log": ROUNDS}


def test_a_numbered_folder_stays_the_runs_own_though_another_run_has_added_one(cluster, folder):
    before = f"own = Path('{folder}', 'exp%d' % len(os.listdir('{folder}'))); own.mkdir()"
    during = "with open(own / 'log', 'a') as file: print(number, file=file)"
    after = f"facts['all'] = sorted(os.listdir('{folder}'))"
    first = killed(cluster, before=before, during=during, after=after)
    (folder / "exp1").mkdir()
    (folder / "exp1/log").write_text("other")
    last = resumed(cluster.umbel, first)
    assert last["resumed"]
    assert tree(folder) == {"exp0": None, "exp0/log": ROUNDS, "exp1": None, "exp1/log": "other"}
    assert report_in(cluster.umbel.logs(last["id"]))["all"] == ["exp0", "exp1"]


def test_a_plain_run_without_checkpoints_starts_over_without_its_files(cluster, folder):
    before = "unsavable = (it for it in range(9))"
    first = killed(cluster, before=before, during=f"next(unsavable)\n{appending_to(folder / 'a')}")
    assert resumed(cluster.umbel, first)["started_over"]
    assert tree(folder) == {"a": ROUNDS}


def test_links_of_both_kinds_and_a_dated_folder_end_as_in_an_unbroken_run(cluster, folder):
    far = cluster.sandbox.dir("far")
    (folder / "logs").symlink_to(far)
    (folder / "mine").touch()
    (folder / "twin").hardlink_to(folder / "mine")
    (folder / "day-1").mkdir()
    before = f"""
        here = Path({folder.name!r})
        (here / f"day-{{attempt}}" / f"at-{{attempt}}").mkdir(parents=True)
    """
    during = """
        for name in ("logs/log", "mine", "made"):
            with open(here / name, "a") as file:
                print(number, file=file)
        if number == 1:
            os.link(here / "made", here / "best")
    """
    assert resumed(cluster.umbel, killed(cluster, before=before, during=during))["resumed"]
    assert tree(far) == {"log": ROUNDS}
    logs = dict.fromkeys(["mine", "twin", "made", "best"], ROUNDS)
    assert tree(folder) == logs | {"logs": f"-> {far}", "day-1": None, "day-1/at-1": None}


def test_starting_over_leaves_only_what_someone_else_has_changed(cluster, folder):
    first = killed(cluster, during=f"{appending_to(folder / 'a')}\n{appending_to(folder / 'b')}")
    (folder / "a").write_text("edited\n")
    resumed(cluster.umbel, first, Exit.COMPLETED, "--start-over")
    assert tree(folder) == {"a": f"edited\n{ROUNDS}", "b": ROUNDS}


def test_an_attempt_that_fails_before_its_training_leaves_the_checkpoints_files(cluster, folder):
    first = killed(cluster, before="assert attempt != 2", during=appending_to(folder / "log"))
    resumed(cluster.umbel, first, Exit.FAILED)
    assert tree(folder) == {"log": ROUNDS[: 2 * first["checkpoint"] + 2]}
    assert resumed(cluster.umbel, first)["resumed"]
    assert tree(folder) == {"log": ROUNDS}


@pytest.mark.parametrize("nodes", [["--local", 2], ["--simulate", 2]], ids=["real", "virtual"])
def test_the_clients_of_a_plain_run_find_their_files_as_at_the_checkpoint(sandbox, nodes):
    lab, fab = sandbox.dir("lab"), app(sandbox, client=PERSONAL.replace("FOLDER", "'.'"))

    def call(*words):
        return sandbox.run("umbel", [UMBEL, *words], release=OLD, cwd=lab)

    call("run", fab, *nodes, "--run-config", "desk='x'").expect(Exit.FAILED)
    (first,) = call("runs", "--format", "json").json()
    assert call("resume", first["id"], "--wait", "--format", "json").expect(0).json()["resumed"]
    assert tree(lab) == {"personal-0": "xxxxxx", "personal-1": "xxxxxx"}


def test_files_beside_the_code_come_back_too(cluster):
    before = "log = Path(__file__).with_name('log')"
    during = "with open(log, 'a') as file: print(number, file=file)"
    first = killed(cluster, before=before, during=during, after="facts['log'] = log.read_text()")
    last = resumed(cluster.umbel, first)
    assert last["resumed"]
    assert report_in(cluster.umbel.logs(last["id"]))["log"] == ROUNDS


def test_a_mirror_gets_its_links_folders_and_deletions_back(sandbox):
    during = """
        with open("data/history", "a") as file:
            print(number, file=file)
        if number == 1:
            os.mkdir("plots")
            os.remove("data/unwanted")
            os.rename("first", "second")
            os.symlink("second", "best")
    """
    after = """
        facts.update(here=sorted(os.listdir()), data=sorted(os.listdir("data")))
        facts.update(best=os.readlink("best"), history=Path("data/history").read_text())
    """
    fab = app(sandbox, "Path('first').touch()", during, after)
    campaign = Campaign(sandbox, Desk(sandbox), "shared = []", app=fab)
    (data := campaign.lab / "data").mkdir()
    (data / "history").write_text("old\n")
    (data / "unwanted").touch()
    campaign.start("--local", 2).expect(Exit.COMPLETED)
    row = campaign.expect_twins()
    assert row["resumed_after"]
    assert report_in(campaign.umbel.logs(row["run"]))["history"] == f"old\n{ROUNDS}"
    assert tree(data) == {"history": "old\n", "unwanted": ""}


def test_a_log_in_a_shared_folder_has_each_round_once(sandbox):
    before = """
        os.makedirs("data", exist_ok=True)
        log = Path("data", f"log-{bool(context.run_config['desk'])}")
    """
    during = "with open(log, 'a') as file: print(number, file=file)"
    campaign = Campaign(sandbox, Desk(sandbox), app=app(sandbox, before, during))
    campaign.start("--local", 2).expect(Exit.COMPLETED)
    assert campaign.expect_twins()["resumed_after"]
    assert tree(campaign.lab / "data") == {"log-False": ROUNDS, "log-True": ROUNDS}


def test_a_file_that_another_run_wrote_to_meanwhile_is_not_set_back(cluster, folder):
    log, desk = folder / "log", Desk(cluster.sandbox, "server")
    during = f"""
        {appending_to(log)}
        while number == 4 and Path({str(desk.path)!r}, "hold-server").exists():
            time.sleep(0.05)
    """
    run = cluster.submit(app(cluster.sandbox, during=during), desk="x")
    wait_until(lambda: log.exists() and "4" in log.read_text(), "round 4")
    cluster.train(app(cluster.sandbox, during=appending_to(log)))
    desk.release("server")
    cluster.umbel.wait(run, Exit.FAILED)
    refusal = cluster.umbel.call("resume", run).expect(Exit.FAILED).stderr
    assert f"someone else has changed {log}," in refusal
    assert log.read_text() == f"0\n1\n2\n3\n4\n{ROUNDS}"


def restart_a_node_in_round_3(sandbox, client):
    """Return the cluster and the run. The ClientApp has written its files when its node dies."""
    cluster, desk = Cluster(sandbox, OLD), Desk(sandbox)
    hold = f"""
    desk = Path({str(desk.path)!r})
    if (number, partition) == (3, 0) and not (desk / "reached-client").exists():
        # Without Umbel's variables, this write is not undone.
        subprocess.run("echo 1 > new; mv new reached-client", shell=True, cwd=desk, env={{}})
        time.sleep(3600)
    """
    run = cluster.submit(app(sandbox, client=f"\n    import subprocess{client}{hold}"))
    desk.wait_for("client")
    cluster.nodes[0].kill_tree()
    start_node(sandbox, OLD, cluster.server.address, 0, 2)
    return cluster, cluster.umbel.wait(run)


@pytest.mark.parametrize("where", ["os.environ['UMBEL_RUN_DIR']", "'.'"], ids=["run", "working"])
def test_a_message_that_comes_again_does_not_find_its_first_trys_files(sandbox, where):
    client = f"""{PERSONAL}
    with open(log := Path(FOLDER, f"log-{{partition}}"), "a") as file:
        print(number, file=file)
    Path(FOLDER, f"round-{{partition}}-{{number}}").mkdir()
    metrics["lines"] = len(log.read_text().split())
    """
    cluster, run = restart_a_node_in_round_3(sandbox, client.replace("FOLDER", where))
    assert (run["short"], run["details"]) == (None, "")
    assert report_in(cluster.umbel.logs(run["id"]))["last"] == {"steps": 6, "lines": 6}


def test_a_jobs_node_that_restarts_undoes_its_first_try_too(sandbox):
    mark = sandbox.path / "killed"
    client = f"""{PERSONAL.replace("FOLDER", "os.environ['UMBEL_RUN_DIR']")}
    if (number, partition) == (3, 0) and not os.path.exists("{mark}"):
        import subprocess
        # Without Umbel's variables, this write is not undone.
        subprocess.run(["/bin/touch", "{mark}"], env={{}})
        fork_server = Path(f"/proc/{{os.getppid()}}/stat").read_text()
        os.kill(int(fork_server.rpartition(")")[2].split()[1]), 9)
        time.sleep(3600)
    """
    command = [UMBEL, "run", app(sandbox, client=client), "--local", 2]
    log = sandbox.run("umbel", command, release=OLD).expect(0).stdout
    assert mark.exists()
    assert report_in(log)["last"] == {"steps": 6}


def test_a_first_try_that_cannot_be_undone_makes_the_run_short(sandbox):
    with (sandbox.path / "huge").open("wb") as sparse:
        sparse.truncate(2 << 30)
    client = "\n    if partition == 0: open('huge', 'r+b', buffering=0).write(bytes([number]))"
    _, run = restart_a_node_in_round_3(sandbox, client)
    assert f"no copy of {sandbox.path / 'huge'} could be kept" in run["short"]
