"""Wire-level runs through HAProxy, while two replicas and Postgres are killed and frozen in turn.

Fails unless every run completes, each reply is counted once, and each takeover is within 10 s.
"""

import argparse
import collections
import contextlib
import itertools
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from failover.haproxy import HaProxy
from failover.replicas import Replicas
from harness import UMBEL, Sandbox, wait_until
from harness.postgres import OwnPostgres
from harness.s3 import Bucket

LONGEST_TAKEOVER = 10
# Longer than a lease.
OUTAGE = 7


@contextlib.contextmanager
def killed(replica):
    replica.kill()
    yield
    replica.start()


@contextlib.contextmanager
def stopped(replica):
    replica.process.send(signal.SIGTERM)
    yield
    replica.process.expect(0)
    replica.start()


# Each is given the owner, the follower and Postgres.
FAULTS = {
    "owner killed": lambda owner, _, __: killed(owner),
    "Postgres frozen": lambda _, __, postgres: postgres.frozen(),
    "owner frozen": lambda owner, _, __: owner.frozen(),
    "follower killed": lambda _, follower, __: killed(follower),
    "owner cut off from Postgres": lambda owner, _, __: owner.link.partitioned(),
    "Postgres killed": lambda _, __, postgres: postgres.killed(),
    "owner stopped": lambda owner, _, __: stopped(owner),
    "follower frozen": lambda _, follower, __: follower.frozen(),
}


def inflict(name, replicas, postgres):
    """Return the seconds until the follower served as the owner, if it had to."""
    owner = replicas.owner()
    (follower,) = (replica for replica in replicas.members if replica is not owner)
    began, takeover = time.monotonic(), None
    with FAULTS[name](owner, follower, postgres):
        if name.startswith("owner"):
            while not follower.owns():
                assert time.monotonic() - began < 60, "nobody took over"
                time.sleep(0.05)
            takeover = time.monotonic() - began
        else:
            time.sleep(OUTAGE)
    wait_until(lambda: owner.probe("/health") == follower.probe("/health") == 200, "recovery")
    return takeover


def play(sandbox, postgres, options):
    replicas = Replicas(sandbox, postgres.url, Bucket(sandbox))
    proxy = HaProxy(sandbox, replicas.pair("--drain", "5s"))
    command = [UMBEL.with_name("umbel-load"), "failover", "--give-up", "2h", "--dialect", "http"]
    command += ["--runs", options.runs, "--nodes", options.nodes, "--pid", 0]
    for api in ("fleet", "control", "runtime"):
        command += [f"--{api}", proxy.address]
    load = sandbox.start("load", command)

    def completed():
        return load.stderr.count("completed run")

    faults, began = collections.defaultdict(list), time.monotonic()
    for count, name in enumerate(itertools.cycle(FAULTS)):
        due = 1 + count * options.every
        wait_until(lambda due=due: completed() >= due or load.status is not None, "more runs", 600)
        time.sleep(random.random())
        if load.status is not None:
            break
        faults[name].append(inflict(name, replicas, postgres))
        print(f"{time.monotonic() - began:4.0f} s, {completed()} runs: {name}", flush=True)
    return judge(replicas, load.expect(0).json(), faults, options)


def judge(replicas, report, faults, options):
    """The load generator has compared every byte, and fails on a message that comes twice."""
    runs = replicas.query("SELECT status, short, count(*) FROM runs GROUP BY 1, 2")
    messages = replicas.query(
        "SELECT stage, error, collected, count(*), count(DISTINCT (run, node)) FROM messages "
        "GROUP BY 1, 2, 3"
    )
    print(f"runs by status and loss: {runs}\nmessages by stage, error and collection: {messages}")
    print(f"retried calls: {report['retries']}")
    takeovers = []
    for name, times in faults.items():
        seconds = sorted(filter(None, times))
        takeovers += seconds
        took = f", taken over in {seconds[0]:.1f} to {seconds[-1]:.1f} s" if seconds else ""
        print(f"{name}: {len(times)} times{took}")
    wait_until(lambda: not replicas.bucket.keys("state/blobs"), "all blobs to be deleted")

    count, replies = report["completed"], report["completed"] * options.nodes
    return (
        count >= options.runs
        and runs == [("completed", None, count)]
        and messages == [("answered", None, 1, replies, replies)]
        and max(takeovers, default=0) <= LONGEST_TAKEOVER
    )


def main():
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--nodes", type=int, default=50)
    parser.add_argument("--every", type=int, default=3, help="runs from one fault to the next")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    home = Path(tempfile.mkdtemp(prefix="umbel-chaos-"))
    print(f"logs are in {home}/logs", flush=True)
    with Sandbox(home) as sandbox, contextlib.closing(OwnPostgres(sandbox)) as postgres:
        passed = play(sandbox, postgres, options)
    print("passed" if passed else "FAILED")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
