"""Where scripts/test leaves the programs under test."""

import fcntl
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
UMBEL = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug" / "umbel"


@dataclass(frozen=True)
class Release:
    """An installed release of flwr."""

    # As scripts/venv takes it: 1.42.0, 1.42.0+torch or nightly.
    version: str

    @property
    def minor(self):
        return 43 if self.version.startswith("nightly") else int(self.version.split(".")[1])

    @property
    def speaks_http(self):
        """With all its programs. Those just before it do with some."""
        return self.minor >= 40

    def installed(self):
        """For a release that scripts/test does not set up."""
        script = ROOT / "scripts/venv"
        with script.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            subprocess.run([script, f"flwr-{self.version}"], check=True)
        return self

    @property
    def bin(self):
        return ROOT / ".venvs" / f"flwr-{self.version}" / "bin"

    def __str__(self):
        return self.version


RELEASES = (Release("1.22.0"), Release("1.42.0"))
