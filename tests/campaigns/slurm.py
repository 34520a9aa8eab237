"""A real SLURM with four nodes on this machine, for one test."""

import os
import shutil
import socket
import tempfile
from pathlib import Path

from harness import UMBEL, wait_until

NODES = ("n1", "n2", "n3", "n4")
_UNDER_WAY = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING", "REQUEUED")
_PATH = f"{os.environ['PATH']}:/usr/sbin"
_CONFIG = """\
ClusterName=umbel
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
# A requeued job waits for its last credentials to expire.
AuthInfo=socket={dir}/munge.socket,cred_expire=20
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={dir}/state
SlurmdSpoolDir={dir}/%n
SlurmctldPidFile={dir}/slurmctld.pid
SlurmdPidFile={dir}/%n.pid
SlurmdLogFile={logs}/%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=2
MessageTimeout=60
ReturnToService=2
GresTypes=gpu
PartitionName=all Nodes=ALL Default=YES
"""


def _program(name):
    path = shutil.which(name, path=_PATH)
    assert path, f"{name} is not installed; on Debian: slurmctld slurmd slurm-client munge"
    return path


class Slurm:
    """Jobs run with `release` and umbel on their PATH, in `cwd`. Any `gpus` are fakes."""

    def __init__(self, sandbox, release, cwd, gpus=None):
        self._gpus = gpus or {}
        self._sandbox = sandbox
        self._cwd = cwd
        # Short, because sockets live in it.
        self._dir = Path(tempfile.mkdtemp(prefix="slurm"))
        self._jobs = []
        self.bin = sandbox.dir("bin")
        (self.bin / "umbel").symlink_to(UMBEL)
        self._env = {
            "SLURM_CONF": str(self._dir / "slurm.conf"),
            "PATH": f"{self.bin}:{release.bin}:{Path(_program('srun')).parent}:{os.defpath}",
        }

    def __enter__(self):
        sandbox, folder = self._sandbox, self._dir
        host = socket.gethostname().split(".")[0]
        config = _CONFIG.format(
            host=host, port=sandbox.reserve_port(), dir=folder, logs=sandbox.dir("logs")
        )
        devices = ""
        for node in NODES:
            place = f"NodeAddr=127.0.0.1 Port={sandbox.reserve_port()}"
            config += f"NodeName={node} NodeHostname={node} {place} CPUs=4"
            (folder / node).mkdir()
            if count := self._gpus.get(node):
                config += f" Gres=gpu:{count}"
                for index in range(count):
                    (folder / node / f"gpu{index}").symlink_to(os.devnull)
                    devices += f"NodeName={node} Name=gpu File={folder}/{node}/gpu{index}\n"
            config += "\n"
        (folder / "gres.conf").write_text(devices)
        (folder / "slurm.conf").write_text(config)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        flags = [f"--{flag}={folder}/munge.{end}" for flag, end in files.items()]
        munged = self._start("munged", "--foreground", "--force", *flags)
        munged.wait_for((folder / "munge.socket").exists, "its socket")
        controller = self._start("slurmctld", "-D")
        for node in NODES:
            self._start("slurmd", "-D", "-N", node)
        states = ["sinfo", "--noheader", "--Node", "--format=%t"]
        controller.wait_for(
            lambda: self.call(*states).stdout.split() == ["idle"] * len(NODES), "idle nodes"
        )
        return self

    def __exit__(self, *_):
        # The processes of a step are SLURM's, so the sandbox would not find them all.
        for job in self._jobs:
            self.call("scancel", "--signal=KILL", "--full", job)
            self.call("scancel", job)
        wait_until(lambda: not self.call("squeue", "--noheader").stdout, "an empty queue")
        self.call("scontrol", "shutdown")
        shutil.rmtree(self._dir, ignore_errors=True)

    def _start(self, name, *words):
        return self._sandbox.start(name, [_program(name), *words], env=self._env)

    def call(self, *words):
        return self._sandbox.run("slurm", words, env=self._env, cwd=self._cwd)

    def submit(self, *words):
        """Return the id of the new job."""
        job = self.call("sbatch", "--parsable", *words).expect(0).stdout.strip()
        self._jobs.append(job)
        return job

    def show(self, job):
        words = self.call("scontrol", "--oneliner", "show", "job", job).expect(0).stdout.split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def output(self, job):
        path = self._cwd / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def _has_ended(self, job):
        return self.show(job)["JobState"] not in _UNDER_WAY

    def wait_for(self, job, condition, what):
        """Like `wait_until`, but fails as soon as the job has ended."""

        def met():
            ended, value = self._has_ended(job), condition()
            assert value or not ended, f"job {job} ended before {what}:\n{self.output(job)}"
            return value

        return wait_until(met, what, timeout=400)

    def expect(self, job, state):
        wait_until(lambda: self._has_ended(job), f"job {job} to end", timeout=400)
        assert self.show(job)["JobState"] == state, self.output(job)
