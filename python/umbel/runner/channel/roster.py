"""A run's nodes, in the order in which the server lists them."""

from __future__ import annotations

import functools
from collections.abc import Callable

from . import fields


class Roster:
    def __init__(self, ids: list[int], name_of: Callable[[int], str | None]) -> None:
        self.ids, self.name_of = ids, name_of

    @classmethod
    def of_server(cls, nodes: fields.Nodes) -> Roster:
        names = dict(nodes)
        return cls(list(names), names.get)

    @classmethod
    def of_simulation(cls, simulation: fields.Simulation) -> Roster:
        """There may be millions, so nothing is kept for each but its id."""
        first, prefix = simulation["first_id"], simulation["name_prefix"]
        ids = list(range(first, first + simulation["nodes"]))
        return cls(ids, lambda node_id: f"{prefix}:{node_id - first}")

    @functools.cached_property
    def places(self) -> dict[int, int]:
        return {node_id: place for place, node_id in enumerate(self.ids)}
