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

    @property
    def bin(self) -> Path:
        return ROOT / ".venvs" / f"flwr-{self.name}.0" / "bin"


OLD = Release("1.22", "grpc")
NEW = Release("1.42", "http")
