"""Makes an app from a seed."""

import collections
import random
import re
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent

from twins import skeleton
from twins.catalogue import CHOICES, EVERY_HABIT, HOLDERS, STATE_COUNTS, STATES

_SLOT = re.compile(r"^( *)<(\w+)>(?:\n|\Z)", re.MULTILINE)
_VARIABLE = re.compile(r"\$(\w+)")
_ASSIGNED = re.compile(r"^ *\$(\w+) [-+*]?= ", re.MULTILINE)
_KILLS = Path(__file__).with_name("kills.py").read_text()


@dataclass(frozen=True)
class App:
    seed: int
    rounds: int
    # The habits that need no holder, and the pairs of a state and its holder.
    plain: tuple
    held: tuple

    @property
    def package(self):
        return f"app_{self.seed}"

    @property
    def library(self):
        return f"lablib_{self.seed}"

    @property
    def habits(self):
        return [*self.plain, *(each for pair in self.held for each in pair)]

    @property
    def traits(self):
        return {trait for each in self.habits for trait in each.gives}

    @property
    def is_seeded(self):
        return all(each.seeded for each in self.habits)

    @property
    def is_refusable(self):
        return any(each.refusable for each in self.habits)

    def describe(self):
        held = [f"{state.name} in {holder.name}" for state, holder in self.held]
        return ", ".join([*(each.name for each in self.plain), *held])


def compose(seed, allows=lambda habit: True):
    chance, traits = random.Random(seed), set()

    def choose(habits, count):
        left = [each for each in habits if each.needs <= traits and allows(each)]
        for _ in range(min(count, len(left))):
            (chosen,) = chance.choices(left, [each.weight for each in left])
            left.remove(chosen)
            traits.update(chosen.gives)
            yield chosen

    plain = [each for habits, counts in CHOICES for each in choose(habits, chance.choice(counts))]
    states = list(choose(STATES, chance.choice(STATE_COUNTS)))
    held = [(state, *choose(HOLDERS, 1)) for state in states]
    return App(seed, chance.choice([6, 6, 7]), tuple(plain), tuple(held))


def covering(count):
    """At least `count` apps, in which every habit occurs.

    A refused app shows nothing about its other habits, so those must occur in another app too.
    """

    def shown(app):
        return {each.name for each in app.habits if each.refusable or not app.is_refusable}

    candidates = {seed: shown(compose(seed)) for seed in range(2000)}
    missing, seeds = {each.name for each in EVERY_HABIT}, []
    while missing or len(seeds) < count:
        seeds.append(max(candidates, key=lambda seed: len(candidates[seed] & missing)))
        found = candidates.pop(seeds[-1]) & missing
        assert found or not missing, f"no app has {missing}"
        missing -= found
    return [compose(seed) for seed in seeds]


def modules(app):
    """The texts of the app's package, by file name."""
    slots = _slots(app)
    texts = {"__init__.py": "", "kills.py": _KILLS}
    texts["server_app.py"] = _module(app, skeleton.SERVER, slots)
    texts["client_app.py"] = _module(app, skeleton.CLIENT, slots)
    if slots["late_module"]:
        texts["late.py"] = _module(app, "<late_module>", slots)
    return texts


def libraries(app):
    """The texts of the modules that the app expects to be installed, by file name."""
    slots = _slots(app)
    return {f"{app.library}.py": _module(app, "<library>", slots)} if slots["library"] else {}


def _api(app):
    return "messages" if "messages" in app.traits else "legacy"


def _slots(app):
    slots, api, traits = collections.defaultdict(list), _api(app), app.traits
    for code in [*(each.code for each in app.plain), *(_hold(*pair) for pair in app.held)]:
        for slot, text in code.items():
            slots[slot].append(text)
    if "subclass" in traits:
        slots["classes"].append(skeleton.SUBCLASS[api])
    if "own_grid" in traits:
        slots["classes"].append(skeleton.OWN_GRID)
        slots["setup"].append("grid = OwnGrid(grid)")
    if "main" in traits:
        slots["entry"] = [skeleton.MAIN]
    else:
        slots["entry"], slots["last_round"] = [skeleton.SERVER_FN], [skeleton.LAST_ROUND]
    slots["body"], slots["finish"] = [skeleton.BODY], [skeleton.FINISH]
    slots["strategy"], slots["client_entry"] = (
        [skeleton.STRATEGY[api]],
        [skeleton.CLIENT_ENTRY[api]],
    )
    return slots


def _hold(state, holder):
    """The holder's code, with the state's in it."""
    access, scope = holder.code["access"], holder.code.get("scope")

    def variable(name):
        return access.format(f"{state.name}_{name}")

    parts = {
        slot: _VARIABLE.sub(lambda match: variable(match[1]), state.code.get(slot, ""))
        for slot in ("define", "make", "use")
    }
    assigned = sorted(set(_ASSIGNED.findall(state.code["use"])))
    parts["declare"] = f"{scope} {', '.join(map(variable, assigned))}" if assigned else ""
    return {
        slot: _fill(text, lambda name: parts[name]).replace("NAME", state.name)
        for slot, text in holder.code.items()
    }


def _fill(text, content):
    def filled(match):
        inner = _fill(content(match[2]), content).strip("\n")
        return inner and indent(inner, match[1]) + "\n"

    return _SLOT.sub(filled, text)


def _module(app, template, slots):
    text = _fill(template, lambda slot: "\n".join(slots[slot]))
    words = {
        "STRATEGY_CLASS": "OwnStrategy" if "subclass" in app.traits else slots["base"][0],
        "BASE_CLASS": slots["base"][0],
        "ARGUMENTS": slots["arguments"][0],
        "CONFIG_TYPE": "ConfigRecord" if _api(app) == "messages" else "dict",
        "LIBRARY": app.library,
    }
    for word, meaning in words.items():
        text = text.replace(word, meaning)
    return f"{_imports(app, text)}\n\nSEED, ROUNDS = {app.seed % 10**9}, {app.rounds}\n{text}"


def _imports(app, text):
    dotted, words = set(re.findall(r"(?<![\w.])(\w+)\.", text)), set(re.findall(r"\w+", text))
    lines = [f"import {name}" for name in skeleton.STANDARD_MODULES.split() if name in dotted]
    lines.append("import numpy as np")
    sources = {**skeleton.NAMES, skeleton.STRATEGY_MODULE[_api(app)]: skeleton.STRATEGY_NAMES}
    for source, names in sources.items():
        if used := [name for name in names.split() if name in words]:
            lines.append(f"from {source} import {', '.join(used)}")
    return "\n".join(lines)
