"""One way in which researchers write a part of an app."""

from dataclasses import dataclass
from textwrap import dedent


@dataclass(frozen=True)
class Habit:
    name: str
    # Source text by the name of a slot. A line `<slot>` in another text marks where it goes.
    code: dict[str, str]
    # How often it is chosen, beside the others of its list.
    weight: float
    # Traits of an app: what the habit requires of those chosen before it, and what it adds.
    needs: frozenset[str]
    gives: frozenset[str]
    # A run with this habit may take no checkpoint, if it says why.
    refusable: bool
    # False if two runs differ. The app then reports whether it is consistent with itself.
    seeded: bool
    # The last release restores it, so a run that the release interrupted can be resumed.
    released: bool
    # Figures that every run with this habit must have.
    keeps: frozenset[str]
    # Words of the warning that every run with this habit must have.
    warns: str


def habit(
    name,
    weight=1,
    *,
    needs="",
    gives="",
    refusable=False,
    seeded=True,
    released=False,
    keeps="",
    warns="",
    **code,
):
    code = {slot: dedent(text).strip("\n").rstrip() for slot, text in code.items()}
    needs, gives, keeps = (frozenset(each.split()) for each in (needs, gives, keeps))
    return Habit(name, code, weight, needs, gives, refusable, seeded, released, keeps, warns)
