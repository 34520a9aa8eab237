"""Where scripts/test leaves the programs under test."""

import os
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
UMBEL = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug" / "umbel"


@dataclass(frozen=True)
class Release:
    """An installed release of flwr."""

    version: str
    # Otherwise gRPC. The command lines of the two generations differ as well.
    speaks_http: bool

    @property
    def bin(self):
        return ROOT / ".venvs" / f"flwr-{self.version}" / "bin"

    def __str__(self):
        return self.version


RELEASES = (Release("1.22.0", speaks_http=False), Release("1.42.0", speaks_http=True))
