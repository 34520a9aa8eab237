"""Campaigns on virtual nodes, and nodes that share the hosts and GPUs of a SLURM job."""

import json
import os
import re
import signal

import pytest

from campaigns.slurm import Slurm
from harness import RELEASES, UMBEL, Exit, Gate, Umbel, report_in, wait_until
from simulation.apps import column, describing

OLD = RELEASES[0]
COMMAND = "exec umbel campaign run c.toml --slurm --interface lo"


class Study:
    def __init__(self, sandbox):
        self.path, self.gate = sandbox.dir("study"), Gate(sandbox)
        self.umbel = Umbel(sandbox, self.path / ".umbel")
        self._sandbox, self._app = sandbox, describing(sandbox, self.gate)

    def write(self, body=""):
        (self.path / "c.toml").write_text(f'name = "c"\napp = {json.dumps(str(self._app))}\n{body}')

    def start(self, *flags, env=None):
        command = [UMBEL, "campaign", "run", "c.toml", *flags]
        return self._sandbox.start("umbel", command, release=OLD, cwd=self.path, env=env)

    def rows(self):
        return self.umbel.json("campaign", "results", "c")

    def answers(self):
        """Those of each run's last round."""
        return [report_in(self.umbel.logs(row["run"]))["last"] for row in self.rows()]


@pytest.fixture
def study(sandbox):
    return Study(sandbox)


@pytest.fixture
def slurm(sandbox, study):
    with Slurm(sandbox, OLD, study.path, gpus={"n2": 2, "n3": 2, "n4": 2}) as slurm:
        yield slurm


def test_concurrent_simulations_have_workers_of_their_own(sandbox, study):
    study.write("sweep.seed = [1, 2]\npolicy.concurrency = 2\n[simulation]")
    study.gate.hold(3, 11)
    driver = study.start("--local=12", "--node-cpus=1")

    def are_both_held():
        runs = Umbel(sandbox, study.path / ".umbel/campaigns/c").call("runs", "--format=json")
        whys = [
            study.umbel.call("why", run["id"]).stdout for run in json.loads(runs.stdout or "[]")
        ]
        return [bool(re.search(r"virtual:11\S* took", why)) for why in whys] == [True] * 2

    driver.wait_for(are_both_held, "both runs to work on the same partition at once")
    study.gate.release(3, 11)
    driver.expect(0)

    first, second = study.answers()
    assert column(first, "id") == column(second, "id")
    assert column(first, "count") == column(second, "count") == [3] * 12
    assert set(column(first, "pid")).isdisjoint(column(second, "pid"))
    assert [row["nodes"] for row in study.rows()] == [12, 12]

    other = study.start("--local=12", "--engine=ray")
    assert "--engine (umbel, now ray)" in other.expect(Exit.USAGE).stderr


def test_a_run_whose_worker_was_killed_is_done_again(study):
    study.write("[simulation]\nnum-supernodes = 5")
    study.gate.hold(2, 3)
    driver = study.start("--local=1")
    worker = study.gate.wait_for(2, 3)
    os.kill(worker, signal.SIGSTOP)
    study.gate.release(2, 3)
    os.kill(worker, signal.SIGKILL)
    assert "virtual node 3" in driver.expect(0).stderr
    assert [len(row["attempts"]) for row in study.rows()] == [2]
    assert column(study.answers()[0], "count") == [3] * 5


# A job with two GPUs on one host. From SLURM 23.11, srun binds GPUs to tasks as this variable says.
LATER_SLURM = {
    "scontrol": """case "$*" in *hostnames*) echo n1;;
        *) printf 'JobId=1\\n Nodes=n1 CPU_IDs=0-1 Mem=0 GRES=gpu:2(IDX:0-1)\\n';; esac""",
    "squeue": "echo 1 UNLIMITED",
    "srun": """while [ "${1#--}" != "$1" ]; do shift; done
        export CUDA_VISIBLE_DEVICES=0,1 SLURM_NTASKS=1
        [ -z "$SLURM_TRES_BIND$SLURM_OF_TOMORROW$SITE_BINDS" ] || CUDA_VISIBLE_DEVICES=0
        exec "$@" """,
}


def start_in_later_slurm(sandbox, study, *flags, **variables):
    for name, script in LATER_SLURM.items():
        (program := sandbox.dir("slurm") / name).write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
    job = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "n1", "SLURMD_NODENAME": "n1"}
    env = job | variables | {"PATH": f"{program.parent}:{OLD.bin}:{os.defpath}"}
    return study.start("--slurm", "--interface=lo", *flags, env=env)


def test_no_variable_narrows_a_step_and_apps_still_see_them_all(sandbox, study):
    study.write()
    asked = {"SLURM_TRES_BIND": "gres/gpu:per_task:1", "SLURM_OF_TOMORROW": "1"}
    start_in_later_slurm(sandbox, study, "--node-gpus=1", SLURM_NTASKS="2", **asked).expect(0)
    (answers,) = study.answers()
    assert column(answers, "gpus") == ["0", "1"]
    assert (asked | {"SLURM_NTASKS": "1"}).items() <= answers[0]["job"].items()
    assert not any("WITHHELD" in name for name in answers[0]["job"])


def test_a_step_that_sees_fewer_gpus_than_the_job_has_is_refused(sandbox, study):
    study.write()
    job = start_in_later_slurm(sandbox, study, "--node-gpus=1", SITE_BINDS="1")
    assert "has 2 GPUs on n1, but its step there sees 1" in job.expect(Exit.FAILED).stderr


@pytest.mark.slurm
def test_a_simulation_fills_the_gpus_of_all_hosts_and_outlasts_a_killed_one(study, slurm):
    study.write("sweep.seed = [1, 2]\n[simulation]\nnum-supernodes = 12")
    study.gate.hold(2, 11)
    command = f"{COMMAND} --node-gpus 1 --node-cpus 1 --use-server-host"
    job = slurm.submit("--nodelist=n2,n3,n4", "--nodes=3", "--gpus=6", "--wrap", command)
    slurm.wait_for(job, lambda: (study.gate.path / "reached-2-11").exists(), "the first run")
    steps = slurm.call("squeue", "--steps", "--noheader", "--format=%j %i").expect(0).stdout
    slurm.call("scancel", "--signal=KILL", dict(map(str.split, steps.splitlines()))["umbel-n4"])
    slurm.wait_for(job, lambda: "starting it again" in slurm.output(job), "the step's end")
    study.gate.release(2, 11)
    slurm.expect(job, "COMPLETED")

    assert "node n4" in slurm.output(job)
    assert [len(row["attempts"]) for row in study.rows()] == [2, 1]
    for answers in study.answers():
        assert column(answers, "partition") == list(range(12))
        assert column(answers, "count") == [3] * 12
        assert column(answers, "host") == ["n2"] * 4 + ["n3"] * 4 + ["n4"] * 4
    rounds = report_in(study.umbel.logs(study.rows()[1]["run"]))["rounds"]
    seats = {(answer["host"], answer["gpus"]) for answer in rounds[0]}
    assert seats == {(host, gpu) for host in ("n2", "n3", "n4") for gpu in "01"}


@pytest.mark.slurm
def test_real_nodes_share_the_gpu_hosts_of_a_heterogeneous_job(study, slurm):
    study.write()
    script = study.path / "job.sh"
    script.write_text(f"#!/bin/sh\n{COMMAND} --node-gpus 1")
    parts = ["--nodelist=n1", ":", "--nodelist=n2", "--gpus=2", ":", "--nodelist=n3", "--gpus=1"]
    slurm.expect(slurm.submit(*parts, script), "COMPLETED")
    (answers,) = study.answers()
    assert [(a["partition"], a["partitions"], a["host"], a["gpus"]) for a in answers] == [
        (0, 3, "n2", "0"),
        (1, 3, "n2", "1"),
        (2, 3, "n3", "0"),
    ]


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("asked", "flags", "seen"),
    [
        ("--gpus=4", "", ["0,1"]),
        ("--gpus=4", "--srun-arg=--gpus=1", ["0"]),
        ("--gres=gpu:2", "--node-gpus 1", ["0", "1"]),
        ("--gpus-per-node=2", "--node-gpus 0.5 --nodes-per-host 3", ["0", "1", "0"]),
        ("--gpus-per-task=1 --ntasks-per-node=2", "--node-gpus 1", ["0", "1"]),
    ],
)
def test_each_way_of_asking_for_gpus(study, slurm, asked, flags, seen):
    study.write()
    job = slurm.submit(
        "--nodelist=n2,n3", "--nodes=2", *asked.split(), "--wrap", f"{COMMAND} {flags}"
    )
    slurm.expect(job, "COMPLETED")
    assert column(study.answers()[0], "gpus") == seen


@pytest.mark.slurm
def test_a_job_of_one_host_whose_preemption_costs_no_retry(study, slurm):
    study.write("policy.retries = 0")
    study.gate.hold(2, 0)
    job = slurm.submit("--nodelist=n2", "--gpus=2", "--wrap", COMMAND)
    slurm.wait_for(job, lambda: (study.gate.path / "reached-2-0").exists(), "the run")
    # This reaches every process of the steps, and spares the job's script.
    slurm.call("scancel", "--signal=TERM", job).expect(0)
    slurm.wait_for(job, lambda: "starting it again" in slurm.output(job), "the step's end")
    study.gate.release(2, 0)
    slurm.expect(job, "COMPLETED")
    assert [len(row["attempts"]) for row in study.rows()] == [2]
    assert [(answer["host"], answer["gpus"]) for answer in study.answers()[0]] == [("n2", "0,1")]


@pytest.mark.slurm
@pytest.mark.slow
def test_the_second_task_of_an_array_is_told_what_to_do(study, slurm):
    study.write()
    study.gate.hold(1, 0)
    command = f"{COMMAND} --nodes-per-host 2"
    slurm.submit("--array=0-1", "--output=array.out", "--open-mode=append", "--wrap", command)
    output = study.path / "array.out"
    wait_until(lambda: output.exists() and "add %1 to --array" in output.read_text(), "the advice")
    study.gate.release(1, 0)
    wait_until(lambda: not slurm.call("squeue", "--noheader").stdout, "the other task")
    assert column(study.answers()[0], "partition") == [0, 1]
