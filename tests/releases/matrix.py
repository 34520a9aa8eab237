"""Exercises every release on the runner, and with its own programs. See scripts/matrix."""

import csv
import re
import shutil
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import ROOT, Release, Sandbox
from releases.exercise import MODES, STEPS, exercise
from scripts.test_scripts import check_server_app, check_two_simulations

TABLE = (ROOT / "crates/common/wire/src/flower/releases.csv").read_text().splitlines()
SERVED = [Release(row["version"]) for row in csv.DictReader(TABLE) if row["support"] == "tested"]
NIGHTLY = Release("nightly")
# The last of each earlier series, on which only scripts run.
EARLY = "3.0 4.0 5.0 6.0 7.0 8.0 9.0 10.0 11.1 12.0 13.1 14.0 15.2 16.0 17.0 18.0 19.0 20.0"
ONLY_FOR_SCRIPTS = [Release(f"1.{each}") for each in EARLY.split()]


def passed_steps(release, mode):
    path, passed = Path(tempfile.mkdtemp(prefix=f"matrix-{release}-{mode}-")), []
    try:
        with Sandbox(path) as sandbox:
            for step in exercise(sandbox, release, mode):
                passed.append(step)
    except Exception:
        print(f"{release} {mode} failed after {passed}; see {path}", file=sys.stderr)
        traceback.print_exc()
        # If all steps passed, it was the clean-up that found a panic.
        return passed[: len(STEPS) - 1]
    shutil.rmtree(path)
    print(f"{release} {mode} passed", file=sys.stderr)
    return passed


def runs_scripts(release):
    path = Path(tempfile.mkdtemp(prefix=f"matrix-{release}-scripts-"))
    try:
        with Sandbox(path) as sandbox:
            check_two_simulations(sandbox, release)
            # `run_simulation` came with this one.
            if release.minor >= 8:
                check_server_app(sandbox, release)
    except Exception:
        print(f"{release} failed with a script; see {path}", file=sys.stderr)
        traceback.print_exc()
        return False
    shutil.rmtree(path)
    return True


def row(release, outcomes):
    def cell(step):
        modes = [mode for mode in MODES if step in outcomes.get((release, mode), ())]
        if release in ONLY_FOR_SCRIPTS:
            return ""
        return "all" if len(modes) == len(MODES) else f"**{', '.join(modes) or 'none'}**"

    name = release.version
    if release == NIGHTLY:
        frozen = (release.bin.parent / "installed.txt").read_text()
        name = re.search(r"flwr-nightly==(\S+)", frozen)[1] + " (provisional)"
    return [name, *map(cell, STEPS)]


def main(versions):
    releases = [release.installed() for release in map(Release, versions)]
    releases = releases or [
        release.installed() for release in (*ONLY_FOR_SCRIPTS, *SERVED, NIGHTLY)
    ]
    cases = [(it, mode) for it in releases if it not in ONLY_FOR_SCRIPTS for mode in MODES]
    with ThreadPoolExecutor(3) as pool:
        scripts = list(pool.map(runs_scripts, releases))
        outcomes = dict(zip(cases, pool.map(lambda it: passed_steps(*it), cases), strict=True))

    rows = [["flwr", *STEPS, "scripts"], ["---"] * (2 + len(STEPS))]
    for release, has_passed in zip(releases, scripts, strict=True):
        rows.append([*row(release, outcomes), "yes" if has_passed else "**no**"])
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    print(table)
    return not all(scripts) or any(len(passed) < len(STEPS) for passed in outcomes.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
