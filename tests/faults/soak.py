"""Consecutive runs on supervised flwr 1.22 nodes, with a random fault in every third run."""

import argparse
import contextlib
import io
import random
import signal
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path

import psutil

from faults import injuries
from faults.site import Site
from harness import RELEASES, Sandbox

INJURIES = (
    injuries.kill_client_app,
    injuries.exit_client_app,
    injuries.terminate_client_app,
    injuries.kill_idle_superexec,
    injuries.stop_during_training,
    injuries.kill_supernode,
    injuries.terminate_supernode,
    injuries.lose_pull_response,
    injuries.black_hole_connection,
    injuries.break_transfers,
)


def deal(chance):
    """Every kind comes once before any comes twice."""
    while True:
        yield from chance.sample(INJURIES, len(INJURIES))


def seconds_for(action, *arguments):
    began = time.monotonic()
    with contextlib.redirect_stdout(io.StringIO()):
        action(*arguments)
    return time.monotonic() - began


def soak(site, runs, chance):
    deck = deal(chance)
    after_fault = []
    for number in range(1, runs + 1):
        # The second of each three, so that the last fault is followed by a run as well.
        if number % 3 == 2:
            injury, node = next(deck), chance.choice(site.nodes)
            print(f"run {number:2}: {injury.__name__} on {node.name}", end="", flush=True)
            seconds = seconds_for(injury, site, node)
        else:
            print(f"run {number:2}: no fault", end="", flush=True)
            seconds = seconds_for(site.expect_next_run_whole)
        print(f", {seconds:.1f} s", flush=True)
        if number % 3 == 0:
            after_fault.append(seconds)
    assert len(site.umbel.nodes("--all")) == len(site.nodes), "a node has changed its id"
    return after_fault


def summarise(site, after_fault):
    statuses = [run["status"] for run in site.umbel.runs().values()]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses)))
    print(f"{len(statuses)} runs, none hung: {counts}")
    print(
        f"all {len(after_fault)} runs after a fault had all {len(site.nodes)} nodes, and took"
        f" {statistics.median(after_fault):.1f} s (median), {max(after_fault):.1f} s at most"
    )
    print(f"{sum(node.restarts for node in site.nodes)} SuperNode restarts")
    processes = [psutil.Process(node.process.pid) for node in site.nodes]
    memory = max(process.memory_info().rss for process in processes) / 1e6
    descriptors = max(process.num_fds() for process in processes)
    print(f"largest supervisor at the end: {memory:.0f} MB resident, {descriptors} descriptors")


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak --stock", description=__doc__)
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--nodes", type=int, default=5)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    if options.runs < 3 or not 1 <= options.nodes <= 200:
        parser.error("give at least 3 runs, and 1 to 200 nodes")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    directory = Path(tempfile.mkdtemp(prefix="umbel-soak-"))
    print(f"seed {options.seed}; logs and state in {directory}", flush=True)
    with Sandbox(directory) as sandbox:
        site = Site(sandbox, RELEASES[0], supervised=True, nodes=options.nodes)
        try:
            after_fault = soak(site, options.runs, random.Random(options.seed))
        except Exception:
            traceback.print_exc()
            print(site.umbel.call("runs").output, site.umbel.call("nodes").output, sep="\n")
            sys.exit(f"the soak failed; --seed {options.seed} repeats its faults")
        summarise(site, after_fault)


if __name__ == "__main__":
    main()
