"""One line of the report."""

import math
from dataclasses import dataclass, replace

HEADER = "| Measure | flwr | Stock | Umbel | Ratio | Target | Met | On Postgres |\n|" + "---|" * 8


def rounded(value: float) -> str:
    """At least three significant digits, and never an exponent."""
    if isinstance(value, int) or value == 0:
        return f"{value:,.0f}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


@dataclass(frozen=True)
class Target:
    text: str
    met: bool


def at_least(value: float, bound: float, unit: str) -> Target:
    return Target(f"≥ {bound:,g}{unit}", value >= bound)


def at_most(value: float, bound: float, unit: str) -> Target:
    return Target(f"≤ {bound:,g}{unit}", value <= bound)


@dataclass(frozen=True)
class Figure:
    """`unit` starts with a space if it needs one."""

    measure: str
    release: str
    unit: str
    umbel: float
    stock: float | None = None
    ratio: float | None = None
    target: Target | None = None
    postgres: float | None = None

    def on_postgres(self, value: float) -> "Figure":
        """Targets are for SQLite, so this one has none."""
        return replace(self, postgres=value)

    def line(self) -> str:
        def cell(value: float | None, unit: str) -> str:
            return "" if value is None else rounded(value) + unit

        cells = [self.measure, self.release, cell(self.stock, self.unit)]
        cells += [cell(self.umbel, self.unit), cell(self.ratio, "x")]
        cells += [self.target.text, "yes" if self.target.met else "NO"] if self.target else ["", ""]
        cells += [cell(self.postgres, self.unit)]
        return f"| {' | '.join(cells)} |"


def less(
    measure: str, release: str, unit: str, umbel: float, stock: float, times: float | None = None
) -> Figure:
    """A cost that should be `times` lower than stock's."""
    target = at_least(stock / umbel, times, "x") if times else None
    return Figure(measure, release, unit, umbel, stock, stock / umbel, target)


def under(
    measure: str, release: str, unit: str, umbel: float, bound: float, stock: float | None = None
) -> Figure:
    """A cost with a bound of its own."""
    ratio = stock / umbel if stock else None
    return Figure(measure, release, unit, umbel, stock, ratio, at_most(umbel, bound, unit))


def relative(
    measure: str, release: str, unit: str, umbel: float, base: float, bound: float
) -> Figure:
    """A cost that should be at most `bound` times another of the report."""
    ratio = umbel / base
    return Figure(measure, release, unit, umbel, None, ratio, at_most(ratio, bound, "x"))
