"""The pair of a campaign's first and fifth run, which have the same config.

Some apps have a file edited after the first run.
"""

import dataclasses
import random
from pathlib import Path

from harness import UMBEL
from twins.catalogue.edits import EDITS
from twins.catalogue.folders import BESIDE_CODE, FOLDERS, WORKING_FILES
from twins.judge import Kind, Verdict, compare
from twins.lab import NODES, write_files, write_standalone

RUNS = 5
_GOING_ON = {"used": "--changed-app=keep", "splits": "--changed-app=mix"}


def with_folder_habits(app):
    """An app that has been given some of them keeps those."""
    if any(each in FOLDERS for each in app.plain):
        return app
    chance = random.Random(f"folders {app.seed}")
    chosen = [each for each in FOLDERS if chance.random() < 0.4]
    chosen += chance.choices(EDITS, [each.weight for each in EDITS], k=chance.choice([0, 1, 1]))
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
        self.settings = f"simulation.num-supernodes = {NODES}\n" if is_simulated else ""
        package = self.folder / ("src" if "src_layout" in traits else "") / app.package
        places = {"lab": lab.own_files, "app": self.folder, "package": package, "seed": app.seed}
        edits = [each.code["edit"] for each in self.app.plain if "edit" in each.code]
        self.edited = [Path(each.format(**places)) for each in edits]
        self.changed = set()
        if "input" in traits:
            self.settings += f"inputs = {[str(path) for path in self.edited]}\n"

    def _own_files(self):
        working = [self.lab.server.cwd / name for name in WORKING_FILES]
        beside = [path for each in working[1:] for path in each.parent.iterdir()]
        paths = [*working, *beside, *self.folder.rglob("*")]
        return contents(path for path in paths if "__pycache__" not in path.parts)

    def begin(self):
        flags = []
        if self.edited:
            self._edit(1)
            self._run(1)
            self._edit(2)
            flags = [flag for trait, flag in _GOING_ON.items() if trait in self.app.traits]
        self._run(RUNS, *flags)

    def _edit(self, number):
        for path in self.edited:
            path.write_text(f"RATE = {number}\n")

    def _run(self, count, *flags):
        self.file.write_text(
            f'name = "{self.name}"\napp = "{self.folder}"\nsweep.repeat = {list(range(count))}\n'
            + self.settings
        )
        before = self._own_files()
        command = [UMBEL, "campaign", "run", self.file, "--dir", self.lab.server.dir, *flags]
        # `flwr build` looks for the app's modules, as an editable install would let it.
        env = {"PYTHONPATH": str(self.folder / "src")}
        self.lab.sandbox.run("umbel", command, release=self.lab.release, env=env).expect(0)
        self.changed |= {path for path, _ in before.items() ^ self._own_files().items()}

    def finish(self):
        rows = self.lab.umbel.json("campaign", "results", self.name)
        assert len(rows) == RUNS
        if self.changed:
            return Verdict(self.app, Kind.SILENT, f"the user's {min(self.changed)} changed")
        fingerprints = [row["fingerprint"] for row in rows]
        if "splits" in self.app.traits:
            if fingerprints[0] in fingerprints[1:]:
                return Verdict(self.app, Kind.MISLABELLED, "two experiments have one")
            # The second run is the fifth's twin.
            del rows[0], fingerprints[0]
        if len(set(fingerprints)) > 1:
            return Verdict(self.app, Kind.MISLABELLED, "one experiment has several")
        first, fifth = (self.lab.result(row["run"]) for row in (rows[0], rows[-1]))
        verdict = compare(self.app, first, fifth, rows[-1]["details"], (Kind.EQUAL, ""))
        return Verdict(self.app, *verdict)
