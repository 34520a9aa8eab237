"""A completed run, as every tool is given it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Protocol

# `crates/common/wire/src/state_files.rs` explains this file.
_RUN_MARK = ".umbel-run"


@dataclass(frozen=True)
class Run:
    id: str
    # Its swept keys, such as `lr=0.1 seed=2`.
    name: str
    config: dict[str, bool | int | float | str]
    # Each metric's values by round.
    curves: dict[str, dict[int, float]]
    facts: dict[str, str]
    outputs: Path
    started: float
    ended: float

    @classmethod
    def of(cls, sent: Any) -> Run:
        run, checkout = sent["run"], sent["checkout"] or {}
        facts = {
            "run": run["id"],
            "campaign": run["campaign"],
            "number": sent["number"],
            "fingerprint": run["fingerprint"],
            "commit": checkout.get("commit"),
            "dirty": checkout.get("dirty"),
            "caveat": sent["caveat"],
        }
        for fact in ("umbel_means", "umbel_sums"):
            facts[fact] = " ".join(c["name"] for c in sent["curves"] if c["listed_in"] == fact)
        return cls(
            id=run["id"],
            name=sent["label"][:200] or f"run {sent['number']}",
            config=sent["config"],
            curves={
                curve["name"]: dict(zip(curve["rounds"], map(float, curve["values"])))
                for curve in sent["curves"]
            },
            facts={key: str(value) for key, value in facts.items() if value not in (None, "")},
            outputs=Path(sent["outputs"]),
            started=_seconds(run["started_at"] or run["submitted_at"]),
            ended=_seconds(run["finished_at"]),
        )


class Tool(Protocol):
    # Where the runs go, in words.
    place: str

    def has(self, run_id: str) -> bool:
        """Whether an earlier export has written all of the run."""

    def write(self, run: Run) -> None:
        """Takes the place of whatever an export that broke off has left of the run."""


def _seconds(time: str) -> float:
    # Umbel's times are in UTC. Before Python 3.11, not all their forms can be parsed.
    return datetime.fromisoformat(time[:19]).replace(tzinfo=timezone.utc).timestamp()


def safe_names(names: Iterable[str], unsafe: str) -> dict[str, str]:
    """Puts `_` for what the pattern matches, and keeps the names apart. Safe ones stay."""
    cleaned = {name: re.sub(unsafe, "_", name)[:240] or "_" for name in names}
    taken = {name for name, safe in cleaned.items() if name == safe}
    for name, safe in cleaned.items():
        number = 1
        while name != safe and cleaned[name] in taken:
            number += 1
            cleaned[name] = f"{safe}_{number}"
        taken.add(cleaned[name])
    return cleaned


def mark(folder: Path, run_id: str) -> None:
    """Keeps the folder out of an app that it lies in."""
    (folder / _RUN_MARK).write_text(f"{run_id}\n")


def is_marked(folder: Path) -> bool:
    return (folder / _RUN_MARK).exists()
