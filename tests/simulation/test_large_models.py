"""Arrays that stay in shared memory or on the disk, and rounds that go out as one batch."""

import pytest

from harness import report_in, write_app
from simulation.test_one_command import simulate

KEEPING_CLIENT = """
    first = []

    @client.train()
    def train(message, context):
        # It is read only when other models have come since.
        if not first:
            first.append(message.content["arrays"])
        (layer,) = message.content["arrays"].to_numpy_ndarrays()
        own = layer + context.node_config["partition-id"] + first[0]["0"].numpy()
        return Message(RecordDict({"arrays": ArrayRecord([own])}), reply_to=message)
"""
KEEPING_SERVER = """
    @server.main()
    def main(grid, context):
        kept = []
        for number in range(4):
            content = RecordDict({"arrays": ArrayRecord([np.full(300_000, 10.0 * number)])})
            kept += grid.send_and_receive(Message(content, n, "train") for n in grid.get_node_ids())
        layers = [reply.content["arrays"]["0"].numpy() for reply in kept]
        maps = Path("/proc/self/maps").read_text().splitlines()
        report(
            values=[np.unique(each).tolist() for each in layers],
            on_disk=sum("(deleted)" in line and "memfd:" not in line for line in maps),
        )
"""


@pytest.mark.parametrize(
    ("megabytes", "least", "most"), [(9000, 0, 0), (200, 6, 15), (100, 16, 16)]
)
def test_an_app_that_keeps_every_reply_has_them_all_whatever_the_memory(
    sandbox, megabytes, least, most
):
    app = write_app(sandbox, KEEPING_CLIENT, KEEPING_SERVER, tail="[tool.umbel]\nstateless = true")
    limited = ["prlimit", f"--rss={megabytes << 20}"]
    facts = report_in(simulate(sandbox, app, 4, before=limited).expect(0).stdout)
    assert facts["values"] == [[10 * number + node] for number in range(4) for node in range(4)]
    assert least <= facts["on_disk"] <= most


OLDER_CLIENT = """
    from flwr.client import NumPyClient

    class Adding(NumPyClient):
        def __init__(self, partition):
            self.partition = partition

        def fit(self, parameters, config):
            if self.partition == 1:
                raise RuntimeError("no data")
            return [parameters[0] / 3 + self.partition], 1 + self.partition, {}

        def evaluate(self, parameters, config):
            return float(parameters[0][0]) + self.partition, 1, {}

    client = ClientApp(lambda context: Adding(context.node_config["partition-id"]).to_client())
"""
OLDER_SERVER = """
    import threading
    from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.server import Server, ServerAppComponents, ServerConfig, SimpleClientManager
    from flwr.server.strategy import FedAvg

    random.seed(1)
    seen, threads = [], set()

    @sys.addaudithook
    def note(event, _):
        if event == "socket.sendmsg":
            threads.add(threading.get_ident())

    class Noting(FedAvg):
        def aggregate_fit(self, number, results, failures):
            model, _ = super().aggregate_fit(number, results, failures)
            said = [f"{type(it).__name__} {it}".split("Traceback")[0] for it in failures]
            ends = [parameters_to_ndarrays(model)[0][-1].item(), str(failures[0])[-70:]]
            seen.append([[client.cid for client, _ in results], said, ends])
            return model, {}

        def aggregate_evaluate(self, number, results, failures):
            seen.append([result.loss for _, result in results])
            if number == 2:
                report(seen=seen, threads=len(threads))
            return None, {}

    def server_fn(context):
        if context.run_config["counts"]:
            compat = sys.modules["flwr.server.compat.grid_client_proxy"].compat
            compat.fitins_to_recorddict = lambda *args, stock=compat.fitins_to_recorddict, **kw: (
                seen.append("sent") or stock(*args, **kw)
            )
        first = ndarrays_to_parameters([np.ones(100_000, "f4")])
        strategy = Noting(initial_parameters=first)
        own = Server(client_manager=SimpleClientManager(), strategy=strategy)
        own.set_max_workers(context.run_config["threads"] or None)
        return ServerAppComponents(server=own, config=ServerConfig(2))

    server = ServerApp(server_fn=server_fn)
"""


def test_a_round_of_a_server_fn_app_is_one_batch_with_the_outcome_of_flowers_threads(sandbox):
    def facts_with(threads, counts=False):
        config = {"threads": threads, "counts": counts}
        app = write_app(sandbox, OLDER_CLIENT, OLDER_SERVER, config=config)
        return report_in(simulate(sandbox, app, 5, "--node-cpus=1").expect(0).stdout)

    batched, threaded = facts_with(0), facts_with(3)
    assert batched["seen"] == threaded["seen"]
    assert "no data" in batched["seen"][0][1][0]
    assert batched["threads"] == 1 < threaded["threads"]
    assert facts_with(0, counts=True)["seen"].count("sent") == 2 * 5
