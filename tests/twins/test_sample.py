"""A seeded sample of the twins, and proof that their judge can fail."""

import dataclasses

import pytest

from harness import RELEASES
from twins.catalogue.habit import habit
from twins.compose import compose, covering
from twins.judge import Kind, Verdict, compare, report
from twins.lab import Result, TwinSandbox
from twins.pairs import Resumed
from twins.play import play

OLDEST, NEWEST = RELEASES
SEEDED_APP = compose(0, lambda each: each.released)
RESULT = Result(
    {(1, 4, "server", "", "loss"): 0.5, (1, 4, "train", "node-0", "train_seconds"): 0.01},
    {"umbel_final_model.npz": b"model"},
)


@pytest.fixture
def sandbox(tmp_path):
    with TwinSandbox(tmp_path) as sandbox:
        yield sandbox


@pytest.mark.parametrize("release", [OLDEST, pytest.param(NEWEST, marks=pytest.mark.slow)], ids=str)
def test_killed_apps_with_every_habit_resume_to_the_unbroken_result(sandbox, release):
    verdicts = list(play(sandbox, release, Resumed, covering(40), jobs=3))
    assert len(verdicts) == 40
    unexpected = [str(each) for each in verdicts if not each.is_expected]
    assert not unexpected, "\n".join(unexpected)


def test_a_difference_that_is_planted_in_an_app_is_found(sandbox):
    # It comes after the last round, where Umbel has nothing to compare.
    planted = habit("planted", after="summary['killed'] = bool(context.run_config['orders'])")
    app = dataclasses.replace(SEEDED_APP, plain=(*SEEDED_APP.plain, planted))
    (verdict,) = play(sandbox, OLDEST, Resumed, [app], jobs=1)
    assert (verdict.kind, verdict.reason) == (Kind.SILENT, "files: summary.json")
    assert not report([verdict])[1]


def judged(figures=(), files=(), warning=""):
    other = Result(RESULT.figures | dict(figures), RESULT.files | dict(files))
    return compare(SEEDED_APP, RESULT, other, warning, (Kind.RESUMED, ""))


def test_the_judge_names_the_figure_or_file_that_differs():
    loss = {(1, 4, "server", "", "loss"): 0.5000000000000001}
    assert judged(loss) == (Kind.SILENT, "round 4 of training 1: server.loss")
    assert judged(loss, warning="it differed")[0] is Kind.WARNED
    assert judged({(1, 5, "server", "", "loss"): 0.5})[0] is Kind.SILENT
    assert judged(files={"extra.txt": b""}) == (Kind.SILENT, "files: extra.txt")


def test_the_judge_accepts_another_timing_but_no_needless_warning():
    timing = {(1, 4, "train", "node-0", "train_seconds"): 0.02}
    assert judged(timing) == (Kind.RESUMED, "")
    assert judged(timing, warning="it differed") == (Kind.NEEDLESS_WARNING, "it differed")


@pytest.mark.parametrize(("started_over", "holds"), [(1, True), (2, False)])
def test_nine_in_ten_must_resume(started_over, holds):
    kinds = [Kind.STARTED_OVER] * started_over + [Kind.RESUMED] * (10 - started_over)
    assert report([Verdict(SEEDED_APP, kind, "a cause") for kind in kinds])[1] is holds


def test_the_judge_misses_a_figure_or_warning_that_a_habit_names():
    def verdict(warning="", **promises):
        app = dataclasses.replace(SEEDED_APP, plain=(habit("planted", **promises),))
        return compare(app, RESULT, RESULT, warning, (Kind.EQUAL, ""))

    assert verdict(keeps="loss f1") == (Kind.LOST, "f1")
    assert verdict(warns="left out") == (Kind.LOST, "the warning `left out`")
    assert verdict("x was left out", warns="left out") == (Kind.EQUAL, "")
