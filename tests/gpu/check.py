"""Trains on a GPU in each way that Umbel has, compares the models, and times `--node-gpus auto`.

The GPU must have no other work. The command fails if a check does, or if `auto` misses its target.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
# `auto` is to be so many times as fast as the plain loop.
TARGET = 2
DESCRIBE = """
import flwr, torch
name = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
print(f"{name}, PyTorch {torch.__version__}, flwr {flwr.__version__}")
"""


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def rounds_in(log):
    """By round, the model's digest and the time at which it was made."""
    found = re.findall(r"round (\d+) made (\S+) at ([\d.]+)", log)
    return {int(number): (digest, float(moment)) for number, digest, moment in found}


def require_same(log, twin):
    """In the last round of `twin`, which is the log of the shorter run."""
    expected, found = rounds_in(twin), rounds_in(log)
    if not expected or max(expected) not in found:
        raise Failed("a run has not made its last model")
    if found[max(expected)][0] != expected[max(expected)][0]:
        first = min(it for it in found.keys() & expected.keys() if found[it][0] != expected[it][0])
        raise Failed(f"the models differ from round {first} on")


def seconds_per_round(log):
    """The mean of the last two rounds."""
    moments = [moment for _, (_, moment) in sorted(rounds_in(log).items())]
    return (moments[-1] - moments[-3]) / 2


def choice_in(log):
    return "".join(re.findall(r"--node-gpus auto gives \S+ (.*)", log)[-1:]) or "no choice"


class Lab:
    """Runs commands, each with a log of its own, until the time is up."""

    def __init__(self, binary, folder, seconds):
        self.binary, self.folder, self._end = binary, folder, time.monotonic() + seconds
        self._count, self.last_log = 0, None
        shutil.copytree(HERE / "app", folder / "app")
        self._env = {key: it for key, it in os.environ.items() if not key.startswith("UMBEL_")}
        self._env |= {
            "FLWR_HOME": str(folder / "flwr"),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            # PyTorch's last digits on the CPU depend on this.
            "OMP_NUM_THREADS": "1",
        }

    @contextlib.contextmanager
    def started(self, command, place):
        self._count += 1
        self.last_log = self.folder / f"{self._count}.log"
        (cwd := self.folder / place).mkdir(exist_ok=True)
        with self.last_log.open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=self._env, **streams)
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()

    def call(self, *command, place, may_fail=False):
        """Return what it has printed."""
        if time.monotonic() > self._end:
            raise Failed("the time is up")
        with self.started(command, place) as process:
            try:
                status = process.wait(self._end - time.monotonic())
            except subprocess.TimeoutExpired:
                raise Failed("the time is up") from None
        said = self.last_log.read_text(errors="replace")
        if status and not may_fail:
            raise Failed(f"exit status {status}: {''.join(said.strip().splitlines()[-1:])}")
        return said

    def umbel(self, *words, place, may_fail=False):
        return self.call(self.binary, *words, place=place, may_fail=may_fail)


class Checks:
    """Each returns what it has found out beyond passing, or raises."""

    def __init__(self, lab, is_on_gpu):
        self._lab, self._is_on_gpu = lab, is_on_gpu
        self._device = "cuda" if is_on_gpu else "cpu"
        self._logs = {}

    def _sharing(self, share):
        """On the CPU, only `--node-cpus` decides how many workers there are."""
        return [f"--node-gpus={share}"] if self._is_on_gpu else []

    def _run(self, name, *flags, may_fail=False, place=None, **config):
        pairs = {"device": self._device, **config}.items()
        text = " ".join(f"{key.replace('_', '-')}={json.dumps(it)}" for key, it in pairs)
        words = "run", "../app", *flags, "--run-config", text
        self._logs[name] = self._lab.umbel(*words, place=place or name, may_fail=may_fail)
        return self._logs[name]

    def _log_of(self, name):
        if name not in self._logs:
            raise Skipped(f"its twin `{name}` has failed")
        return self._logs[name]

    def _on_real_nodes(self, runner):
        return self._run(runner, "--local=2", f"--runner={runner}", *self._sharing(0.5))

    def fresh(self):
        """Two real nodes train, with a process for each message"""
        if len(rounds_in(self._on_real_nodes("fresh"))) != 2:
            raise Failed("it has not made a model in each round")

    def warm(self):
        """Warm workers give the same model"""
        require_same(self._on_real_nodes("warm"), self._log_of("fresh"))

    def stock(self):
        """Flower's own programs give the same model"""
        require_same(self._on_real_nodes("stock"), self._log_of("fresh"))

    def campaign(self):
        """Virtual nodes give the same model, in a campaign's first run and in its second"""
        lines = ['name = "twins"', 'app = "../app"', f'config.device = "{self._device}"']
        (self._lab.folder / "campaign").mkdir()
        text = "\n".join([*lines, "sweep.copy = [1, 2]", "[simulation]"])
        (self._lab.folder / "campaign/twins.toml").write_text(text)
        umbel = lambda *words: self._lab.umbel(*words, place="campaign")  # noqa: E731
        umbel("campaign", "run", "twins.toml", "--local=2", *self._sharing(1))
        first, second = json.loads(umbel("campaign", "results", "twins", "--format=json"))
        for row in (first, second):
            require_same(umbel("logs", row["run"]), self._log_of("fresh"))

    def confined(self):
        """A submitter's confined simulation gives the same model"""
        lab, place = self._lab, "confined"
        lab.umbel("init", "--host=localhost", place=place)
        with lab.started([lab.binary, "serve", "--host=127.0.0.1", "--port=0"], place) as server:
            while True:
                try:
                    lab.umbel("health", place=place)
                    break
                except Failed as failure:
                    if server.poll() is not None or "time is up" in str(failure):
                        raise
                    time.sleep(0.2)
            said = lab.umbel("token", "create", "student", place=place)
            (token,) = (line for line in said.splitlines() if line and " " not in line)
            (lab.folder / place / "token").write_text(token)
            flags = "--simulate=2", "--wait", "--token-file=token", *self._sharing(1)
            require_same(self._run(place, *flags), self._log_of("fresh"))

    def handover(self):
        """Each fresh worker finds the memory that the last one had"""
        if not self._is_on_gpu:
            raise Skipped("it needs a GPU")
        self._run("handover", "--local=1", "--node-gpus=1", rounds=3, greedy_from=1)

    def _simulate(self, name, share, cpus=1, **how):
        flags = f"--simulate={16 if self._is_on_gpu else 3}", f"--node-cpus={cpus}"
        config = {"rounds": 8, "images": 256 if self._is_on_gpu else 32}
        sharing = self._sharing(share)
        return self._run(name, *flags, *sharing, seeds_each_message=False, **config, **how)

    def alone(self):
        """One worker trains with the seeds that Umbel gives"""
        if "on 1 warm worker" not in self._simulate("alone", 1, cpus=os.cpu_count()):
            raise Failed("it has had several workers")

    def resumed(self):
        """A run that is killed and resumed gives that model"""
        self._simulate("resumed", 0.5, killed_in=7, may_fail=True)
        (run,) = json.loads(self._lab.umbel("runs", "--format=json", place="resumed"))
        log = self._lab.umbel("resume", run["id"], place="resumed")
        require_same(log, self._log_of("alone"))
        if 1 in rounds_in(log):
            raise Failed("it has started over")

    def short_of_memory(self):
        """`auto` gives that model although its workers run out of memory"""
        if not self._is_on_gpu:
            raise Skipped("it needs a GPU")
        log = self._simulate("short", "auto", greedy_from=8)
        require_same(log, self._log_of("alone"))
        if "is done again" not in log:
            raise Skipped(f"no message was done again, with {choice_in(log)}")
        return choice_in(log)

    def speed(self):
        """ResNet-18 with `auto` has one worker's model, and twice the plain loop's speed"""
        # CIFAR's 50,000 images, on 100 nodes.
        nodes, chosen, width, images = (100, 40, 64, 500) if self._is_on_gpu else (4, 2, 8, 32)
        module = sys.executable, "-m", "residual.plain", self._device
        plain = self._lab.call(*module, 3, chosen, width, images, place="app")
        config = {"fraction": chosen / nodes, "width": width, "images": images}
        flags = f"--simulate={nodes}", f"--node-cpus={os.cpu_count()}", *self._sharing(1)
        one = self._run("one", *flags, rounds=3, **config)
        flags = f"--simulate={nodes}", "--node-cpus=1", *self._sharing("auto")
        auto = self._run("auto", *flags, rounds=7, **config)
        require_same(auto, one)
        plain, one, filled = map(seconds_per_round, (plain, one, auto))
        found = (
            f"a round takes {plain:.2f} s as a plain loop, {one:.2f} s with one worker and"
            f" {filled:.2f} s with {choice_in(auto) if self._is_on_gpu else 'one on each core'};"
            f" that is {plain / filled:.2f} times the plain loop's speed"
        )
        if self._is_on_gpu and plain / filled < TARGET:
            raise Failed(found)
        return found


NAMES = [name for name in vars(Checks) if not name.startswith("_")]


def run_checks(lab, is_on_gpu, names):
    """Return whether none has failed."""
    checks, has_failed = Checks(lab, is_on_gpu), False
    for name in names:
        check, began = getattr(checks, name), time.monotonic()
        try:
            verdict, found = "ok", check()
        except Skipped as cause:
            verdict, found = "skipped", cause
        except Failed as cause:
            verdict, found, has_failed = "FAILED", f"{cause} (see {lab.last_log})", True
        print(f"{verdict:8}{time.monotonic() - began:4.0f} s  {name}: {check.__doc__}", flush=True)
        if found:
            print(f"{'':16}{found}", flush=True)
    return not has_failed


def main():
    parser = argparse.ArgumentParser("check-gpu", description=__doc__)
    parser.add_argument("--binary", default="umbel", help="by default the one on PATH")
    parser.add_argument("--cpu", action="store_true", help="try the checks without a GPU")
    parser.add_argument("--seconds", type=float, default=570, help="give up after so long")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    options = parser.parse_args()
    if not (binary := shutil.which(options.binary)):
        parser.error(f"there is no program {options.binary}")
    # With several GPUs, "one worker" would be one on each.
    for name in ("CUDA_VISIBLE_DEVICES", *({"HIP_VISIBLE_DEVICES"} & os.environ.keys())):
        os.environ[name] = "" if options.cpu else os.environ.get(name, "0").partition(",")[0]
    folder = Path(tempfile.mkdtemp(prefix="check-gpu-"))
    lab = Lab(Path(binary).resolve(), folder, options.seconds)
    try:
        setup = lab.call(sys.executable, "-c", DESCRIBE, place="app").strip().splitlines()[-1]
        if setup.startswith("no GPU") and not options.cpu:
            raise Failed("PyTorch finds no GPU; --cpu tries the checks without one")
    except Failed as cause:
        shutil.rmtree(folder)
        parser.error(str(cause))
    print(f"{setup}, {len(os.sched_getaffinity(0))} cores", flush=True)
    if not run_checks(lab, not options.cpu, [name for name in NAMES if name in options.only]):
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
