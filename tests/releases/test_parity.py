"""Flower's own recipes give on Umbel what they give on stock."""

import numpy as np
import pytest

from harness import ROOT, Flwr, Release, Server, StockSuperLink, Umbel, start_node, start_supernode

pytestmark = pytest.mark.slow
RECIPES = ROOT / "tests/releases/recipes"
# Stock sums replies in the order of their arrival, and SecAgg+ rounds at random.
TOLERANCES = {
    "secagg": 5e-5,
    "privacy:server-fixed": 1e-12,
    "privacy:client-adaptive": 1e-12,
    "privacy:local": 1e-12,
    "pytorch": 1e-5,
}


@pytest.mark.parametrize("recipe", TOLERANCES)
def test_the_final_model_is_stocks(sandbox, recipe, runner):
    release = Release("1.42.0+torch" if recipe == "pytorch" else "1.42.0").installed()
    server = Server(sandbox, release, "--runner", runner, "--reply-hold", "6s").start()
    addresses = {"stock": StockSuperLink(sandbox, release).fleet, "umbel": server.address}
    runs = []
    for name, address in addresses.items():
        for partition in range(3):
            if name == "umbel" and runner != "stock":
                start_node(sandbox, release, address, partition, 3)
            else:
                start_supernode(sandbox, release, address, partition, 3, name=f"{name}-node")
        out = sandbox.path / f"{name}.npy"
        flwr = Flwr(sandbox, release, address, name)
        runs.append((flwr.stream(RECIPES, recipe=recipe, out=out), out))

    models = []
    for process, out in runs:
        process.wait(600)
        models.append(np.load(out))
    stock, umbel = models
    print(f"{recipe}: largest difference {np.abs(stock - umbel).max():.1e}")
    assert np.count_nonzero(stock) >= 100
    np.testing.assert_allclose(umbel, stock, rtol=0, atol=TOLERANCES[recipe])

    (run,) = Umbel(sandbox, server.dir).runs()
    ended = Umbel(sandbox, server.dir).wait(run)
    assert (ended["details"], ended["short"], ended["error_replies"]) == ("", None, 0)
    with np.load(server.dir / "outputs" / run / "umbel_final_model.npz") as kept:
        numbers = np.concatenate([array.ravel() for array in kept.values()])
    np.testing.assert_array_equal(numbers, umbel.ravel())
