"""The pairs of twins. `begin` and `finish` are apart, so that the binary can change between."""

import hashlib
import pickle
import random
import re

from twins.compose import libraries, modules
from twins.judge import Kind, Verdict, compare, differences


class RunFailed(Exception):
    pass


def completed(lab, run):
    ended = lab.wait(run)
    if ended["status"] != "completed":
        raise RunFailed(f"run {run} {ended['status']}: {ended['details']}")
    return ended


class Pair:
    """The first twin is an unbroken run. The folder `cache` keeps its result for later commands."""

    def __init__(self, lab, app, cache=None):
        self.lab, self.app = lab, app
        source = repr((lab.release, modules(app), libraries(app))).encode()
        self._cached = cache and cache / hashlib.sha256(source).hexdigest()

    def compare(self, run, warning, if_equal):
        result = self.lab.result(run)
        return compare(self.app, self._unbroken(result), result, warning, if_equal)

    def _unbroken(self, other):
        # A cached result may be of another build, so it can confirm a result but never fault one.
        if self._cached and self._cached.exists():
            result = pickle.loads(self._cached.read_bytes())
            if not differences(result, other):
                return result
        # Without checkpoints, so that the twins also differ if taking one changes the app's state.
        run = completed(self.lab, self.lab.submit(self.app, "--no-resume"))["id"]
        result = self.lab.result(run)
        if self._cached:
            (partial := self._cached.with_suffix(f".{run}")).write_bytes(pickle.dumps(result))
            partial.replace(self._cached)
        return result


class Repeated(Pair):
    """Two unbroken runs, of which one takes checkpoints. This tests the catalogue and the judge."""

    def begin(self):
        self.ended = completed(self.lab, self.lab.submit(self.app))

    def finish(self):
        run, warning = self.ended["id"], self.ended["details"]
        return Verdict(self.app, *self.compare(run, warning, (Kind.EQUAL, "")))


class Resumed(Pair):
    """An unbroken run, and one whose ServerApp is killed once or twice."""

    def begin(self):
        self.places = kill_places(self.app)
        self.orders = self.lab.sandbox.dir(f"orders/{self.app.seed}")
        order = self._order(self.places[0])
        self.attempts = [self.lab.wait(self.lab.submit(self.app, orders=self.orders))]
        if order.exists():
            raise RunFailed(f"no kill at {order.name}: {self.attempts[0]['details']}")

    def finish(self):
        refusal = self._resume()
        if refusal:
            words = ["--start-over"] if self._can_start_over() else []
            run = self.lab.umbel.json("resume", self.attempts[0]["id"], *words)["id"]
            self.attempts.append(completed(self.lab, run))
        last = self.attempts[-1]
        outcome = self._outcome(refusal)
        # A warning that only tells of starting over is not needless.
        own = [
            each.warns for each in self.app.habits if each.warns and each.warns in last["details"]
        ]
        warning = last["details"] if outcome[0] is Kind.RESUMED else "; ".join(own)
        kind, reason = self.compare(last["id"], warning, outcome)
        story = f"killed at {' and '.join(self.places)}; last attempt {last['id']}"
        if last["resumed"]:
            story += f" resumed after round {last['resumed']['round']}"
        return Verdict(self.app, kind, reason, story)

    def _order(self, place):
        (self.orders / place).touch()
        return self.orders / place

    def _resume(self):
        """Resume until the run completes. Return the cause if Umbel refuses."""
        for place in [*self.places[1:], None]:
            order = place and self._order(place)
            answer = self.lab.umbel.call("resume", self.attempts[0]["id"], "--format", "json")
            if answer.status == 0:
                self.attempts.append(ended := self.lab.wait(answer.json()["id"]))
                if order and not order.exists():
                    continue
            if order:
                order.unlink()
            if answer.status != 0:
                return self._refusal(answer.stderr.strip())
            return None if ended["status"] == "completed" else self._refusal(ended["details"])
        raise AssertionError("the last attempt is never killed")

    def _refusal(self, text):
        """An exception in the app, such as for a file that is gone, is a failure and no refusal."""
        # The app's own output follows these words, and may mention resuming too.
        cause = text.partition("Its output ended:")[0].strip()
        if not re.search("checkpoint|resum|start.over|interrupted attempt", cause):
            raise RunFailed(f"after a kill at {self.places[0]}: {text}")
        return cause

    def _can_start_over(self):
        return "--start-over" in self.lab.umbel.call("resume", "--help").stdout

    def _outcome(self, refusal):
        first, *later = self.attempts
        if not refusal and all(each["resumed"] for each in later):
            return Kind.RESUMED, ""
        if "hand_written" in self.app.traits and not first["no_checkpoint"]:
            return Kind.UNEXPLAINED, "the first attempt did not say that it takes no checkpoints"
        causes = [each["no_checkpoint"] for each in self.attempts]
        causes += [refusal, *(each["started_over"] for each in later)]
        cause = next(filter(None, causes), "")
        return Kind.STARTED_OVER if cause else Kind.UNEXPLAINED, cause


def kill_places(app):
    """One or two, in the order in which the app passes them, and after a checkpoint is due."""
    chance = random.Random(f"kills {app.seed}")
    is_twice = "twice" in app.traits
    places = ["between"] if is_twice else []
    places += [
        f"{place}-{2 if is_twice else 1}-{number}"
        for number in range(1 if is_twice else 3, app.rounds + 1)
        for place in ("client", "aggregation", "callback")
    ]
    places += ["after"] if "main" in app.traits else []
    # The places outside a round are few, and have code of their own in Umbel.
    weights = [1 if "-" in place else 3 for place in places]
    chosen = chance.choices(places, weights, k=2 if chance.random() < 0.15 else 1)
    return sorted(chosen, key=places.index)
