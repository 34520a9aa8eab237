"""The habits that apps are composed of. `twins.skeleton` shows where their slots lead."""

from twins.catalogue.apis import APIS, SAMPLING, STRATEGIES
from twins.catalogue.clients import CLIENTS, CONFIGS
from twins.catalogue.figures import FIGURES
from twins.catalogue.files import FILES
from twins.catalogue.holders import HOLDERS
from twins.catalogue.seeds import DRAWN_SEEDS, SEEDING
from twins.catalogue.states import AMBIENT_STATES, STATES

# Each list, with the numbers of its habits that an app may have. Earlier lists give the traits
# that later ones need.
CHOICES = [
    (APIS, [1]),
    (STRATEGIES, [1]),
    (SAMPLING, [1]),
    (SEEDING, [1]),
    (DRAWN_SEEDS, [0, 0, 0, 1]),
    (AMBIENT_STATES, [0, 1, 1, 2]),
    (CLIENTS, [1]),
    (CONFIGS, [0, 0, 1]),
    (FILES, [0, 1, 2]),
    (FIGURES, [0, 1, 2]),
]
# An app also has this many states, each in a holder.
STATE_COUNTS = [3, 4, 5, 6]

EVERY_HABIT = [*(each for habits, _ in CHOICES for each in habits), *STATES, *HOLDERS]
