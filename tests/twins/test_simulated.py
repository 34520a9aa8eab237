"""A small sample of the twins of simulations."""

import pytest

from harness import RELEASES
from twins.compose import compose
from twins.lab import TwinSandbox
from twins.play import play
from twins.simulated import Devices, Script, Virtual, Workers


@pytest.mark.parametrize(
    ("pair", "client"),
    [
        (Workers, "client_seeded_at_import"),
        (Script, "client_seeded_at_import"),
        (Devices, "client_seeded_per_message"),
        (Virtual, "client_seeded_per_message"),
    ],
)
def test_a_simulation_equals_its_twin(tmp_path, pair, client):
    def has_client(app):
        return any(each.name == client for each in app.habits) and app.is_seeded

    apps = [app for app in map(compose, range(60)) if has_client(app) and not app.is_refusable][:3]
    with TwinSandbox(tmp_path) as sandbox:
        verdicts = list(play(sandbox, RELEASES[0], pair, apps, jobs=2))
    assert [str(each) for each in verdicts if not each.is_expected] == []
    assert len(verdicts) == 3
