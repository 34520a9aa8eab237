"""A small sample of the twins of a campaign's first and fifth run."""

import dataclasses

from harness import RELEASES
from twins.catalogue.edits import EDITS
from twins.catalogue.folders import FOLDERS
from twins.catalogue.habit import habit
from twins.compose import compose
from twins.fifth import Fifth
from twins.judge import Kind
from twins.lab import TwinSandbox
from twins.play import play


def app_with(seed, habits):
    app = compose(seed, lambda each: each.released)
    return dataclasses.replace(app, plain=(*app.plain, *habits))


def test_the_fifth_run_equals_the_first_unless_the_app_counts_its_runs_elsewhere(tmp_path):
    counter = tmp_path / "counter"
    planted = f"summary['runs'] = open('{counter}', 'ab', 0).tell(); os.system('echo >> {counter}')"
    on_any_node = [each for each in FOLDERS if not each.gives]
    apps = [
        app_with(1, [*FOLDERS, EDITS[0]]),
        app_with(2, on_any_node),
        app_with(4, [FOLDERS[0], habit("planted", after=planted)]),
    ]
    with TwinSandbox(tmp_path) as sandbox:
        verdicts = list(play(sandbox, RELEASES[0], Fifth, apps, jobs=2))
    expected = [(Kind.EQUAL, ""), (Kind.EQUAL, ""), (Kind.SILENT, "files: summary.json")]
    assert [(each.kind, each.reason) for each in verdicts] == expected
