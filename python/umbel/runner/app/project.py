"""An installed app, as its `pyproject.toml` describes it."""

from __future__ import annotations

import functools
import importlib
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from . import dependencies, first_imports, tree

_App = TypeVar("_App")
_SCRIPT_MANIFEST = ".umbel-added/pyproject.json"


class Script(TypedDict, total=False):
    """`Script` in `crates/common/wire/src/flower/fab.rs` describes the fields."""

    path: str
    module: str
    args: list[str]
    folder: str


def _read_toml(folder: Path) -> Any:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    return tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8-sig"))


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
        self._has_entered = self._is_on_path = False
        of_script = self.folder / _SCRIPT_MANIFEST
        is_script = of_script.exists()
        whole = json.loads(of_script.read_bytes()) if is_script else _read_toml(self.folder)
        tools = whole["tool"]
        self._app = tools["flwr"]["app"]
        # Its ClientApp keeps nothing in `context.state`.
        self.is_stateless = bool(tools.get("umbel", {}).get("stateless"))
        # Further libraries that may be imported before the app is.
        self.preloaded = tools.get("umbel", {}).get("preload", [])
        self.script: Script | None = tools["umbel"]["script"] if is_script else None
        # Outside a campaign, a script runs from its real files, as it does under `python`.
        self.is_live = "folder" in (self.script or {})
        if self.script and self.is_live:
            self.folder, self._has_entered = Path(self.script["folder"]), True
        if environments:
            wanted = whole.get("project", {}).get("dependencies", [])
            has_sources = any(map(tools.get("uv", {}).get, ("sources", "override-dependencies")))
            dependencies.activate(self.folder, Path(environments), wanted, has_sources=has_sources)

    def enter_run(self) -> None:
        """From here on, `folder` is the run's own. A fork server leaves this to its workers."""
        if not self._has_entered:
            self.folder, self._has_entered = tree.enter() or self.folder, True

    def run_config(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        return {**dict(_flatten(self._app.get("config", {}))), **overrides}

    def first_imports(self, component: str) -> list[str]:
        if self.script is not None:
            path = Path(self.script.get("path", ""))
            module = self.script.get("module", path.stem)
            return first_imports.find(self.folder / path.parent, module) if module else []
        module = str(self._app.get("components", {}).get(component)).partition(":")[0]
        return first_imports.find(self.folder, module)

    def load(self, component: str, kind: type[_App]) -> _App:
        """Import the app's `serverapp` or `clientapp`. This runs the app's own modules."""
        self.enter_run()
        reference = self._app["components"][component]
        module, _, attributes = reference.partition(":")
        if not (module and attributes):
            raise ValueError(f"the {component} {reference!r} does not have the form module:name")
        if not self._is_on_path:
            # An editable install of a `src/` layout would lead to the live code.
            top, src = module.partition(".")[0], self.folder / "src"
            has_src_layout = (src / top).is_dir() or (src / f"{top}.py").is_file()
            sys.path[:0] = map(str, [self.folder, src] if has_src_layout else [self.folder])
            self._is_on_path = True
        app = functools.reduce(getattr, attributes.split("."), importlib.import_module(module))
        if not isinstance(app, kind):
            raise TypeError(f"{reference} is not a {kind.__name__}")
        return app
