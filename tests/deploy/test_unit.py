"""deploy/umbel.service, as far as it can be tried without being the host's service manager."""

import re
import shlex

import pytest

from deploy.docker import check
from harness import ROOT, UMBEL
from harness.server import announcement

UNIT = (ROOT / "deploy/umbel.service").read_text()


@pytest.mark.systemd
def test_systemd_finds_no_fault(tmp_path):
    unit = tmp_path / "umbel.service"
    unit.write_text(UNIT.replace("/opt/umbel/bin/umbel", str(UMBEL)))
    # An unknown setting is only a warning, on stderr.
    assert check("sh", "-c", 'systemd-analyze verify "$0" 2>&1', unit) == ""


def test_the_units_flags_start_a_server(sandbox):
    flags = shlex.split(re.search(r'"UMBEL_FLAGS=(.*)"', UNIT)[1])
    sandbox.run("init", [UMBEL, "init"]).expect(0)
    server = sandbox.start("server", [UMBEL, "serve", *flags, "--host=127.0.0.1", "--port=0"])
    assert announcement(sandbox.path / ".umbel", server)["tls"]
