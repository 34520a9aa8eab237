"""Consecutive runs on five nodes, while processes are killed and the network is cut.

Fails unless every run ends with the model and the figures of its unbroken twin, every long wait has
a reason, and memory, descriptors and files do not grow.
"""

import argparse
import collections
import contextlib
import hashlib
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil

from failover.haproxy import HaProxy
from failover.replicas import Replicas
from faults.link import Link
from harness import RELEASES, Flwr, Sandbox, Server, Umbel, start_node, wait_until
from harness.postgres import OwnPostgres
from harness.s3 import Bucket
from resuming.props import TENACIOUS

RELEASE = RELEASES[0]
NODES = 5
# Runs with the same seed and API are twins.
KINDS = [(seed, api) for seed in range(3) for api in ("strategy", "server_fn", "workflow")]
RUNS_AT_ONCE = 50
LONG_WAIT = 10
LONGEST_WAIT = 180
MOST_GROWTH = 1.2
MOST_DESCRIPTORS = 4


class Site:
    """Node 0 is never killed, so that any growth in it shows."""

    def __init__(self, sandbox, postgres):
        self.sandbox = sandbox
        self.replicas = postgres and Replicas(sandbox, postgres.url, Bucket(sandbox))
        if self.replicas:
            self.servers = self.replicas.pair(release=RELEASE)
            address = HaProxy(sandbox, self.servers).address
        else:
            self.servers = [Server(sandbox, RELEASE).start()]
            address = self.servers[0].address
        self.umbel = Umbel(sandbox, self.servers[0].dir, RELEASE)
        port = int(address.rpartition(":")[2])
        self.links = [sandbox.closing(Link(port, f"127.0.0.{n + 2}")) for n in range(NODES)]
        self.nodes = [self.start_node(number) for number in range(NODES)]
        self.fab = Flwr(sandbox, RELEASE, address).build(TENACIOUS)
        self.umbel.wait_for_ready_nodes(NODES)

    def start_node(self, number):
        return start_node(self.sandbox, RELEASE, self.links[number].address, number, NODES)

    def owner(self):
        return self.replicas.owner() if self.replicas else self.servers[0]

    def ask(self, *words):
        """Keeps asking while a replica takes over."""

        def answer():
            process = self.umbel.call(*words, "--format", "json")
            return process.status == 0 and [process.json()]

        return wait_until(answer, f"an answer to {words}")[0]


def kill(processes):
    """Return whether there was one."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in processes:
            process.kill()
            return True
    return False


def kill_server(site, _chance):
    (server := site.owner()).kill()
    server.start()
    return True


def kill_server_and_its_apps(site, _chance):
    (server := site.owner()).process.kill_tree()
    server.start()
    return True


def kill_server_app(site, _chance):
    return kill(
        each for each in site.owner().process.descendants("server_app") if each.name() != "exe"
    )


def kill_worker(site, chance):
    pythons = chance.choice(site.nodes).descendants("fork_server")
    with contextlib.suppress(psutil.NoSuchProcess):
        return kill([each for each in pythons if each.ppid() in {other.pid for other in pythons}])
    return False


def kill_node(site, chance):
    number = chance.randrange(1, NODES)
    site.nodes[number].kill_tree()
    site.nodes[number] = site.start_node(number)
    return True


def cut_network(site, chance):
    with contextlib.ExitStack() as stack:
        for link in chance.sample(site.links, chance.randint(1, NODES)):
            stack.enter_context(link.down())
        time.sleep(chance.uniform(0, 1))
    return True


SPARING_THE_SERVER = [kill_server_app, kill_server_app, kill_worker, kill_node, cut_network]
ALL_FAULTS = [*SPARING_THE_SERVER, kill_server, kill_server_and_its_apps]


class Soak:
    def __init__(self, site, options):
        self.site, self.options = site, options
        self.chance = random.Random(options.seed)
        self.twins = {}
        self.counts = collections.Counter()
        self.waits = []

    def campaign(self, name, trials, faults):
        """Return its results."""
        site, file = self.site, self.site.sandbox.path / f"{name}.toml"
        lines = [f'name = "{name}"', f'app = "{site.fab}"', "[config]", "rounds = 5"]
        lines += ["[policy]", "retries = 20", "chdir = true"]
        for trial in trials:
            seed, api = KINDS[trial % len(KINDS)]
            lines += ["[[runs]]", f"trial = {trial}", f"seed = {seed}", f'api = "{api}"']
        file.write_text("\n".join(lines))
        site.ask("campaign", "run", file, "--detach")
        done, since, due = 0, time.monotonic(), 0
        while (status := site.ask("campaign", "status", name))["status"] == "running":
            if status["completed"] > done:
                done, since = status["completed"], time.monotonic()
            elif (waited := time.monotonic() - since) > LONG_WAIT:
                self.explain(status, waited)
            time.sleep(self.chance.uniform(0, 1))
            if faults and done >= due and (fault := self.chance.choice(faults))(site, self.chance):
                self.counts[fault.__name__] += 1
                due = done + self.chance.randint(0, 2 * self.options.every)
        assert status["status"] == "completed", status
        return site.ask("campaign", "results", name)

    def explain(self, status, waited):
        for row in status["runs"]:
            if row["status"] == "running":
                summary = self.site.ask("why", row["attempts"][-1])["summary"]
                print(f"  after {waited:.0f} s: {summary}", flush=True)
                assert "waiting" in summary or "completed" in summary or "failed" in summary
        self.waits.append(waited)
        assert waited < LONGEST_WAIT

    def result(self, row):
        folder = self.site.sandbox.path / "pulled" / row["run"]
        wait_until(
            lambda: self.site.umbel.call("pull", row["run"], "--to", folder).status == 0, "it"
        )
        files = {
            path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()
        }
        assert files.keys() == {"log.txt", "umbel_final_model.npz"}, files
        return files, row["metrics"], row["rounds"]

    def judge(self, rows):
        for row in rows:
            twin = self.twins[row["config"]["seed"], row["config"]["api"]]
            assert self.result(row) == twin, f"run {row['run']} differs from its twin"
            assert "differed" not in row["details"], row
            self.counts["runs"] += 1
            self.counts["further attempts"] += len(row["attempts"]) - 1
            self.counts["runs resumed from a checkpoint"] += row["resumed_after"] is not None

    def measure(self):
        """Memory and descriptors at rest, once all that runs leave behind has gone."""
        site = self.site

        def leftovers():
            patterns = ["apps/*", "umbel.checkpoints/*", "*.blobs/**/*.*", "umbel.lineages/*/work"]
            found = [path for pattern in patterns for path in site.owner().dir.glob(pattern)]
            found += site.sandbox.path.glob("node-state/nodes/*.states/*")
            return found + (
                site.replicas.bucket.keys("state/umbel.checkpoints") if site.replicas else []
            )

        with contextlib.suppress(AssertionError):
            wait_until(lambda: not leftovers(), "files to be freed", 30)
        assert not leftovers(), leftovers()
        processes = {"server": site.owner().process, "node": site.nodes[0]}
        found = {name: psutil.Process(process.pid) for name, process in processes.items()}
        return {
            name: (each.memory_info().rss / 1e6, each.num_fds()) for name, each in found.items()
        }

    def play(self):
        for row in self.campaign("twins", range(len(KINDS)), []):
            self.twins[row["config"]["seed"], row["config"]["api"]] = self.result(row)
        runs, began, at_rest = self.options.runs, time.monotonic(), []
        step = min(RUNS_AT_ONCE, max(runs // 4, 1))
        for first in range(0, runs, step):
            # The server lives through the second half, so that any growth in it shows.
            spares = first >= runs // 2
            trials = range(first, min(first + step, runs))
            self.judge(
                self.campaign(f"from-{first}", trials, SPARING_THE_SERVER if spares else ALL_FAULTS)
            )
            measured = self.measure()
            at_rest += [measured] if spares else []
            usage = ", ".join(
                f"{name} {mb:.0f} MB and {fds} descriptors" for name, (mb, fds) in measured.items()
            )
            print(f"{time.monotonic() - began:4.0f} s, {trials.stop} runs: {usage}", flush=True)
        print(*(f"{name}: {count}" for name, count in sorted(self.counts.items())), sep="\n")
        print(
            f"longest wait for a run: {max(self.waits):.0f} s"
            if self.waits
            else f"no run took {LONG_WAIT} s"
        )
        for name, (memory, descriptors) in at_rest[-1].items():
            assert memory <= MOST_GROWTH * at_rest[0][name][0], f"the {name}'s memory has grown"
            assert descriptors <= at_rest[0][name][1] + MOST_DESCRIPTORS, (
                f"the {name} leaks descriptors"
            )


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--every", type=int, default=4, help="runs between faults, on average")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument(
        "--replicas", action="store_true", help="needs Postgres, garage and haproxy"
    )
    options = parser.parse_args()
    if options.runs < 4 or options.every < 0:
        parser.error("give at least 4 runs, and no negative --every")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    directory = Path(tempfile.mkdtemp(prefix="umbel-soak-"))
    print(f"seed {options.seed}; logs and state in {directory}", flush=True)
    with Sandbox(directory) as sandbox, contextlib.ExitStack() as stack:
        postgres = options.replicas and stack.enter_context(
            contextlib.closing(OwnPostgres(sandbox))
        )
        Soak(Site(sandbox, postgres), options).play()
    print("passed")


if __name__ == "__main__":
    sys.exit(main())
