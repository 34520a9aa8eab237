"""Compares the results of two twins, and sums up the verdicts of many."""

import collections
import enum
import re
from dataclasses import dataclass

from twins.compose import App

LEAST_SHARE_RESUMED = 0.9


class Kind(enum.Enum):
    EQUAL = "equal"
    RESUMED = "equal and resumed"
    STARTED_OVER = "equal after starting over, with a cause"
    SILENT = "FAULT: a silent difference"
    LOST = "FAULT: a figure was lost without a word"
    MISLABELLED = "FAULT: a wrong fingerprint"
    WARNED = "FAULT: a difference with only a warning"
    NEEDLESS_WARNING = "FAULT: a needless warning on an equal result"
    UNEXPLAINED = "FAULT: started over without a cause"
    FAILED = "FAULT: a run failed"

    @property
    def is_fault(self):
        return self.value.startswith("FAULT")


@dataclass(frozen=True)
class Verdict:
    app: App
    kind: Kind
    # The differences, the cause or the warning.
    reason: str = ""
    # What was done to the second twin.
    story: str = ""

    @property
    def is_expected(self):
        """Starting over is no fault, but only a refusable habit should lead to it."""
        is_excused = self.kind is Kind.STARTED_OVER and self.app.is_refusable
        return is_excused or self.kind in (Kind.EQUAL, Kind.RESUMED)

    def __str__(self):
        lines = [f"seed {self.app.seed}: {self.kind.value}", self.reason, self.story]
        return "\n    ".join([*filter(None, lines), f"habits: {self.app.describe()}"])


def differences(first, second):
    """In words, and the earliest first, since one lost value soon changes all the others."""
    by_round = collections.defaultdict(set)
    for key in first.figures.keys() | second.figures.keys():
        training, number, kind, _, name = key
        pair = first.figures.get(key, "missing"), second.figures.get(key, "missing")
        is_timing = name.endswith("seconds") and "missing" not in pair
        if pair[0] != pair[1] and not is_timing:
            by_round[training, number].add(f"{kind}.{name}")
    found = [
        f"round {number} of training {training}: {' '.join(sorted(names))}"
        for (training, number), names in sorted(by_round.items())
    ]
    paths = sorted(first.files.keys() | second.files.keys())
    if unequal := [path for path in paths if first.files.get(path) != second.files.get(path)]:
        found.append(f"files: {' '.join(unequal)}")
    return found


def _missing(app, result, warning):
    names = {name for *_, name in result.figures}
    lost = sorted(name for each in app.habits for name in each.keeps - names)
    unsaid = [f"the warning `{it.warns}`" for it in app.habits if it.warns not in warning]
    return ", ".join(lost + unsaid)


def compare(app, first, second, warning, if_equal):
    """Return the kind of verdict and its reason. `if_equal` is that pair for flawless twins."""
    if missing := _missing(app, second, warning):
        return Kind.LOST, missing
    # What is left of the warning is about the twins, and not about a habit.
    expected = [each.warns for each in app.habits if each.warns]
    parts = warning.split("; ")
    warning = "; ".join(part for part in parts if not any(words in part for words in expected))
    if found := differences(first, second):
        # Later rounds only repeat the first.
        reason = "; ".join(dict.fromkeys([found[0], found[-1]]))
        if not warning:
            return Kind.SILENT, reason
        return Kind.WARNED, f"{reason}; warning: {warning}"
    # An unseeded app reports only figures that repeat, but its messages may rightly differ.
    if warning and app.is_seeded:
        return Kind.NEEDLESS_WARNING, warning
    return if_equal


def report(verdicts):
    """Return the counts as text, and whether the twins hold."""
    counts = collections.Counter(verdict.kind for verdict in verdicts)
    lines = []
    for kind in Kind:
        if counts[kind] or kind is Kind.SILENT:
            lines.append(f"{counts[kind]:5} {kind.value}")
        if kind is Kind.STARTED_OVER:
            # Without their numbers, causes of one kind fall together.
            causes = [re.sub(r"\d+", "N", each.reason) for each in verdicts if each.kind is kind]
            lines += [f"{n:11} {cause}" for cause, n in collections.Counter(causes).most_common()]
    went_on = counts[Kind.EQUAL] + counts[Kind.RESUMED] + counts[Kind.NEEDLESS_WARNING]
    is_enough = went_on >= LEAST_SHARE_RESUMED * len(verdicts)
    if not is_enough:
        lines.append("Fewer than nine in ten resumed to an equal result.")
    return "\n".join(lines), is_enough and not any(kind.is_fault for kind in counts)
