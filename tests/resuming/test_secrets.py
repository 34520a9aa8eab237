"""The keys and seeds of secure aggregation reach no disk, and its runs still resume."""

import pytest

from harness import RELEASES, Cluster, Exit, report_in, wait_until, write_app
from resuming.props import resumed

CLIENT = """
    from flwr.client import NumPyClient
    from flwr.client.mod import secaggplus_mod

    class Counting(NumPyClient):
        def __init__(self, state):
            self.own = state.setdefault("own", MetricRecord({"count": 0}))

        def fit(self, arrays, config):
            self.own["count"] += 1
            # The mod rounds at random.
            np.random.seed(0)
            return [np.full(1, self.own["count"] / 10)], 100, {}

    client = ClientApp(lambda context: Counting(context.state).to_client(), mods=[secaggplus_mod])
"""
SERVER = """
    from flwr.common import ndarrays_to_parameters
    from flwr.server import LegacyContext, ServerConfig
    from flwr.server.strategy import FedAvg
    from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

    @server.main()
    def main(grid, context):
        afford_every_checkpoint()

        def evaluate(number, arrays, config):
            if (number, os.environ["UMBEL_ATTEMPT"]) == (3, "1"):
                os.kill(os.getpid(), 9)
            if number == 4:
                report(model=float(arrays[0][0]))

        start = ndarrays_to_parameters([np.zeros(1)])
        strategy = FedAvg(fraction_evaluate=0, initial_parameters=start, evaluate_fn=evaluate)
        workflow = DefaultWorkflow(SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2))
        workflow(grid, LegacyContext(context, ServerConfig(num_rounds=4), strategy))
"""


@pytest.mark.parametrize("is_simulated", [False, True], ids=["real", "virtual"])
def test_a_killed_run_leaves_no_key_and_goes_on_with_the_rest_of_the_state(sandbox, is_simulated):
    cluster = Cluster(sandbox, RELEASES[0], nodes=0 if is_simulated else 3)
    app, flags = write_app(sandbox, CLIENT, SERVER), ["--simulate", 3] * is_simulated
    run = cluster.umbel.wait(cluster.umbel.json("run", app, *flags)["id"], Exit.FAILED)
    wait_until(lambda: not any(cluster.server.dir.glob("apps/*")), "its folder to be removed")
    contents = [path.read_bytes() for path in sandbox.path.rglob("*") if path.is_file()]
    assert any(b'"own", {"metrics"' in each for each in contents)
    assert not any(b"rd_seed" in each or b"sk1_share" in each for each in contents)

    last = resumed(cluster.umbel, run)
    assert (last["resumed"]["round"], last["resumed"]["replies_matched"]) == (2, True)
    assert last["details"] == ""
    assert report_in(cluster.umbel.logs(last["id"]))["model"] == pytest.approx(0.4, abs=1e-3)
