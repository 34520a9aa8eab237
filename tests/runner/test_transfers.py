"""A native node moves only what is lacking, also after a restart in mid-transfer."""

import contextlib
import signal
from pathlib import Path

import pytest

from faults.link import DOWN, UP, Link
from harness import RELEASES, UMBEL, Cluster, report_in, wait_until, write_app
from resuming.props import damage

NEW = RELEASES[-1]
LAYERS, LAYER = 20, 1_200_000
MODEL = LAYERS * LAYER
# A transfer is held after 14 layers, of which four may be under way.
HELD, WHOLE = 14 * LAYER, 9
MODELS = f"""
    def model(seed):
        return list(np.random.default_rng(seed).random(({LAYERS}, {LAYER // 8})))
"""
FROZEN_CLIENT = """
    @client.train()
    def train(message, context):
        layers = message.content["arrays"].to_numpy_ndarrays()
        layers[-1] += 1
        metrics = MetricRecord({"num-examples": 1})
        return Message(RecordDict({"arrays": ArrayRecord(layers), "m": metrics}), reply_to=message)

    @client.evaluate()
    def evaluate(message, context):
        return Message(RecordDict({"m": MetricRecord({"num-examples": 1})}), reply_to=message)
"""
FROZEN_SERVER = """
    from flwr.serverapp.strategy import FedAvg

    @server.main()
    def main(grid, context):
        strategy = FedAvg(min_train_nodes=1, min_evaluate_nodes=1, min_available_nodes=1)
        got = strategy.start(grid, ArrayRecord(model(0)), 7).arrays.to_numpy_ndarrays()
        expected = model(0)
        for _ in range(7):
            expected[-1] += 1
        report(is_right=np.array_equal(got, expected))
"""
# Each training draws a token, and puts it into the reply, the state and a file.
CLIENT = """
    def tokens():
        return Path(os.environ["UMBEL_RUN_DIR"])

    @client.train()
    def train(message, context):
        token = os.urandom(8).hex()
        print("trains", flush=True)
        context.state[token] = context.state[context.run_config["record"]] = ConfigRecord()
        (tokens() / token).touch()
        reply = answer(message, token=token)
        layers = message.content["arrays"].to_numpy_ndarrays()
        reply.content["arrays"] = ArrayRecord([layer + 1 for layer in layers])
        return reply

    @client.query()
    def query(message, context):
        state = [name for name in context.state if name != context.run_config["record"]]
        return answer(message, state=state, files=os.listdir(tokens()))
"""
SERVER = """
    @server.main()
    def main(grid, context):
        (node,) = grid.get_node_ids()
        message = Message(RecordDict({"arrays": ArrayRecord(model(0))}), node, "train")
        (reply,) = grid.send_and_receive([message])
        is_right = np.array_equal(reply.content["arrays"].to_numpy_ndarrays(), np.add(model(0), 1))
        report(is_right=is_right, **facts(reply), **ask(grid)[0])
"""
REUSING_SERVER = """
    import contextlib, gc

    def spare_files():
        paths = Path(f"/proc/{os.getppid()}/fd").iterdir()
        found = set()
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                if (stat := path.stat()).st_size > 10_000_000:
                    found.add(stat.st_ino)
        return found

    @server.main()
    def main(grid, context):
        def train(seed):
            (node,) = grid.get_node_ids()
            message = Message(RecordDict({"arrays": ArrayRecord(model(seed))}), node, "train")
            return list(grid.send_and_receive([message]))[0].content["arrays"]

        def is_right(arrays, seed):
            return np.array_equal(arrays.to_numpy_ndarrays(), np.add(model(seed), 1))

        held, checks, files = train(0), [], []
        for seed in (1, 2, 3):
            checks.append(is_right(train(seed), seed))
            gc.collect()
            files.append(sorted(spare_files()))
        report(checks=[*checks, is_right(held, 0)], files=files)
"""


class Site:
    """One node or group behind a link that counts."""

    def __init__(self, sandbox, *flags):
        self.sandbox, self.flags = sandbox, flags
        self.cluster = Cluster(sandbox, NEW, nodes=0)
        port = int(self.cluster.server.address.rpartition(":")[2])
        self.link = sandbox.closing(Link(port, "127.0.0.1"))
        self.spools = sandbox.path / "node/nodes/site.transfers"
        self.processes = []
        self.start()
        self.cluster.umbel.wait_for_ready_nodes(1)

    def start(self):
        command = [UMBEL, "node", "--name", "site", "--server", self.link.address, "--insecure"]
        command += ["--dir", self.sandbox.path / "node", *self.flags]
        self.processes.append(self.sandbox.start("node", command, release=NEW))

    def hold(self, direction, record="plain"):
        """Start a run, and return in the middle of its transfer."""
        trap = self.link.delay_after(direction, HELD)
        app = write_app(self.sandbox, CLIENT, MODELS + SERVER, config={"record": record})
        self.run = self.cluster.submit(app)
        trap.wait()

    def kill(self, how=signal.SIGKILL):
        self.processes[-1].send(how)
        self.processes[-1].wait()
        self.processes[-1].kill_tree()
        self.link.cut()
        self.link.release()
        self.link.moved = {UP: 0, DOWN: 0}

    def files(self, kind):
        return list(self.spools.glob(f"*/{kind}/*"))

    def expect_no_files(self):
        wait_until(lambda: not any(self.spools.iterdir()), "the run's files to be removed")

    def finish(self):
        """Start the node again. Return how often it has trained in all."""
        self.start()
        assert self.cluster.umbel.wait(self.run)["short"] is None
        facts = report_in(self.cluster.umbel.logs(self.run))
        assert facts["is_right"]
        assert facts["state"] == facts["files"] == [facts["token"]]
        self.expect_no_files()
        return sum(process.stdout.count("trains") for process in self.processes)

    def largest_open_file(self):
        sizes = []
        for descriptor in Path(f"/proc/{self.processes[-1].pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                sizes.append(descriptor.stat().st_size)
        return max(sizes)


@pytest.mark.parametrize("flags", [[], ["--virtual", 2]], ids=["real", "virtual"])
def test_frozen_layers_and_the_own_reply_are_not_downloaded_again(sandbox, flags):
    site = Site(sandbox, *flags)
    assert site.cluster.report(write_app(sandbox, FROZEN_CLIENT, MODELS + FROZEN_SERVER))[
        "is_right"
    ]
    assert MODEL < site.link.moved[DOWN] < MODEL + 2 * LAYER
    site.expect_no_files()
    wait_until(lambda: site.largest_open_file() < LAYER, "the cache to be freed")


def test_a_reply_takes_the_file_of_an_earlier_one_that_the_app_has_let_go_of(sandbox):
    app = write_app(sandbox, CLIENT, MODELS + REUSING_SERVER, config={"record": "plain"})
    facts = Cluster(sandbox, NEW, nodes=1).report(app)
    assert facts["checks"] == [True] * 4
    assert facts["files"][0] == facts["files"][1] == facts["files"][2] != []


def test_a_download_goes_on_and_a_damaged_piece_comes_again(sandbox):
    site = Site(sandbox)
    site.hold(DOWN)

    def whole():
        return [file for file in site.files("chunks") if file.stat().st_size > LAYER]

    wait_until(lambda: len(whole()) >= WHOLE, "the layers to reach the disk")
    site.kill()
    kept = whole()
    damage(kept[0])
    assert site.finish() == 1
    assert site.link.moved[DOWN] // LAYER == LAYERS - len(kept) + 1


@pytest.mark.parametrize(
    ("flags", "how"),
    [([], signal.SIGKILL), ([], signal.SIGTERM), (["--virtual", 1], signal.SIGKILL)],
    ids=["killed", "stopped", "virtual"],
)
def test_an_upload_goes_on_without_a_second_training(sandbox, flags, how):
    site = Site(sandbox, *flags)
    site.hold(UP)
    assert not any(path.stat().st_mode & 0o077 for path in [site.spools, *site.spools.rglob("*")])
    site.kill(how)
    assert site.finish() == 1
    assert site.link.moved[UP] // LAYER <= LAYERS - WHOLE
    assert site.link.moved[DOWN] < LAYER


def test_a_damaged_reply_is_made_again_from_the_state_and_files_before_it(sandbox):
    site = Site(sandbox)
    site.hold(UP)
    site.kill()
    damage(*site.files("replies"))
    assert site.finish() == 2


def test_a_reply_from_a_context_with_keys_stays_off_the_disk(sandbox):
    site = Site(sandbox)
    site.hold(UP, record="secaggplus_state")
    assert site.files("chunks")
    assert not site.files("replies")


def test_a_node_with_its_state_in_memory_writes_no_transfer(sandbox):
    site = Site(sandbox, "--state-in-memory")
    site.hold(UP)
    assert not site.spools.exists()


def test_a_node_removes_the_files_of_a_run_that_ended_without_it(sandbox):
    site = Site(sandbox)
    site.hold(UP)
    site.kill()
    site.cluster.umbel.json("stop", site.run)
    assert site.files("replies")
    site.start()
    site.expect_no_files()
