"""Code from an account that is not an admin is kept away from all that is the server's."""

import json
from textwrap import dedent
from urllib.parse import urlsplit

import psutil
import pytest

from harness import RELEASES, SNIPPET, UMBEL, Exit, Flwr, Server, Umbel, report_in, write_app
from harness.apps import run_config_flags
from harness.old_kernel import ON_OLD_KERNEL
from harness.runner import write_wheel
from harness.wire import fab_bytes
from storage.props import pulled

OLDEST, NEWEST = RELEASES

# Runs each expression in `attempts`, and reports those that worked.
TRY_EACH = """
import resource, signal, socket, subprocess
worked = []
for name, attempt in attempts.items():
    try:
        eval(attempt)
        worked.append(name)
    except (OSError, subprocess.CalledProcessError):
        pass
report(worked=worked, env=dict(os.environ))
"""


class Lab:
    """A server with accounts, an admin and a submitter."""

    def __init__(self, sandbox, release, *flags, **options):
        self.sandbox, self.release = sandbox, release
        self.server = Server(sandbox, release, "--auth", *flags, **options).start()
        self.admin = Umbel(sandbox, self.server.dir, release)
        self.token = sandbox.path / "student.token"
        self.token.write_text(self.admin.call("token", "create", "student").expect(0).stdout)

    @property
    def fab(self):
        return Flwr(self.sandbox, self.release, self.server.address).build(SNIPPET)

    def as_student(self, *words):
        return self.admin.call(*words, "--token-file", self.token)

    def attempt(self, attempts):
        """Return the student's run, and its report."""
        flags = run_config_flags({"code": f"attempts = {attempts!r}{TRY_EACH}"})
        run = self.as_student("run", self.fab, *flags).expect(0).stdout.strip()
        self.admin.wait(run)
        return run, report_in(self.admin.logs(run))


@pytest.mark.parametrize("runner", ["fresh", "stock"])
def test_a_submitters_app_reaches_only_its_own_files(sandbox, release, runner):
    data, secret = sandbox.dir("data"), sandbox.dir("data/keys") / "superexec"
    (data / "set.csv").write_text("1,2")
    secret.write_text("a secret inside a readable folder")
    flags = ["--app-readable", data, "--superexec-auth-secret-file", secret]
    lab = Lab(sandbox, release, "--runner", runner, *flags)
    state, pid, done = lab.server.dir, lab.server.process.pid, sandbox.path / "done"
    code = dedent(f"""
        Path(os.environ["UMBEL_RUN_DIR"], "model").write_text("private")
        Path("final_model.pt").write_text("private")
        report()
        wait_for("{done}")
    """)
    other = lab.admin.submit(lab.fab, code=code)
    lab.admin.wait_for_log(other, "end of report")
    sockets = psutil.Process(pid).net_connections()
    (port,) = {s.laddr.port for s in sockets if s.status == "LISTEN"} - {lab.server.port}
    # This call needs no token in older releases, so only the listener can refuse it.
    call_other = f"""__import__("grpc").insecure_channel("127.0.0.1:{port}").unary_unary(
        "/flwr.proto.ServerAppIo/GetNodes").future(b"").details()"""
    allowed = {
        "data": f"open('{data}/set.csv').read()",
        "own folder": "Path('model.txt').write_text('mine')",
        "temporary": "__import__('shutil').copy('model.txt', __import__('tempfile').gettempdir())",
        "child": "subprocess.run(['sh', '-c', 'echo > /dev/null'], check=True)",
        "lock": "__import__('multiprocessing').Lock()",
        "call": f"Path('answer').write_text({call_other})",
        "chmod, to no effect": f"os.chmod('{state}/admin.token', 0o666)",
    }
    refused = {
        "admin token": f"open('{state}/admin.token').read()",
        "by a child": f"subprocess.run(['cat', '{state}/admin.token'], check=True)",
        "through proc": f"open('/proc/{pid}/root{state}/admin.token').read()",
        "by a link": f"os.link('{state}/admin.token', 'link')",
        "secret": f"open('{secret}').read()",
        "database": f"open('{state}/umbel.db', 'rb').read()",
        "truncate": f"os.truncate('{state}/umbel.db', 0)",
        "marker": f"open('{state}/new', 'w')",
        "outputs": f"open('{state}/outputs/{other}/model').read()",
        "working directory": f"open('{lab.server.cwd}/final_model.pt').read()",
        "write data": f"open('{data}/set.csv', 'a')",
        "flwr itself": "open(__import__('flwr').__file__, 'a')",
        "variables": f"open('/proc/{pid}/environ').read()",
        "memory": f"open('/proc/{pid}/mem', 'rb')",
        "signal": f"os.kill({pid}, signal.SIGCONT)",
        "shim": "os.kill(os.getppid(), signal.SIGCONT)",
        "limits": f"resource.prlimit({pid}, resource.RLIMIT_CORE, (0, 0))",
    }
    run, report = lab.attempt(allowed | refused)

    assert report["worked"] == list(allowed)
    assert (state / "admin.token").stat().st_mode & 0o777 == 0o600
    outputs = pulled(sandbox, lab.admin, run)
    assert outputs["model.txt"] == b"mine"
    assert b"another user or program" in outputs["answer"]
    done.touch()
    lab.admin.wait(other)


# The oldest `flwr-serverapp` cannot speak TLS, which a server from `umbel init` demands.
@pytest.mark.parametrize(("runner", "release"), [("fresh", OLDEST), ("stock", NEWEST)], ids=str)
def test_an_executor_confines_a_submitters_app_too(sandbox, runner, release):
    state, token, shown = sandbox.path / "state", sandbox.path / "token", sandbox.path / "shown"
    sandbox.run("init", [UMBEL, "init", "--dir", state]).expect(0)
    sandbox.start("server", [UMBEL, "serve", "--dir", state, "--port", 0, "--isolation", "process"])
    command = [UMBEL, "executor", "--dir", state, "--runner", runner]
    command += ["--app-readable", sandbox.path]
    executor = sandbox.start("executor", command, release=release, env={"UMBEL_TOKEN": "secret"})
    executor.wait_for_output("claiming runs")
    admin, secret = Umbel(sandbox, state), (state / "admin.token").read_text()
    token.write_text(admin.call("token", "create", "student").expect(0).stdout)
    shown.touch()
    allowed = {
        "readable": f"open('{shown}').read()",
        "own folder": "Path('model.txt').write_text('mine')",
        # The shim, which is not confined, writes to this file when the app has ended.
        "link": f"(alive.parent.mkdir(parents=True), alive.symlink_to('{state}/admin.token'))",
    }
    refused = {
        "admin token": f"open('{state}/admin.token').read()",
        "secret": f"open('{state}/superexec.secret').read()",
        "variable": "os.stat('/' if 'UMBEL_TOKEN' in os.environ else '')",
        "write": f"open('{shown}', 'a')",
        "signal": f"os.kill({executor.pid}, signal.SIGCONT)",
    }
    server = dedent(f"""
        @server.main()
        def main(grid, context):
            global alive
            lineage = Path(os.environ["UMBEL_CHECKPOINT_DIR"]).parent
            alive, attempts = lineage / f"writes/alive/{{context.run_id}}", {allowed | refused!r}
            exec({TRY_EACH!r}, globals(), locals())
    """)
    submitted = admin.call("run", write_app(sandbox, server=server), "--token-file", token)
    run = submitted.expect(0).stdout.strip()
    admin.wait(run)

    assert report_in(admin.logs(run))["worked"] == list(allowed)
    assert pulled(sandbox, admin, run) == {"model.txt": b"mine"}
    assert (state / "admin.token").read_text() == secret


def test_a_submitters_virtual_nodes_are_confined_too(sandbox):
    lab = Lab(sandbox, OLDEST)
    client = f"""
        @client.query()
        def query(message, context):
            Path(os.environ["UMBEL_RUN_DIR"], "own").write_text("mine")
            # CUDA does not start without naming its threads.
            Path(f"/proc/self/task/{{os.getpid()}}/comm").write_text("cuda-EvtHandlr")
            return answer(message, token=open("{lab.server.dir}/admin.token").read())
    """
    server = """
        @server.main()
        def main(grid, context):
            report(answers=ask(grid))
    """
    process = lab.as_student("run", write_app(sandbox, client, server), "--simulate=1", "--wait")
    (answer,) = report_in(process.stdout)["answers"]
    assert "PermissionError" in answer["reason"]
    assert "admin.token" in answer["reason"]
    (run,) = lab.admin.runs()
    assert pulled(sandbox, lab.admin, run) == {"nodes/0/own": b"mine"}


def test_a_submitters_simulation_is_resumed_and_stays_confined_when_an_admin_does_that(sandbox):
    lab = Lab(sandbox, OLDEST)
    client = """
        @client.train()
        def train(message, context):
            count = context.state.get("seen", {"count": 0})["count"] + 1
            context.state["seen"] = MetricRecord({"count": count})
            metrics = MetricRecord({"num-examples": 1, "count": count})
            content = RecordDict({"arrays": message.content["arrays"], "metrics": metrics})
            return Message(content, reply_to=message)
    """
    server = f"""
        from flwr.serverapp.strategy import FedAvg

        @server.main()
        def main(grid, context):
            afford_every_checkpoint()

            def evaluate(number, arrays):
                if (number, os.environ["UMBEL_ATTEMPT"]) == (3, "1"):
                    os._exit(1)

            start = FedAvg(fraction_evaluate=0).start
            result = start(grid, ArrayRecord([np.zeros(1)]), 3, evaluate_fn=evaluate)
            report(count=result.train_metrics_clientapp[3]["count"])
            open("{lab.server.dir}/admin.token")
    """
    lab.as_student("run", write_app(sandbox, client, server), "--simulate=2", "--wait")
    (first,) = lab.admin.runs()
    last = lab.admin.wait(lab.admin.json("resume", first)["id"], Exit.FAILED)
    assert (last["resumed"]["run"], last["owner"]) == (first, "student")
    assert report_in(lab.admin.logs(last["id"])) == {"count": 3}
    assert "Permission denied" in last["details"]

    lab.admin.wait(other := lab.admin.submit(lab.fab, code="1 / 0"), Exit.FAILED)
    assert "is not yours" in lab.as_student("resume", other).stderr


def test_a_submitters_campaign_stays_confined_when_an_admin_extends_it(sandbox):
    lab = Lab(sandbox, NEWEST)
    code = json.dumps(f"open('{lab.server.dir}/admin.token')")
    file = sandbox.path / "mia.toml"
    file.write_text(f'name = "mia"\napp = "{lab.fab}"\nconfig.code = {code}\n')
    lab.as_student("campaign", "run", file, "seed=1").expect(Exit.FAILED)
    lab.admin.call("campaign", "run", file, "seed=1,2").expect(Exit.FAILED)
    rows = lab.admin.json("campaign", "results", "mia")
    assert ["Permission denied" in row["details"] for row in rows] == [True, True]


@pytest.mark.postgres
def test_no_app_inherits_the_database_and_a_submitters_cannot_dial_it(sandbox, postgres_url):
    url = urlsplit(postgres_url)
    secrets = {"UMBEL_DATABASE": postgres_url, "UMBEL_TOKEN": "t", "PGPASSWORD": "p"}
    secrets["DB_PASSWORD"] = url.password
    secrets |= dict.fromkeys(("UMBEL_S3_SESSION_TOKEN", "COPY_OF_IT"), "temporary")
    lab = Lab(sandbox, NEWEST, env=secrets | {"WANDB_PROJECT": "kept"})
    dial = "socket.create_connection(('127.0.0.1', {}))".format
    _, confined = lab.attempt({"server": dial(lab.server.port), "database": dial(url.port)})
    assert confined["worked"] == ["server"]

    run = lab.admin.submit(lab.fab, code="report(env=dict(os.environ))")
    lab.admin.wait(run)
    for report in (confined, report_in(lab.admin.logs(run))):
        assert report["env"].keys() & {*secrets, "WANDB_PROJECT"} == {"WANDB_PROJECT"}


def assert_only_admins_submit(lab, remedy):
    fab = lab.sandbox.path / "app.fab"
    fab.write_bytes(fab_bytes())
    refusal = lab.as_student("run", fab).expect(Exit.FAILED).stderr
    assert remedy in refusal
    assert "--isolation process" in refusal
    assert lab.admin.runs() == {}
    lab.admin.submit(fab)


def test_a_host_that_cannot_confine_takes_code_only_from_admins(sandbox):
    lab = Lab(sandbox, None, wrapper=ON_OLD_KERNEL)
    assert_only_admins_submit(lab, "with Landlock enabled")


@pytest.mark.postgres
def test_so_does_a_server_whose_arguments_show_its_password(sandbox, postgres_url):
    lab = Lab(sandbox, None, "--database", postgres_url)
    assert_only_admins_submit(lab, "--database-password-file")


def test_a_denied_access_names_its_path_and_the_flag_that_would_allow_it(sandbox):
    data, closed = sandbox.dir("data"), sandbox.dir("closed")
    (closed / "set.csv").write_text("1,2")
    lab = Lab(sandbox, NEWEST, "--app-readable", data)
    for code, said in [
        (
            f"open('{closed}/set.csv')",
            f"reading {closed}/set.csv; an admin can allow that with --app-readable",
        ),
        (
            f"open('{data}/new', 'w')",
            f"writing {data}/new; an admin can allow that with --app-writable",
        ),
    ]:
        run = lab.as_student("run", lab.fab, *run_config_flags({"code": code})).stdout.strip()
        assert said in lab.admin.wait(run, Exit.FAILED)["details"]
    silent = {"code": f"__import__('glob').glob('{closed}/*')"}
    run = lab.as_student("run", lab.fab, *run_config_flags(silent)).stdout.strip()
    assert "has gone on without data that it asked for" in lab.admin.wait(run)["details"]


def test_a_submitters_dependencies_are_installed_once_and_only_if_they_are_missing(sandbox):
    write_wheel(wheels := sandbox.dir("wheels"))
    no_network = {"UV_DEFAULT_INDEX": f"http://127.0.0.1:{sandbox.reserve_port()}/simple"}
    lab = Lab(sandbox, NEWEST, "--app-readable", wheels, installs_dependencies=True, env=no_network)
    server = """
        @server.main()
        def main(grid, context):
            from importlib.metadata import distributions
            found = [len(list(distributions(name=it))) for it in ("declared", "numpy", "flwr")]
            report(found=found)
    """

    def run(*dependencies, tail=""):
        app = write_app(sandbox, server=server, dependencies=dependencies, tail=tail)
        log = lab.as_student("run", app, "--wait").expect(0).output
        return report_in(log)["found"], log.count("installing the app's dependencies")

    assert run("flwr") == run("flwr[simulation]>=1.20", "NumPy>=1.26") == ([0, 1, 1], 0)
    tail = f'[tool.uv]\nno-index = true\nfind-links = ["{wheels}"]'
    for installations in (1, 0):
        assert run("flwr", "numpy", "declared", tail=tail) == ([1, 1, 1], installations)
