"""A campaign's later ServerApps are forked, and are as new processes would be."""

import json
import signal

from harness import RELEASES, UMBEL, Umbel, report_in, wait_until, write_app
from harness.process import is_alive

CLIENT = """
    @client.query()
    def query(message, context):
        return answer(message, order=list({"alpha", "beta", "gamma", "delta"}))
"""
SERVER = """
    import atexit, resource, signal, subprocess

    calls = []

    @server.main()
    def main(grid, context):
        calls.append(1)
        atexit.register(Path("at-exit").touch)
        is_forked = b"fork_server" in Path("/proc/self/cmdline").read_bytes()
        # Without this, the short runs could all be over before any is forked.
        time.sleep(0 if is_forked else 1)
        with open("said", "w") as file:
            subprocess.run("echo $UMBEL_RUN_DIR; echo changed > kept.txt", shell=True, stdout=file)
        report(
            is_forked=is_forked,
            draws=[random.random(), np.random.rand(), np.random.default_rng().random()],
            same={
                "calls": calls,
                "nodes": ask(grid),
                "variables": sorted(os.environ),
                "files": resource.getrlimit(resource.RLIMIT_NOFILE),
                "signals": [str(signal.getsignal(it))[:20] for it in signal.valid_signals()],
                "leads": os.getpgid(0) == os.getpid(),
                "input": sys.stdin.read(),
                "is_own_folder": os.environ["UMBEL_RUN_DIR"] in Path("said").read_text(),
                "parent": Path(f"/proc/{os.getppid()}/cmdline").read_text().split("\\0")[:2],
            },
        )
        if is_forked and context.run_config["hang"]:
            Path(context.run_config["hang"]).write_text(str(os.getpid()))
            time.sleep(600)
"""


def start(sandbox, hang=""):
    folder, app = (
        sandbox.dir("study"),
        write_app(sandbox, CLIENT, SERVER, config={"seed": 0, "hang": hang}),
    )
    (folder / "kept.txt").write_text("mine")
    settings = f"app = {json.dumps(str(app))}\nsweep.seed = {list(range(12))}\npolicy.retries = 0"
    (folder / "c.toml").write_text(f'name = "c"\n{settings}\n[simulation]')
    command = [UMBEL, "campaign", "run", "c.toml", "--local=2", "--node-cpus=1"]
    return folder, sandbox.start("umbel", command, release=RELEASES[0], cwd=folder)


def test_a_forked_server_app_differs_from_a_new_one_only_in_its_random_numbers(sandbox):
    folder, driver = start(sandbox)
    driver.expect(0)
    umbel = Umbel(sandbox, folder / ".umbel")
    runs = [row["run"] for row in umbel.json("campaign", "results", "c")]
    first, *_, last = facts = [report_in(umbel.logs(run)) for run in runs]

    assert (first["is_forked"], last["is_forked"]) == (False, True)
    assert [each["same"] for each in facts] == [first["same"]] * 12
    assert len({draw for each in facts for draw in each["draws"]}) == 3 * 12
    assert (folder / "kept.txt").read_text() == "mine"
    assert len(list(folder.glob(".umbel/**/outputs/*/at-exit"))) == 12


def test_a_forked_server_app_ends_with_its_command(sandbox):
    note = sandbox.path / "pid"
    _, driver = start(sandbox, note)
    driver.wait_for(lambda: note.exists() and note.read_text(), "a forked ServerApp")
    driver.send(signal.SIGTERM)
    wait_until(lambda: not is_alive(int(note.read_text())), "the ServerApp to end")
