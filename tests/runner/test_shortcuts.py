"""The runner's shortcuts give flwr's own bytes, and step aside for what they do not know."""

import subprocess
from pathlib import Path

import pytest

from harness import RELEASES, Release
from harness.layout import ROOT

CHECKS = ["codec", "weighted_means", "stored_bytes", "replaced_by_the_app", "edited_in_flwr"]
USUAL = [Release("1.18.0"), *RELEASES]
OTHERS = [each for minor in range(19, 42) if (each := Release(f"1.{minor}.0")) not in USUAL]


def run_in(release, script, *words):
    done = subprocess.run(
        [release.bin / "python", "-B", Path(__file__).with_name(script), *words],
        env={"PYTHONPATH": ROOT / "python"},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "passed\n", done.stderr


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("release", USUAL, ids=str)
def test_a_shortcut_does_what_flwr_does(release, check):
    run_in(release, "shortcut_checks.py", check)


@pytest.mark.slow
@pytest.mark.parametrize("release", OTHERS, ids=str)
def test_so_it_does_on_every_other_release(release):
    for check in CHECKS:
        run_in(release.installed(), "shortcut_checks.py", check)


@pytest.mark.parametrize(
    "check", ["held", "reused", "one_layer", "over_budget", "in_pieces", "ever_new_sizes"]
)
def test_arrays_stay_whole_wherever_they_lie(check):
    run_in(RELEASES[1], "payload_checks.py", check)
