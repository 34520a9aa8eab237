"""A campaign's attempts go on from one another."""

import json
import os
import shutil
import signal

import pytest

from campaigns.slurm import Slurm
from harness import RELEASES, ROOT, UMBEL, Exit, Flwr, Umbel, wait_until, write_app
from resuming.props import TENACIOUS, Desk, outcome

OLD = RELEASES[0]


class Campaign:
    """Its first run is unbroken, and its second is there to be interrupted."""

    def __init__(self, sandbox, desk, policy="", app=TENACIOUS, **config):
        self.sandbox = sandbox
        self.lab = sandbox.dir("lab")
        self.umbel = Umbel(sandbox, self.lab / ".umbel/campaigns/mia", OLD)
        shutil.copy(
            app if app.is_file() else Flwr(sandbox, OLD, "127.0.0.1:1").build(app),
            self.lab / "app.fab",
        )
        second = {"desk": str(desk.path), **({"lead": 2.0, "pause": 0.05} | config)}
        lines = ['name = "mia"', 'app = "app.fab"', f"[policy]\n{policy}", "[[runs]]"]
        lines += [
            f"{key} = {json.dumps(config[key])}" for key in ("api", "rounds") if key in config
        ]
        lines += ["[[runs]]", *(f"{key} = {json.dumps(value)}" for key, value in second.items())]
        (self.lab / "mia.toml").write_text("\n".join(lines))

    def start(self, *words, verb="run"):
        command = [UMBEL, "campaign", verb, "mia.toml", *words]
        return self.sandbox.start("umbel", command, release=OLD, cwd=self.lab)

    def results(self):
        return self.start("--format", "json", verb="results").expect(0).json()

    def expect_twins(self, details=""):
        whole, broken = self.results()
        assert (broken["status"], broken["details"]) == ("completed", details)
        assert (broken["metrics"], broken["rounds"]) == (whole["metrics"], whole["rounds"])
        assert (
            outcome(self.umbel, broken["run"])["report"]
            == outcome(self.umbel, whole["run"])["report"]
        )
        return broken


@pytest.mark.parametrize("blow", ["SIGTERM", "SIGKILL"])
def test_the_next_job_goes_on_where_the_last_was_ended(sandbox, blow):
    desk = Desk(sandbox, "client-7")
    campaign = Campaign(
        sandbox, desk, "retries = 0", api="server_fn" if blow == "SIGKILL" else "strategy"
    )
    job = campaign.start("--local", 4)
    desk.wait_for("client-7")
    job.terminate() if blow == "SIGTERM" else job.kill_tree()
    desk.release("client-7")
    campaign.start("--local", 4).expect(Exit.COMPLETED)

    row = campaign.expect_twins()
    assert 0 < row["resumed_after"] < 7
    # The first attempt alone has slept that long.
    assert row["seconds"] > 2
    assert not list((campaign.lab / ".umbel").glob("campaigns/mia/umbel.checkpoints/*"))


def test_a_round_that_lost_a_client_app_is_in_no_checkpoint(sandbox):
    desk = Desk(sandbox, "client-7")
    campaign = Campaign(sandbox, desk)
    job = campaign.start("--local", 4)
    os.kill(desk.wait_for("client-7"), signal.SIGKILL)
    desk.release("client-7")
    job.expect(Exit.COMPLETED)
    row = campaign.expect_twins()
    assert (len(row["attempts"]), 0 < row["resumed_after"] < 7) == (2, True)


def test_the_warning_signal_brings_a_checkpoint_at_the_end_of_the_round(sandbox):
    desk = Desk(sandbox, "client-7")
    campaign = Campaign(sandbox, desk, "retries = 0", lead=0.0, pause=0.0)
    job = campaign.start("--local", 4)
    desk.wait_for("client-7")
    job.send(signal.SIGUSR1)
    wait_until(lambda: list(campaign.lab.glob(".umbel/campaigns/mia/apps/*/warned")), "the warning")
    desk.release("client-7")
    job.expect(Exit.TIMED_OUT)
    campaign.start("--local", 4).expect(Exit.COMPLETED)
    row = campaign.expect_twins()
    assert row["resumed_after"] == 7
    (last,) = [run for run in campaign.umbel.json("runs") if run["id"] == row["run"]]
    assert (last["resumed"]["messages_matched"], last["resumed"]["replies_matched"]) == (True, True)


@pytest.mark.parametrize(
    ("policy", "flags", "line"),
    [
        ("resume = false", [], "attempt 2\n"),
        ("", ["--no-resume"], "attempt 2\n"),
        (
            "",
            ["--node-config=x=1", "--changed-app=mix"],
            "because its fingerprint or config has changed",
        ),
    ],
    ids=["policy", "flag", "fingerprint"],
)
def test_an_attempt_starts_over_when_it_is_told_to_or_something_has_changed(
    sandbox, policy, flags, line
):
    desk = Desk(sandbox, "server-4")
    campaign = Campaign(sandbox, desk, policy, rounds=5)
    job = campaign.start("--local", 2)
    desk.wait_for("server-4")
    job.terminate()
    desk.release("server-4")
    campaign.start("--local", 2, *flags).expect(Exit.COMPLETED)
    row = campaign.expect_twins(f"it started over, {line}" if "because" in line else "")
    assert row["resumed_after"] is None
    assert line in campaign.umbel.logs(row["run"])


FILES = {
    "client": """
        @client.train()
        def train(message, context):
            path = Path(f"client_{context.node_config['partition-id']}.txt")
            path.write_text((path.read_text() if path.exists() else "") + "x")
            metrics = MetricRecord({"num-examples": 1, "length": len(path.read_text())})
            content = RecordDict({"arrays": message.content["arrays"], "metrics": metrics})
            return Message(content, reply_to=message)
    """,
    "server": """
        from flwr.serverapp.strategy import FedAvg

        @server.main()
        def main(grid, context):
            is_doomed = context.run_config["desk"] and os.environ["UMBEL_ATTEMPT"] == "1"
            afford_every_checkpoint()
            Path("rounds.csv").write_text("round\\n")
            strategy = FedAvg(fraction_evaluate=0)
            strategy.best = Path("best").absolute()

            def evaluate(number, arrays):
                with open("rounds.csv", "a") as file:
                    print(number, file=file)
                if number == 1:
                    strategy.best = Path("best_1").absolute()
                    strategy.best.write_text("the best")
                if number == 4 and is_doomed:
                    os.kill(os.getpid(), 9)

            strategy.start(grid, ArrayRecord([np.zeros(1)]), 5, evaluate_fn=evaluate)
            report(best=strategy.best.read_text(), is_here=strategy.best.parent == Path.cwd())
    """,
}


def test_an_attempt_has_the_files_of_the_last_as_they_were_at_its_checkpoint(sandbox):
    app = write_app(sandbox, **FILES, config={"desk": "", "lead": 0.0, "pause": 0.0})
    campaign = Campaign(sandbox, Desk(sandbox), app=app)
    campaign.start("--local", 2).expect(Exit.COMPLETED)
    row = campaign.expect_twins()
    assert row["resumed_after"]
    outputs = campaign.lab / ".umbel/campaigns/mia/outputs" / row["run"]
    files = {path.name: path.read_text() for path in outputs.iterdir() if path.suffix != ".npz"}
    assert files == {
        "best_1": "the best",
        "client_0.txt": "xxxxx",
        "client_1.txt": "xxxxx",
        "rounds.csv": "round\n0\n1\n2\n3\n4\n5\n",
    }


@pytest.mark.slurm
def test_a_run_goes_on_on_other_hosts(sandbox):
    desk = Desk(sandbox, "client-7")
    campaign = Campaign(sandbox, desk, "retries = 0")
    command = "exec umbel campaign run mia.toml --slurm --interface lo --nodes-per-host 2"
    with Slurm(sandbox, OLD, campaign.lab) as slurm:
        job = slurm.submit("--nodelist=n1,n2,n3", "--nodes=3", "--wrap", command)
        slurm.wait_for(job, (desk.path / "reached-client-7").exists, "round 7")
        slurm.call("scancel", job).expect(0)
        slurm.expect(job, "CANCELLED")
        desk.release("client-7")
        job = slurm.submit("--nodelist=n2,n3,n4", "--nodes=3", "--wrap", command)
        slurm.expect(job, "COMPLETED")
    assert campaign.expect_twins()["resumed_after"]


@pytest.mark.slurm
@pytest.mark.slow
def test_a_run_three_times_as_long_as_its_jobs_limit_ends_by_requeues_alone(sandbox):
    campaign = Campaign(sandbox, Desk(sandbox), "retries = 0", rounds=90, pause=4.0)
    flags = ["--nodes=3", "--time=2", "--signal=B:USR1@30", "--requeue"]
    with Slurm(sandbox, OLD, campaign.lab) as slurm:
        job = slurm.submit(*flags, ROOT / "deploy/slurm/campaign.sbatch", "mia.toml")
        wait_until(
            lambda: slurm.show(job)["JobState"] in ("COMPLETED", "FAILED", "TIMEOUT"),
            "its end",
            3000,
        )
        assert slurm.show(job)["JobState"] == "COMPLETED", slurm.output(job)
        assert int(slurm.show(job)["Restarts"]) >= 3
    assert campaign.expect_twins()["seconds"] > 360
