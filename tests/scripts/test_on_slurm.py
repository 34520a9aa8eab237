"""A script's search in simulated time, on the hosts of a job and on this one."""

import pytest

from campaigns.slurm import Slurm
from harness import RELEASES
from scripts.samples import umbel, write

SCRIPT = """
noise = lambda _: {"noise": float(sys.argv[1])}
simulate(load(9), 3, fl.server.strategy.FedAvg(fraction_fit=0.5, on_fit_config_fn=noise))
"""
CAMPAIGN = """
script = "main.py"
args = ["{noise}"]
seeds = 1
simulation.devices = { seconds-per-example = "lognormal(0, 1)", dropout = 0.1 }
[search]
trials = 2
objective = "min:evaluate.loss"
space.noise = "uniform(0, 9)"
halving = { first = 1, factor = 2 }
"""


@pytest.mark.slurm
def test_a_job_of_several_hosts_gives_the_figures_of_one(sandbox):
    write(sandbox, SCRIPT)
    folder = sandbox.dir("project")
    for name in ("here", "there"):
        (folder / f"{name}.toml").write_text(f'name = "{name}"{CAMPAIGN}')
    umbel(sandbox, "campaign", "run", "here.toml", "--local=1").expect(0)
    with Slurm(sandbox, RELEASES[0], folder) as slurm:
        command = "exec umbel campaign run there.toml --slurm --interface lo"
        slurm.expect(slurm.submit("--nodes=3", "--wrap", command), "COMPLETED")

    def curves(name):
        flags = ["--metric=evaluate.loss", "--metric=round.seconds", "--format=json"]
        rows = umbel(sandbox, "campaign", "metrics", name, *flags).expect(0).json()
        return [(row["status"], row["metric"], row["round"], row["value"]) for row in rows]

    assert curves("there") == curves("here")
    assert len(curves("here")) == 2 * (1 + 3)
