"""The twins hold on a cluster's old kernel, which has neither user namespaces nor Landlock."""

import pytest

from harness import RELEASES
from harness.old_kernel import ON_OLD_KERNEL
from twins.catalogue.files import FILES
from twins.catalogue.folders import FOLDERS
from twins.fifth import Fifth
from twins.judge import Kind
from twins.lab import TwinSandbox
from twins.pairs import Resumed
from twins.play import play
from twins.test_fifth import app_with

WRITING = [each for each in FILES if each.name == "files_in_the_working_directory"]


@pytest.mark.parametrize(
    ("pair", "habits"), [(Fifth, FOLDERS), (Resumed, WRITING)], ids=["fifth", "resumed"]
)
def test_a_runs_files_are_its_own_without_privileges(tmp_path, pair, habits):
    with TwinSandbox(tmp_path) as sandbox:
        sandbox.wrapper = ON_OLD_KERNEL
        (verdict,) = play(sandbox, RELEASES[0], pair, [app_with(1, habits)], jobs=1)
    assert (verdict.kind, verdict.reason) == (Kind.EQUAL if pair is Fifth else Kind.RESUMED, "")
