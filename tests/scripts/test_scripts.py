"""`umbel run main.py`, and campaigns of scripts."""

import pytest

from harness import RELEASES, ROOT, Exit, Release, report_in
from scripts.samples import SERVER_APP, TWO_SIMULATIONS, step, umbel, write

OLD, NEW = RELEASES
OTHER_PYTHONS = "1.22.0+py3.9", "1.42.0+py3.15"
NOISY = """
import helper
random.seed(1)
Client.evaluate = lambda self, model, _: (float(helper.mean(model[0])), 1, {})
own, drawn = np.random.default_rng(1), []
def evaluate(number, parameters, config):
    drawn.append(own.random())
    if str(number) == os.environ.get("KILLED_IN"):
        os.kill(os.getpid(), 9)
strategy = fl.server.strategy.FedAvg(
    fraction_fit=0.5, evaluate_fn=evaluate, on_fit_config_fn=lambda _: {"noise": 1})
report(losses=simulate(load(6), 5, strategy), drawn=drawn, again=simulate(load(2), 1))
"""


def check_two_simulations(sandbox, release):
    words = ["--lr", "{0.1}", "a b; $HOME"]
    done = umbel(sandbox, "run", write(sandbox, TWO_SIMULATIONS), "--", *words, release=release)
    facts = report_in(done.expect(0).stdout)
    assert facts["first"] == pytest.approx([step(3), step(3) + step(3, 2)])
    assert facts["second"] == pytest.approx([step(4), 2 * step(4)])
    assert (facts["words"], facts["has_ray"]) == (words, False)
    assert len({cid for _, cid in facts["seen"][0]}) == 3
    if release.minor < 10:
        assert facts["seen"] == [[[0, "0"], [1, "1"], [2, "2"]]] * 2


def check_server_app(sandbox, release):
    done = umbel(sandbox, "run", write(sandbox, SERVER_APP), release=release)
    assert report_in(done.expect(0).stdout)["models"] == pytest.approx([0, step(3), 2 * step(3)])


@pytest.mark.parametrize("release", [Release("1.5.0"), NEW], ids=str)
def test_a_script_keeps_its_live_objects_and_simulates_twice(sandbox, release):
    check_two_simulations(sandbox, release.installed())


@pytest.mark.parametrize("release", [Release("1.9.0"), OLD], ids=str)
def test_a_script_sees_what_its_server_app_has_changed(sandbox, release):
    check_server_app(sandbox, release.installed())


@pytest.mark.parametrize(
    "release",
    [NEW, *(pytest.param(Release(it), marks=pytest.mark.full) for it in OTHER_PYTHONS)],
    ids=str,
)
def test_a_message_copies_only_its_own_shards_and_cannot_tell(sandbox, release):
    command = [release.installed().bin / "python", ROOT / "tests/scripts/copy_checks.py"]
    done = sandbox.run("python", command, env={"PYTHONPATH": str(ROOT / "python")})
    assert "checked" in done.expect(0).stdout


def test_a_module_has_its_folder_and_its_exit_status(sandbox):
    (sandbox.dir("project") / "data.txt").write_text("here")
    body = """
        simulate(load(2), 1)
        report(data=Path("data.txt").read_text(), name=__name__, package=__package__)
        sys.exit(42)
    """
    write(sandbox, body, "lab/main.py")
    facts = report_in(umbel(sandbox, "run", "-m", "lab.main").expect(42).stdout)
    assert facts == {"data": "here", "name": "__main__", "package": "lab"}


def test_a_script_runs_from_its_real_files_and_its_workers_have_its_arguments(sandbox):
    body = """
        import options
        Path(__file__).with_name("split.txt").write_text("fresh")
        Client.fit = lambda self, *_: ([np.full(2, options.LR)], 1, {})
        letters = lambda: len(Path("split.txt").read_text())
        Client.evaluate = lambda self, model, _: (model[0][0] * letters(), 1, {})
        report(losses=simulate(load(2), 1), file=__file__)
    """
    script, folder = write(sandbox, body), sandbox.dir("project")
    (folder / "options.py").write_text("import sys\nLR = float(sys.argv[-1])")
    facts = report_in(umbel(sandbox, "run", script, "--", "3").expect(0).stdout)
    assert facts == {"losses": [15], "file": str(folder / script)}


def test_a_simulation_that_the_script_has_given_up_is_a_caveat(sandbox):
    body = """
        def evaluate(number, *_):
            assert number < 2
        try:
            simulate(load(2), 3, fl.server.strategy.FedAvg(evaluate_fn=evaluate))
        except AssertionError:
            pass
    """
    done = umbel(sandbox, "run", write(sandbox, body)).expect(0)
    assert "simulation 1 has ended early, with AssertionError" in done.stderr


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("pass", "has ended without calling start_simulation or run_simulation"),
        ("fl.server.start_server()", "the script calls start_server"),
        ("import threading\nsimulate([threading.Lock()] * 2)", "cannot be sent to a worker"),
    ],
)
def test_what_cannot_be_simulated_is_said_plainly(sandbox, body, cause):
    assert cause in umbel(sandbox, "run", write(sandbox, body)).expect(Exit.FAILED).stderr


def test_neither_workers_nor_a_resume_nor_debugging_change_a_scripts_figures(sandbox):
    (sandbox.dir("project") / "helper.py").write_text("def mean(data): return data.mean()")
    script, one_core = write(sandbox, NOISY), ["taskset", "--cpu-list", "0"]
    unbroken = report_in(umbel(sandbox, "run", script, before=one_core).expect(0).stdout)
    assert report_in(umbel(sandbox, "run", script, "--debug").expect(0).stdout) == unbroken
    killed = umbel(sandbox, "run", script, "--format=json", env={"KILLED_IN": "4"})
    resume = ["resume", killed.expect(Exit.FAILED).json()["id"], "--wait"]
    write(sandbox, NOISY + "# An edit.")
    assert "main.py has been edited" in umbel(sandbox, *resume).expect(Exit.FAILED).stderr
    write(sandbox, NOISY)
    resumed = umbel(sandbox, *resume).expect(0)
    assert "resumed after round" in resumed.stderr
    assert report_in(resumed.stdout) == unbroken


def test_a_campaign_passes_its_keys_and_notices_an_edit(sandbox):
    body = """
        import helper
        Path("outputs").mkdir()
        Path("outputs/words.json").write_text(json.dumps(sys.argv[1:]))
        simulate(load(3, float(sys.argv[2])), 1)
    """
    write(sandbox, body)
    (helper := sandbox.dir("project") / "helper.py").write_text("")
    helper.with_name("c.toml").write_text("""
        name = "c"
        script = "main.py"
        args = ["--scale", "{scale}"]
        config = { model.name = "a; b", flag = true }
        sweep.scale = [1.0, 3.0]
    """)
    umbel(sandbox, "campaign", "run", "c.toml", "--local=1").expect(0)
    rows = umbel(sandbox, "campaign", "results", "c.toml", "--format=json").expect(0).json()
    losses = [row["metrics"]["evaluate.loss"] for row in rows]
    assert losses == pytest.approx([step(3), step(3, 3)])
    umbel(sandbox, "campaign", "pull", "c.toml", "--to=got/{scale}").expect(0)
    words = (helper.parent / "got/3.0/outputs/words.json").read_text()
    assert words == '["--scale", "3.0", "flag=true", "model.name=a; b"]'
    assert not (helper.parent / "outputs").exists()

    helper.write_text("EDITED = True")
    refused = umbel(sandbox, "campaign", "run", "c.toml", "scale=5.0", "--local=1")
    assert "helper.py" in refused.expect(Exit.USAGE).stderr


def test_hydra_sweeps_by_itself_and_in_a_campaign(sandbox):
    release = Release("1.5.0+hydra-core").installed()
    body = """
        import hydra

        @hydra.main(config_path="conf", config_name="base", version_base=None)
        def main(config):
            print("loss", simulate(load(config.clients), 1)[0])

        main()
    """
    script, conf = write(sandbox, body), sandbox.dir("project/conf")
    (conf / "base.yaml").write_text("clients: 2\n")
    done = umbel(sandbox, "run", script, "--", "--multirun", "clients=3,4", release=release)
    losses = [line[5:] for line in done.expect(0).stdout.splitlines() if line.startswith("loss ")]
    assert list(map(float, losses)) == pytest.approx([step(3), step(4)])

    (conf.parent / "c.toml").write_text('name = "c"\nscript = "main.py"\nconfig.clients = 4')
    umbel(sandbox, "campaign", "run", "c.toml", "--local=1", release=release).expect(0)
    (config,) = conf.parent.glob(".umbel/campaigns/c/outputs/*/outputs/*/*/.hydra/config.yaml")
    assert config.read_text() == "clients: 4\n"
