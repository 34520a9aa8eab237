"""An installed app, as its `pyproject.toml` describes it."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

from . import dependencies


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


class Project:
    """Making one installs the app's dependencies, if Umbel has named a place for them."""

    def __init__(self, folder: str, environments: str | None) -> None:
        self.folder = Path(folder)
        text = (self.folder / "pyproject.toml").read_text(encoding="utf-8-sig")
        tools = tomllib.loads(text)["tool"]
        self._app = tools["flwr"]["app"]
        # Its ClientApp keeps nothing in `context.state`.
        self.is_stateless = bool(tools.get("umbel", {}).get("stateless"))
        if environments:
            dependencies.activate(self.folder, Path(environments))

    def run_config(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        return {**dict(_flatten(self._app.get("config", {}))), **overrides}

    def load(self, component: str, kind: type) -> Any:
        """Import the app's `serverapp` or `clientapp`. This runs the app's own modules."""
        if str(self.folder) not in sys.path:
            sys.path.insert(0, str(self.folder))
        reference = self._app["components"][component]
        module, _, attributes = reference.partition(":")
        if not (module and attributes):
            raise ValueError(f"the {component} {reference!r} does not have the form module:name")
        app = functools.reduce(getattr, attributes.split("."), importlib.import_module(module))
        if not isinstance(app, kind):
            raise TypeError(f"{reference} is not a {kind.__name__}")
        return app
