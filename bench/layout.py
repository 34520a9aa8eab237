"""Where scripts/bench leaves the programs that are measured."""

import os
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
UMBEL = TARGET / "release" / "umbel"
LOAD = TARGET / "release" / "umbel-load"
APP = ROOT / "bench" / "app"


@dataclass(frozen=True)
class Release:
    """An installed release of flwr, and what the load generator calls its protocol."""

    name: str
    dialect: str
    # What else its environment has, as scripts/venv names that.
    extras: str = ""

    @property
    def bin(self) -> Path:
        return ROOT / ".venvs" / f"flwr-{self.name}.0{self.extras}" / "bin"


OLD = Release("1.22", "grpc")
NEW = Release("1.42", "http")
WITH_RAY_AND_TORCH = Release("1.42", "http", "+simulation+torch+scikit-learn")
WITH_PFL = Release("1.42", "http", "+torch+pfl")
