"""Reads a campaign into pandas frames, which have just what the command would print."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Union

from .command import Command, flag_words

if TYPE_CHECKING:
    import pandas

Place = Union[str, os.PathLike[str]]


def results(
    campaign: Place | Sequence[Place],
    *,
    over: str | Iterable[str] = (),
    metrics: str | Iterable[str] = (),
    best: str | None = None,
    select: str | None = None,
    among: str | Iterable[str] = (),
    columns: str | None = None,
    at_round: int | None = None,
    reach: str | None = None,
    per_node: bool = False,
    listed: bool = False,
    **where: object,
) -> pandas.DataFrame:
    """A row for each run, or with `over` for each group of runs: `umbel campaign results`.

    `campaign` is a file or a name, or a list of those. The keywords are that command's flags, and
    further ones say where the campaign is, such as `dir` and `server`.
    """
    flags = {"over": over, "metric": metrics, "best": best, "select": select, "among": among}
    more = {"columns": columns, "at_round": at_round, "reach": reach, "per_node": per_node}
    words = flag_words({**flags, **more, "listed": listed, **where})
    places = [campaign] if isinstance(campaign, (str, os.PathLike)) else campaign
    return frame(["campaign", "results", *words], *places)


def metrics(
    campaign: Place, *, metrics: str | Iterable[str] = (), **where: object
) -> pandas.DataFrame:
    """A row for each round of each metric of each run: `umbel campaign metrics`."""
    return frame(["campaign", "metrics", *flag_words({"metric": metrics, **where})], campaign)


def frame(words: list[str], *subjects: Place) -> pandas.DataFrame:
    try:
        import pandas
    except ImportError as error:
        raise ImportError("this needs pandas: pip install pandas") from error

    lines = Command([*words, "--format=frame", "--", *subjects]).output().splitlines()
    header, *rows = map(json.loads, lines)
    columns = {name: [row[at] for row in rows] for at, name in enumerate(header)}
    return pandas.DataFrame(
        {name: pandas.Series(values, dtype=_type(values)) for name, values in columns.items()}
    )


def _type(values: list[Any]) -> str | None:
    """Left to itself, pandas makes floats of integers with a gap among them, and so rounds them."""
    kinds = set(map(type, values))
    if kinds == {int, type(None)}:
        return "Int64"
    return "float64" if kinds == {type(None)} else None
