"""The pairs of twins of which one or both are simulations."""

from twins.lab import NODES, Result
from twins.pairs import Repeated, Resumed

SEVERAL_WORKERS = ["--simulate", NODES, "--node-cpus=1"]
# A worker that asks for more cores than there are is the only one.
ONE_WORKER = ["--simulate", NODES, "--node-cpus=9999"]
DEVICES = 'seconds-per-example="lognormal(1, 1)" upload-mbps="uniform(0.001, 0.01)"'


class _Simulating:
    """A lab whose runs have several workers, apart from the unbroken twins."""

    def __init__(self, lab, unbroken_flags):
        self._lab, self._unbroken_flags = lab, unbroken_flags

    def __getattr__(self, name):
        return getattr(self._lab, name)

    def submit(self, app, *flags, **config):
        where = self._unbroken_flags if "--no-resume" in flags else SEVERAL_WORKERS
        return self._lab.submit(app, *flags, *where, **config)

    def result(self, run):
        result = self._lab.result(run)
        figures = {
            (*place, node.replace("node-", "virtual:"), name): value
            for (*place, node, name), value in result.figures.items()
        }
        return Result(figures, result.files)


class _Scripting(_Simulating):
    def submit(self, app, *flags, **config):
        cpus = 9999 if "--no-resume" in flags else 1
        return super().submit(app, *flags, as_script=True, cpus=cpus, **config)


class _Timing(_Simulating):
    def submit(self, app, *flags, **config):
        return super().submit(app, *flags, "--seed=1", f"--devices={DEVICES}", **config)

    def result(self, run):
        result = super().result(run)
        rows = self.umbel.json("metrics", run, "--curves", "--metric=round.seconds")
        times = {(it["training"], it["round"], "round", "", "lasts"): it["value"] for it in rows}
        return Result(result.figures | times, result.files)


class Workers(Resumed):
    """An unbroken simulation on one worker, and one on several whose ServerApp is killed."""

    def __init__(self, lab, app, cache=None):
        super().__init__(_Simulating(lab, ONE_WORKER), app)


class Script(Resumed):
    """The same for a script that hands the two apps to `run_simulation`."""

    def __init__(self, lab, app, cache=None):
        super().__init__(_Scripting(lab, ONE_WORKER), app)


class Devices(Resumed):
    """The same in simulated time, where the rounds must also last equally long."""

    def __init__(self, lab, app, cache=None):
        super().__init__(_Timing(lab, ONE_WORKER), app)


class Virtual(Repeated):
    """A run on real nodes, and a simulation."""

    # A real node imports the app for each message, and so draws the same numbers in each.
    without = ("client_seeded_at_import",)

    def __init__(self, lab, app, cache=None):
        super().__init__(_Simulating(lab, []), app)
