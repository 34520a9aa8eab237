"""Campaigns, and a script written for stock Flower, under a real SLURM."""

import json
import os
import signal

import pytest

from campaigns.lab import Lab
from campaigns.slurm import Slurm
from harness import RELEASES, ROOT, UMBEL, Exit, Umbel, wait_until

pytestmark = pytest.mark.slurm

OLD, NEW = RELEASES
SCRIPT = ROOT / "deploy/slurm/campaign.sbatch"


@pytest.fixture
def lab(sandbox, request):
    return Lab(sandbox, getattr(request, "param", OLD))


@pytest.fixture
def slurm(sandbox, lab):
    with Slurm(sandbox, lab.release, lab.path) as slurm:
        yield slurm


def attempts(lab):
    return [(row["status"], len(row["attempts"])) for row in lab.results()]


@pytest.mark.parametrize("lab", [OLD, pytest.param(NEW, marks=pytest.mark.slow)], indirect=True)
def test_a_campaign_that_the_time_limit_cuts_off_carries_on_on_other_hosts(sandbox, lab, slurm):
    lab.write("[sweep]\nseed = [1, 2]\n[policy]\nretries = 0\nchdir = true")
    before = (lab.path / "mia.toml").read_bytes()
    lab.hold(2)
    # Without a warning signal, every process of the job gets SIGTERM at once.
    command = f"exec umbel campaign run mia.toml --slurm --scratch {sandbox.dir('scratch')}"
    command += " --interface lo --node-config extra=7 --srun-arg=--cpus-per-task=1"
    first = slurm.submit("--nodelist=n1,n2,n3", "--nodes=3", "--time=60", "--wrap", command)
    slurm.wait_for(first, lambda: lab.reached(2), "the second run")

    state = lab.state / "campaigns/mia"
    assert json.loads((state / "server.json").read_text())["tls"]
    nodes = Umbel(sandbox, state).nodes().values()
    assert {(node["name"], node["address"]) for node in nodes} == {
        ("n2", "127.0.0.1"),
        ("n3", "127.0.0.1"),
    }
    (sandbox.path / "wrong.token").write_text("wrong")
    stranger = lab.campaign("cancel", "--token-file", sandbox.path / "wrong.token")
    assert "token" in stranger.expect(Exit.FAILED).stderr

    slurm.call("scontrol", "update", f"JobId={first}", "TimeLimit=1").expect(0)
    slurm.expect(first, "TIMEOUT")
    assert lab.status()["status"] == "suspended"
    # If a node got the signal first, another attempt may have begun before the server got it.
    done, (status, count) = attempts(lab)
    assert (done, status) == (("completed", 1), "queued")
    assert "interrupted: " in lab.campaign("logs", 2, "--attempt", 1).expect(0).stdout

    lab.let_go(2)
    second = slurm.submit("--nodelist=n2,n3,n4", "--nodes=3", "--time=60", "--wrap", command)
    slurm.expect(second, "COMPLETED")
    assert lab.ledger() == [1, 2]
    assert attempts(lab) == [("completed", 1), ("completed", count + 1)]
    for row in lab.results():
        assert row["metrics"] == {
            "train.loss": pytest.approx(5 / 3),
            "train.num-examples": 3,
            "train.partitions": 2,
            "train.extra": 7,
        }
        model = state / "outputs" / row["run"] / "final_model.txt"
        assert model.read_text() == f"seed {row['config']['seed']}"
    assert (lab.path / "mia.toml").read_bytes() == before


@pytest.mark.slow
def test_two_campaigns_from_one_folder_share_the_hosts(lab, slurm):
    jobs = {}
    for seed, name in enumerate(["one", "two"]):
        lab.write(f"seed = {seed}", name)
        lab.hold(seed)
    for name in ["one", "two"]:
        jobs[name] = slurm.submit("--nodelist=n1,n2", "--nodes=2", SCRIPT, f"{name}.toml")
    for seed, job in enumerate(jobs.values()):
        slurm.wait_for(job, lambda seed=seed: lab.reached(seed), "both runs to be at work")
    for seed, job in enumerate(jobs.values()):
        lab.let_go(seed)
        slurm.expect(job, "COMPLETED")

    assert lab.ledger() == [0, 1]
    listed = lab.start("campaign", "status", "--format", "json").expect(0).json()
    assert {(c["name"], c["status"]) for c in listed} == {(name, "completed") for name in jobs}
    assert [lab.results(name)[0]["nodes"] for name in jobs] == [1, 1]


@pytest.mark.slow
def test_on_the_warning_it_requeues_itself_and_then_starts_no_run_that_cannot_finish(lab, slurm):
    lab.write("[sweep]\nseed = [1, 2]")
    lab.hold(2)
    job = slurm.submit("--nodes=2", "--time=60", SCRIPT, "mia.toml")
    slurm.wait_for(job, lambda: lab.reached(2), "the second run")
    # The script asks for the warning two minutes before the limit.
    slurm.call("scontrol", "update", f"JobId={job}", "TimeLimit=3").expect(0)
    slurm.wait_for(job, lambda: "requeueing" in slurm.output(job), "the warning")
    wait_until(lambda: slurm.show(job)["JobState"] == "PENDING", "the job to be in the queue")
    slurm.call("scontrol", "update", f"JobId={job}", "TimeLimit=60").expect(0)
    lab.let_go(2)
    slurm.expect(job, "COMPLETED")
    assert (slurm.show(job)["Restarts"], lab.ledger()) == ("1", [1, 2])
    assert "its job got SIGUSR1" in lab.campaign("logs", 2, "--attempt", 1).expect(0).stdout

    job = slurm.submit("--nodes=2", "--time=60", SCRIPT, "mia.toml", "seed=3", "--time-margin=1h")
    slurm.expect(job, "FAILED")
    assert slurm.show(job)["ExitCode"] == "4:0"
    assert "0 s left for runs" in slurm.output(job)
    assert "not requeued, since this job finished no run" in slurm.output(job)
    assert attempts(lab) == [("completed", 1), ("completed", 2), ("queued", 0)]


@pytest.mark.slow
def test_a_killed_step_is_started_again_and_its_run_has_all_nodes(lab, slurm):
    lab.write("seed = 1")
    lab.hold(1)
    job = slurm.submit("--nodes=3", SCRIPT, "mia.toml")
    slurm.wait_for(job, lambda: lab.reached(1), "the run")
    slurm.call("scancel", "--signal=KILL", f"{job}.0").expect(0)
    slurm.wait_for(job, lambda: "starting it again" in slurm.output(job), "the step's end")
    lab.let_go(1)
    slurm.expect(job, "COMPLETED")
    (row,) = lab.results()
    assert (row["nodes"], row["metrics"]["train.num-examples"]) == (2, 3)


def test_a_script_for_stock_flower_works_and_its_next_job_starts_clean(sandbox, lab, slurm):
    (slurm.bin / "flower-superlink").symlink_to(UMBEL)
    fleet, control, *appio = (sandbox.reserve_port() for _ in range(4))
    with (lab.path / "pyproject.toml").open("a") as project:
        project.write(f'[tool.flwr.federations.cluster]\naddress = "127.0.0.1:{control}"\n')
        project.write("insecure = true\n")
    words = [ROOT / "tests/campaigns/by_hand.sbatch", fleet, control]
    words += [" ".join(map(str, appio)), lab.desk]

    def umbel(*words):
        command = [UMBEL, *words, "--server", f"127.0.0.1:{control}", "--insecure"]
        process = sandbox.run("umbel", [*command, "--format", "json"])
        return process.json() if process.status == 0 else []

    def start(seed):
        """Stands in for the script's sleep."""
        job = slurm.submit(*words, seed)
        slurm.wait_for(job, lambda: sum(bool(n["last_pull"]) for n in umbel("nodes")) == 2, "nodes")
        (lab.desk / "nodes-are-up").touch()
        return job

    lab.hold(1)
    first = start(1)
    slurm.wait_for(first, lambda: lab.reached(1), "the first run")
    lab.pack()
    waiting = umbel("run", lab.path / "app.fab", "--nodes", "absent")["id"]
    (state,) = (sandbox.flwr_home("slurm") / "umbel").iterdir()
    # A server that gets to hear of the job's end fails its running run by itself.
    os.kill(json.loads((state / "server.json").read_text())["pid"], signal.SIGKILL)
    slurm.call("scancel", first).expect(0)
    slurm.expect(first, "CANCELLED")
    (lab.desk / "nodes-are-up").unlink()
    lab.let_go(1)

    second = start(2)
    slurm.expect(second, "COMPLETED")
    assert "seed 2 had 2 replies" in slurm.output(second)
    assert lab.ledger() == [2]
    runs = list(Umbel(sandbox, state).runs().values())
    interrupted = ("failed", f"interrupted: SLURM job {first} ended")
    assert [(run["status"], run["details"]) for run in runs[1:]] == [interrupted] * 2
    assert (runs[0]["status"], runs[1]["id"]) == ("completed", waiting)
