"""docs/paper.md, followed command by command with a wheel, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from campaigns.slurm import Slurm
from harness import RELEASES, ROOT, UMBEL, Sandbox

PAGE = (ROOT / "docs/paper.md").read_text()
EXAMPLE = ROOT / "examples/thesis"
INSTALL, ON_A_LAPTOP, *AFTERWARDS, ON_A_CLUSTER = re.findall(r"```sh\n(.*?)```", PAGE, re.S)
PATIENCE = 1800

COMPARE = """
import json, pandas as pd, umbel
from pathlib import Path

rows = []
for file in Path("models").glob("*/history.json"):
    assert (file.parent / "model.pt").exists()
    rows.append({"strategy": file.parent.name.split("-")[0], **json.loads(file.read_text())[-1]})
names = ["test-accuracy", "test-loss", "validation-loss"]
own = pd.DataFrame(rows).groupby("strategy")[names].agg(["mean", "std"])
own.columns = [f"server.{name}.{kind}" for name, kind in own.columns]
table = pd.read_csv("table.csv", index_col="strategy", float_precision="round_trip").sort_index()
pd.testing.assert_frame_equal(table[own.columns], own, rtol=1e-12, atol=0)
assert len(rows) == 15 and (table["n"] == 5).all()
assert (own["server.test-accuracy.mean"] > 0.8).all() and (own["server.test-loss.std"] > 0).all()
for row in own.itertuples():
    assert f"& $5$ & ${row[1]:.3f} \\\\pm {row[2]:.3f}$" in Path("table.tex").read_text()

losses = umbel.metrics("thesis.toml", metrics="server.validation-loss").query("round > 0")
assert len(losses) == 840
means = losses.query("round == 9").groupby(["strategy", "learning-rate"])["value"].mean()
assert [rate for _, rate in means.groupby("strategy").idxmin()] == list(table["learning-rate"])
"""


def test_the_page_shows_the_examples_file_and_that_has_135_runs(sandbox):
    assert f"```toml\n{(EXAMPLE / 'thesis.toml').read_text()}```" in PAGE
    command = [UMBEL, *ON_A_LAPTOP.split()[1:], "--dry-run", "--dir", sandbox.path / "state"]
    done = sandbox.run("umbel", command, release=RELEASES[1], cwd=EXAMPLE)
    assert "has 135 runs" in done.expect(0).stderr


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder in which the page's first commands have been run."""
    if not (wheel := os.environ.get("UMBEL_TEST_WHEEL")):
        subprocess.run([ROOT / "scripts/wheel"], check=True)
        wheel = max((ROOT / "dist").glob(f"*{os.uname().machine}.whl"), key=os.path.getmtime)
    folder = tmp_path_factory.mktemp("home")
    shutil.copy(wheel, folder)
    shutil.copytree(EXAMPLE, folder / "thesis", ignore=shutil.ignore_patterns(".umbel"))
    with Sandbox(tmp_path_factory.mktemp("install")) as sandbox:
        path = {"PATH": f"{Path(sys.executable).resolve().parent}:{os.defpath}"}
        sandbox.start("sh", ["bash", "-ec", INSTALL], cwd=folder, env=path).expect(0, PATIENCE)
    yield folder
    shutil.rmtree(folder / "env")


def shell(sandbox, home, folder, script):
    command = ["bash", "-euo", "pipefail", "-c", f". {home}/env/bin/activate\n{script}"]
    return sandbox.start("sh", command, cwd=folder).expect(0, PATIENCE).stdout


def follow_the_rest(sandbox, home, folder):
    printed = shell(sandbox, home, folder, "".join(AFTERWARDS))
    shell(sandbox, home, folder, f"python - <<'END'\n{COMPARE}\nEND")
    assert (folder / "accuracy.pdf").read_bytes().startswith(b"%PDF")
    assert "server.test-accuracy" in (folder / "thesis.html").read_text()
    assert len(re.findall(r"^round \d+: loss", printed, re.M)) == 11
    assert "torch==" in printed
    code = "app/thesis/client_app.py"
    assert (folder / "as-it-ran" / code).read_text() == (EXAMPLE / code).read_text()
    return printed


@pytest.mark.slow
@pytest.mark.xdist_group("page")
def test_on_a_laptop(sandbox, home):
    shell(sandbox, home, home / "thesis", ON_A_LAPTOP)
    follow_the_rest(sandbox, home, home / "thesis")


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.xdist_group("page")
def test_by_sbatch(sandbox, home):
    folder = shutil.copytree(EXAMPLE, home / "cluster", ignore=shutil.ignore_patterns(".umbel"))
    program, *words = ON_A_CLUSTER.split()
    assert program == "sbatch"
    with Slurm(sandbox, SimpleNamespace(bin=home / "env/bin"), folder) as slurm:
        # The job is to use the wheel's binary.
        (slurm.bin / "umbel").unlink()
        job = slurm.submit(*(word for word in words if word != "--wait"))
        slurm.expect(job, "COMPLETED")
    printed = follow_the_rest(sandbox, home, folder)
    assert re.search(rf"^  job +SLURM job {job}$", printed, re.M)
    assert re.search(rf"^\(ServerApp\) +\S+ +{job} ", printed, re.M)
