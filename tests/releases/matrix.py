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

TABLE = (ROOT / "crates/common/wire/src/flower/releases.csv").read_text().splitlines()
SERVED = [Release(row["version"]) for row in csv.DictReader(TABLE) if row["support"] == "tested"]
NIGHTLY = Release("nightly")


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


def row(release, outcomes):
    def cell(step):
        modes = [mode for mode in MODES if step in outcomes[release, mode]]
        return "all" if len(modes) == len(MODES) else f"**{', '.join(modes) or 'none'}**"

    name = release.version
    if release == NIGHTLY:
        frozen = (release.bin.parent / "installed.txt").read_text()
        name = re.search(r"flwr-nightly==(\S+)", frozen)[1] + " (provisional)"
    return [name, *map(cell, STEPS)]


def main(versions):
    releases = [release.installed() for release in map(Release, versions)]
    releases = releases or [release.installed() for release in (*SERVED, NIGHTLY)]
    cases = [(release, mode) for release in releases for mode in MODES]
    with ThreadPoolExecutor(3) as pool:
        outcomes = dict(zip(cases, pool.map(passed_steps, *zip(*cases, strict=True)), strict=True))

    rows = [["flwr", *STEPS], ["---"] * (1 + len(STEPS)), *(row(r, outcomes) for r in releases)]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    print(table)
    return any(len(passed) < len(STEPS) for passed in outcomes.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
