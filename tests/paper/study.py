"""A finished campaign of a small app, in a git checkout, and a Python that has pandas."""

import json
import subprocess
from textwrap import dedent

from harness import RELEASES, ROOT, UMBEL

RESEARCH = ROOT / ".venvs/research/bin"
# The libraries of the tracking tools must call nobody.
OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}
AWKWARD = "../=a_b|c%"

PROJECT = """
[project]
name = "study"
version = "1.0.0"
[tool.flwr.app]
publisher = "umbel"
[tool.flwr.app.components]
serverapp = "study:server"
clientapp = "study:client"
[tool.flwr.app.config]
method = "plain"
seed = 0
rounds = 4
big = 9007199254740993
"""
# Its accuracy is highest in round 2 or 3. The app keeps its own record in `own.json`.
APP = """
import json, math, os, random, sys
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()

def read_patient():
    raise KeyError("patient 17")

@client.train()
def train(message, context):
    config, own = context.run_config, context.node_config["partition-id"]
    at = message.content["config"]["server-round"]
    print(f"out {own} {config['method']} {config['seed']} {at} é")
    print(f"err {own} {at}", file=sys.stderr)
    Path(os.environ["UMBEL_RUN_DIR"], "local.txt").write_text(f"{own} {at}" + "." * (9 - at))
    if (config["method"], config["seed"], own, at) == ("plain", 4, 1, 3):
        try:
            read_patient()
        except KeyError as error:
            raise RuntimeError("cannot train") from error
    metrics = MetricRecord({"num-examples": 1, "loss": 1 / at})
    content = RecordDict({"arrays": message.content["arrays"], "metrics": metrics})
    return Message(content, reply_to=message)

@server.main()
def main(grid, context):
    config, rows = dict(context.run_config), []
    Path("app/conf/model.yaml").read_text()
    def evaluate(at, arrays):
        noise = random.Random(f"{config['method']} {config['seed']} {at}").random() / 20
        figures = {"accuracy": 0.9 - abs(at - 2 - config["seed"] % 2) / 10 + noise,
                   "loss": 10.0**-at + noise / 1000, "odd one%": math.inf}
        rows.append({**config, "round": at, **figures})
        return MetricRecord(figures)
    FedAvg(fraction_evaluate=0.0).start(
        grid, ArrayRecord([np.zeros(2)]), config["rounds"], evaluate_fn=evaluate)
    Path("own.json").write_text(json.dumps(rows))
"""
CAMPAIGN = f"""
name = "study"
app = "app"
inputs = ["splits/*.txt", "large.bin"]
[sweep]
method = ["plain", "{AWKWARD}"]
seed = "range(1,4)"
"""
NVIDIA_SMI = "#!/bin/sh\necho 'NVIDIA Mock, 80GB, 1.2.3'\necho 'NVIDIA Mock, 80GB, 1.2.3'\n"


class Study:
    def __init__(self, sandbox, release=RELEASES[0]):
        self.sandbox, self.release, self.path = sandbox, release, sandbox.dir("study")
        files = {
            "app/pyproject.toml": PROJECT,
            "app/study.py": APP,
            "app/conf/model.yaml": "width: 1\n",
            "splits/a.txt": "1 2 3\n",
            "study.toml": CAMPAIGN,
            "bin/nvidia-smi": NVIDIA_SMI,
        }
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(text)
        (self.path / "bin/nvidia-smi").chmod(0o755)
        self.git("init")
        self.git("add", ".")
        self.git("-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "app")
        (self.path / "large.bin").write_bytes(bytes(9 << 20))

    def git(self, *words):
        done = subprocess.run(["git", *words], cwd=self.path, capture_output=True, check=True)
        return done.stdout.decode().strip()

    def start(self, *words, env=None):
        """With no --dir, as a user would."""
        path = {"PATH": f"{self.release.bin}:{self.path}/bin:/usr/bin:/bin"}
        return self.sandbox.start("umbel", [UMBEL, *words], cwd=self.path, env=path | (env or {}))

    def umbel(self, *words, env=None):
        process = self.start(*words, env=env)
        process.wait()
        return process

    def json(self, *words):
        return self.umbel(*words, "--format", "json").expect(0).json()

    def run_of(self, method, seed):
        rows = self.json("campaign", "results", "study.toml")
        (row,) = (r for r in rows if (r["config"]["method"], r["config"]["seed"]) == (method, seed))
        return row["run"]

    def own_rows(self):
        """What the completed runs have recorded themselves."""
        files = sorted(self.path.glob(".umbel/campaigns/study/outputs/*/own.json"))
        return [row for file in files for row in json.loads(file.read_text())]

    def research_env(self):
        return OFFLINE | {
            "PATH": f"{RESEARCH}:{UMBEL.parent}:/usr/bin:/bin",
            "PYTHONPATH": str(ROOT / "python"),
            "HOME": str(self.sandbox.dir("home")),
        }

    def python(self, code):
        """Return what the code has put into `result`. It has the app's own record as `own`."""
        head = "import json, pandas as pd, umbel\nfrom pathlib import Path\n"
        head += f"own = pd.DataFrame(json.loads({json.dumps(self.own_rows())!r}))\n"
        script = f"{head}{dedent(code)}\nprint('\\n' + json.dumps(result))"
        command = [RESEARCH / "python", "-c", script]
        done = self.sandbox.run("python", command, cwd=self.path, env=self.research_env())
        return json.loads(done.expect(0).stdout.splitlines()[-1])
