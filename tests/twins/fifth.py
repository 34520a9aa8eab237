"""The pair of a campaign's first and fifth run, which have the same config."""

import dataclasses
import random

from harness import UMBEL
from twins.catalogue.folders import BESIDE_CODE, FOLDERS, WORKING_FILES
from twins.judge import Kind, Verdict, compare
from twins.lab import NODES, write_files, write_standalone

RUNS = 5


def with_folder_habits(app):
    """An app that has been given some of them keeps those."""
    if any(each in FOLDERS for each in app.plain):
        return app
    chance = random.Random(f"folders {app.seed}")
    chosen = [each for each in FOLDERS if chance.random() < 0.4]
    return dataclasses.replace(app, plain=(*app.plain, *chosen))


def contents(paths):
    return {path: path.read_bytes() if path.is_file() else None for path in paths}


class Fifth:
    def __init__(self, lab, app, _cache=None):
        self.lab, self.app = lab, with_folder_habits(app)
        self.name = f"twins-{app.seed}"
        self.folder = lab.server.cwd / self.name
        write_files(lab.server.cwd, WORKING_FILES)
        write_standalone(self.app, self.folder)
        write_files(self.folder, BESIDE_CODE)
        traits = {trait for each in self.app.plain for trait in each.gives}
        if "src_layout" in traits:
            (self.folder / "src").mkdir()
            (self.folder / app.package).rename(self.folder / "src" / app.package)
        with (self.folder / "pyproject.toml").open("a") as project:
            project.write("repeat = 0\n")
        # The lab's own nodes have only the FAB, and virtual ones work in the run's mirror.
        is_simulated = "shared_host" in traits or app.seed % 2
        self.file = lab.sandbox.dir("campaigns") / f"{self.name}.toml"
        self.file.write_text(
            f'name = "{self.name}"\napp = "{self.folder}"\nsweep.repeat = {list(range(RUNS))}\n'
            + (f"simulation.num-supernodes = {NODES}\n" if is_simulated else "")
        )

    def _own_files(self):
        working = [self.lab.server.cwd / name for name in WORKING_FILES]
        beside = [path for each in working[1:] for path in each.parent.iterdir()]
        paths = [*working, *beside, *self.folder.rglob("*")]
        return contents(path for path in paths if "__pycache__" not in path.parts)

    def begin(self):
        self.before = self._own_files()
        command = [UMBEL, "campaign", "run", self.file, "--dir", self.lab.server.dir]
        # `flwr build` looks for the app's modules, as an editable install would let it.
        env = {"PYTHONPATH": str(self.folder / "src")}
        self.lab.sandbox.run("umbel", command, release=self.lab.release, env=env).expect(0)

    def finish(self):
        rows = self.lab.umbel.json("campaign", "results", self.name)
        assert len(rows) == RUNS
        after = self._own_files()
        if changed := {path for path, _ in self.before.items() ^ after.items()}:
            return Verdict(self.app, Kind.SILENT, f"the user's {min(changed)} changed")
        first, fifth = (self.lab.result(row["run"]) for row in (rows[0], rows[-1]))
        verdict = compare(self.app, first, fifth, rows[-1]["details"], (Kind.EQUAL, ""))
        return Verdict(self.app, *verdict)
