"""The Flower apps that tests run, and the means to steer them."""

import json
import re

from harness.layout import ROOT
from harness.waiting import wait_until

DIGITS = ROOT / "examples/digits"
SEEDED = ROOT / "tests/apps/seeded"
LEGACY = ROOT / "tests/apps/legacy"
SCRIPTED = ROOT / "tests/apps/scripted"
SNIPPET = ROOT / "tests/apps/snippet"
BROKEN = ROOT / "tests/apps/broken"


def run_config_flags(config):
    """--run-config as both flwr and umbel take it."""
    # These JSON values are TOML too. A path becomes a string.
    pairs = [f"{key}={json.dumps(value, default=str)}" for key, value in config.items()]
    return ["--run-config", " ".join(pairs)] if pairs else []


def model_digest(log):
    """The digest of the final model in the log of SEEDED or LEGACY."""
    digests = re.findall(r"final model ([0-9a-f]{64})", log)
    assert len(digests) == 1, f"expected one final model in:\n{log}"
    return digests[0]


class Gate:
    """Holds SEEDED's ClientApps in the middle of a round. Pass `gate=gate.path` to the run."""

    def __init__(self, sandbox, name="gate"):
        self.path = sandbox.dir(name)

    def hold(self, server_round, partition):
        (self.path / f"hold-{server_round}-{partition}").touch()

    def release(self, server_round, partition):
        (self.path / f"hold-{server_round}-{partition}").unlink()

    def wait_for(self, server_round, partition):
        """Wait until that ClientApp is training, and return its pid."""
        arrival = self.path / f"reached-{server_round}-{partition}"
        pid = wait_until(
            lambda: arrival.exists() and arrival.read_text(),
            f"partition {partition} to reach round {server_round}",
        )
        return int(pid)


def report_in(log):
    """What SCRIPTED or SNIPPET has reported, or None before it has."""
    match = re.search(r"report (\{.*\}) end of report", log)
    return match and json.loads(match[1])
