"""Generates Flower apps, runs a pair of twins of each, and demands equal figures and files."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from harness import RELEASES, UMBEL, Release
from harness.old_kernel import ON_OLD_KERNEL
from twins.catalogue import EVERY_HABIT
from twins.compose import compose, covering
from twins.fifth import Fifth
from twins.judge import report
from twins.lab import TwinSandbox, write_standalone
from twins.pairs import Repeated, Resumed
from twins.play import play
from twins.simulated import Devices, Script, Virtual, Workers

PAIRS = {
    each.__name__.lower(): each
    for each in (Resumed, Repeated, Fifth, Workers, Script, Devices, Virtual)
}
CACHE = UMBEL.parents[1] / "twins"


def binary(text):
    if not (path := Path(text).resolve()).is_file():
        raise argparse.ArgumentTypeError(f"no such file: {path}")
    return path


def parse():
    parser = argparse.ArgumentParser(prog="scripts/twins", description=__doc__)
    add = parser.add_argument
    add("--apps", type=int, help="how many; by default 1000, or 1 with --seed")
    add("--seed", type=int, help="the first app's seed, from which the others count up; default 0")
    add("--cover", action="store_true", help="take the fewest apps that have every habit")
    add("--without", nargs="+", default=[], metavar="HABIT", help="compose apps without these")
    add("--pair", choices=PAIRS, default="resumed")
    add("--flwr", choices=[str(each) for each in RELEASES], default=str(RELEASES[0]))
    add("--jobs", type=int, default=4, help="apps in flight")
    add("--binary", type=binary, metavar="PATH", default=UMBEL, help="such as a release build")
    add(
        "--first-binary", type=binary, metavar="PATH", help="an older umbel, for the first attempts"
    )
    add("--old-kernel", action="store_true", help="deny Umbel user namespaces and Landlock")
    add("--keep", action="store_true", help="keep logs and state, and write out each app")
    options = parser.parse_args()
    if options.apps is None:
        options.apps = 1000 if options.seed is None else 1
    options.seed = options.seed or 0
    if options.apps < 1 or options.jobs < 1 or options.seed < 0:
        parser.error("give at least one app and one job, and no negative seed")
    if unknown := set(options.without) - {each.name for each in EVERY_HABIT}:
        parser.error(f"no such habit: {', '.join(sorted(unknown))}")
    if options.cover and (options.without or options.first_binary):
        parser.error("--cover needs every habit")
    return options


def choose_apps(options):
    def allows(habit):
        without = [*options.without, *getattr(PAIRS[options.pair], "without", [])]
        return habit.name not in without and (habit.released or not options.first_binary)

    if options.cover:
        return covering(1)
    return [compose(options.seed + number, allows) for number in range(options.apps)]


def main():
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    apps, release = choose_apps(options), Release(options.flwr)
    directory, began = Path(tempfile.mkdtemp(prefix="umbel-twins-")), time.monotonic()
    print(f"{len(apps)} apps on flwr {release}; logs and state in {directory}", flush=True)
    if options.keep:
        for app in apps:
            write_standalone(app, directory / "apps" / str(app.seed))
    verdicts, pair = [], PAIRS[options.pair]
    binaries = {"binary": options.binary, "first_binary": options.first_binary}
    CACHE.mkdir(parents=True, exist_ok=True)
    with TwinSandbox(directory) as sandbox:
        sandbox.wrapper = ON_OLD_KERNEL if options.old_kernel else ()
        for verdict in play(sandbox, release, pair, apps, options.jobs, cache=CACHE, **binaries):
            verdicts.append(verdict)
            if not verdict.is_expected or len(apps) == 1:
                print(verdict, flush=True)
            if len(verdicts) % 100 == 0:
                print(f"{len(verdicts)} apps in {time.monotonic() - began:.0f} s", flush=True)
    text, holds = report(verdicts)
    print(f"{text}\n{'passed' if holds else 'failed'} in {time.monotonic() - began:.0f} s")
    if holds and not options.keep:
        shutil.rmtree(directory)
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
