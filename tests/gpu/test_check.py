"""`scripts/check-gpu`, as far as it goes without a GPU."""

import pytest

from gpu import check
from harness import UMBEL, Release
from harness.layout import ROOT


def test_a_model_that_differs_or_is_missing_fails():
    twin = "round 1 made aa at 1.0\nround 2 made bb at 2.0\n"
    check.require_same(f"{twin}round 3 made cc at 3.0", twin)
    with pytest.raises(check.Failed, match="from round 2 on"):
        check.require_same(twin.replace("bb", "cc"), twin)
    for log, other in [("round 1 made aa at 1.0", twin), ("", "")]:
        with pytest.raises(check.Failed, match="has not made"):
            check.require_same(log, other)


@pytest.mark.slow
def test_all_checks_that_need_no_gpu_pass_on_the_cpu(sandbox):
    command = [ROOT / "scripts/check-gpu", "--binary", UMBEL, "--cpu"]
    process = sandbox.start("check", command, release=Release("1.42.0+torch").installed())
    said = process.expect(0, timeout=600).stdout
    verdicts = [line.split()[0] for line in said.splitlines()[1:] if not line.startswith(" ")]
    assert (verdicts.count("ok"), verdicts.count("skipped")) == (len(check.NAMES) - 2, 2)
