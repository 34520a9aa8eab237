"""`umbel run --local` does its own run and no other."""

from harness import RELEASES, SNIPPET, UMBEL, Flwr, Server, Umbel
from harness.apps import run_config_flags
from storage.props import pulled

OLDEST, NEWEST = RELEASES


def test_two_at_once_leave_a_stopped_servers_queue_alone(sandbox):
    server = Server(sandbox, None, "--isolation", "process").start()
    umbel, fab = Umbel(sandbox, server.dir), Flwr(sandbox, OLDEST, server.address).build(SNIPPET)
    queued = umbel.submit(fab)
    server.stop()

    meeting = sandbox.dir("meeting")
    code = f"""Path("{meeting}", str(seed)).touch(); wait_for(Path("{meeting}", str(3 - seed)))
Path(os.environ["UMBEL_RUN_DIR"], "model").write_text(str(seed)); print("seed", seed)"""
    # A shell that is set up for the standing server.
    env = {"UMBEL_DIR": str(server.dir), "UMBEL_DATABASE": str(server.dir / "umbel.db")}
    env["UMBEL_TOKEN"] = "of-another-server"

    def start(seed):
        flags = run_config_flags({"code": code, "seed": seed})
        command = [UMBEL, "run", fab, "--local", 1, "--format", "json", *flags]
        return sandbox.start(f"job-{seed}", command, release=OLDEST, env=env)

    jobs = [start(1), start(2)]
    first, second = (job.expect(0).json()["id"] for job in jobs)
    statuses = {run: record["status"] for run, record in umbel.runs().items()}
    assert statuses == {queued: "pending", first: "completed", second: "completed"}
    assert "seed 2" in umbel.logs(second)
    assert umbel.wait(first)["id"] == first
    assert pulled(sandbox, umbel, first) == {"model": b"1"}
    assert (server.dir / "outputs" / second / "model").read_text() == "2"
    assert "left out: the state of 2 servers" in umbel.call("backup", "state.tar").expect(0).stderr
