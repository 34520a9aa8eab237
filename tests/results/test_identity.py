"""A row of results always says what its run was, and different experiments never mix unasked."""

import csv
import io

import pytest

from campaigns.lab import SWEPT, Lab
from campaigns.played import Site, metrics
from harness import RELEASES, Exit
from harness.wire import fab_bytes

OLD, NEW = RELEASES


@pytest.fixture
def site(sandbox):
    return Site(sandbox)


def complete(site, number, loss, attempt=1):
    app = site.app(number, attempt)
    site.exchange(app, site.nodes[0], metrics(loss=loss))
    app.finish()


def table(lab):
    return [(r["config"]["seed"], r["metrics"]["train.loss"], r["listed"]) for r in lab.results()]


def refusal(lab, *words):
    """The real command and a dry run must refuse alike."""
    real, dry = (lab.campaign("run", *words, *flag) for flag in ([], ["--dry-run"]))
    assert real.expect(Exit.USAGE).stderr.splitlines()[-1] in dry.expect(Exit.USAGE).stderr
    return real.stderr


def test_a_changed_default_relabels_no_result_and_redo_hides_none(site):
    lab = site.lab
    site.submit("")
    complete(site, 1, 0.0)
    project = (SWEPT / "pyproject.toml").read_text().replace("seed = 0", "seed = 7")
    (lab.path / "app.fab").write_bytes(fab_bytes({"pyproject.toml": project}))
    assert "in pyproject.toml" in refusal(lab, "seed=7,8")

    site.submit("", "--changed-app", "mix", "seed=7,8")
    complete(site, 2, 7.0)
    complete(site, 3, 8.0)
    assert table(lab) == [(0, 0.0, False), (7, 7.0, True), (8, 8.0, True)]

    lab.pack(**{"task.py": "new"})
    site.submit("", "--changed-app", "redo", "seed=7")
    complete(site, 2, 7.5, attempt=2)
    assert table(lab) == [(0, 0.0, False), (7, 7.5, True), (8, 8.0, False)]
    assert lab.campaign("results").stdout.count("completed (unlisted)") == 2
    rows = list(csv.DictReader(io.StringIO(lab.campaign("results", "--format", "csv").stdout)))
    assert [row["listed"] for row in rows] == ["false", "true", "false"]
    assert [row["lr"] for row in rows] == ["1.0"] * 3
    assert len({row["fingerprint"] for row in rows}) == 3

    assert "run 3 is listed again" in refusal(lab, "seed=7,8")


def test_inputs_are_hashed(site):
    lab, data = site.lab, site.sandbox.dir("lab/splits") / "a.csv"

    def write(seeds):
        lab.write(f"[sweep]\nseed = {seeds}")
        path = lab.path / "mia.toml"
        path.write_text(f'inputs = ["splits/*.csv"]\n{path.read_text()}')

    write([1])
    assert "line 1: input `splits/*.csv`: it matches no file" in refusal(lab)
    data.write_text("1,2")
    lab.campaign("run", "--detach").expect(0)
    complete(site, 1, 1.0)

    write([1, 2])
    data.write_text("1,3")
    assert "the input splits/*.csv" in refusal(lab)
    assert "there is also a change in the input" in refusal(lab, "--changed-app", "keep")
    lab.campaign("run", "--detach", "--changed-app", "mix").expect(0)
    complete(site, 2, 2.0)
    assert "They differ in the input splits/*.csv" in lab.campaign("results").stderr

    (lab.path / "other.csv").write_text("4,5")
    path = lab.path / "mia.toml"
    path.write_text(path.read_text().replace("splits/*.csv", "other.csv"))
    assert "the input splits/*.csv" in refusal(lab)


def test_keep_types_and_checks_its_config_by_the_stored_app(site):
    site.submit("[sweep]\nseed = [1]")
    project = (SWEPT / "pyproject.toml").read_text()
    project = project.replace("seed = 0", 'seed = "none"').replace("lr = 1.0", "rate = 7.0")
    (site.lab.path / "app.fab").write_bytes(fab_bytes({"pyproject.toml": project}))
    words = ["--changed-app", "keep", "seed=2", "lr=0.5"]
    (planned,) = site.lab.campaign("run", *words, "--dry-run", "--format", "json").expect(0).json()
    assert (planned["seed"], planned["lr"], "rate" in planned) == (2, 0.5, False)
    site.lab.campaign("run", *words, "--detach").expect(0)
    assert site.lab.results()[-1]["config"] == planned


def test_the_number_of_simulated_nodes_counts(site):
    site.submit("[simulation]\nnum-supernodes = 2")
    site.lab.write("[simulation]\nnum-supernodes = 3")
    assert "the number of nodes (2, now 3)" in refusal(site.lab)
    site.lab.write("")
    assert "the kind of nodes (simulated, now real)" in refusal(site.lab)


def test_values_take_the_type_of_their_default(site):
    lab = site.lab
    lab.pack("shuffle = false\n")
    lab.write("")
    assert "give true or false" in refusal(lab, "shuffle=yes,no")
    planned = lab.campaign(
        "run", "shuffle=True,False", "note=1.10", "--dry-run", "--format", "json"
    )
    assert [(c["shuffle"], c["note"]) for c in planned.json()] == [(True, "1.10"), (False, "1.10")]

    def run(config):
        process = lab.start("run", "app.fab", "--run-config", config, "--format", "json")
        process.wait()
        return process

    assert "give true or false" in run('shuffle="no"').expect(Exit.USAGE).stderr
    assert "give a number" in run('lr="0.1"').expect(Exit.USAGE).stderr
    config = run("shuffle=True note=7.50").expect(0).json()["config"]
    assert "shuffle = true" in config
    assert 'note = "7.50"' in config


def test_a_job_notices_config_files_and_its_setup_and_a_requeue_keeps_the_stored_app(sandbox):
    # This release packs no YAML.
    lab = Lab(sandbox, OLD)
    config = sandbox.dir("lab/conf") / "base.yaml"
    config.write_text("lr: 0.1")
    linked = sandbox.dir("elsewhere") / "empty.yaml"
    linked.touch()
    (lab.path / "linked").symlink_to(linked.parent)
    with (lab.path / "swept/apps.py").open("a") as code:
        code.write('    print("it read", Path("conf/base.yaml").read_text())\n')
        code.write('    Path("linked/empty.yaml").read_text()\n')
    lab.write("[sweep]\nseed = [1]")
    lab.campaign("run", "--local", 1).expect(0)

    lab.write("[sweep]\nseed = [1, 2]")
    assert "the number of nodes (1, now 2)" in refusal(lab, "--local", 2)
    assert "--node-config" in refusal(lab, "--local", 1, "--node-config", "extra=1")
    lab.release = NEW
    assert "the flwr release (1.22.0, now 1.42.0)" in refusal(lab, "--local", 1)
    lab.release = OLD
    config.write_text("lr: 0.5")
    linked.write_text("lr: 9")
    assert "in conf/base.yaml, linked/empty.yaml." in refusal(lab, "--local", 1)

    (lab.path / "README.md").write_text("Notes")
    (lab.path / "plot.py").write_text("print()")
    requeued = {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"}
    lab.start("campaign", "run", "mia.toml", "--local", 1, env=requeued).expect(0)
    first, second = lab.results()
    assert first["fingerprint"] == second["fingerprint"]
    assert "it read lr: 0.1" in lab.campaign("logs", 2).stdout
    assert "conf/base.yaml, linked/empty.yaml changed after" in lab.campaign("logs", 2).stdout
    assert config.read_text() == "lr: 0.5"
