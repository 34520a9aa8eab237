"""Runs a script as Python would, with Umbel's workers behind Flower's simulations."""

from __future__ import annotations

import builtins
import importlib.machinery
import re
import runpy
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ..app.project import Project, Script
from ..channel.reports import Reports, was_signalled
from ..compat import drivers, entry_points, flower
from . import proxies
from .simulations import Simulations

_ARGUMENT = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_NO_SIMULATION = (
    "the script has ended without calling start_simulation or run_simulation in its own process"
)
_REAL_SERVERS = ("start_server", "start_client", "start_numpy_client")


class ScriptEnded(BaseException):
    """With why the run has failed, and the exit status. `except Exception` must not stop it."""

    def __init__(self, cause: str, status: int = 1) -> None:
        super().__init__(cause)
        self.status = status


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def arguments(script: Script, config: flower.Config, seed: int | None) -> list[str]:
    """The keys that `args` does not name follow as `key=value`."""
    values, named = {"seed": seed, **config}, set()

    def fill(found: re.Match[str]) -> str:
        named.add(found[1])
        return _text(values[found[1]]) if found[1] else found[0][0]

    words = [_ARGUMENT.sub(fill, word) for word in script.get("args", [])]
    return words + [f"{key}={_text(it)}" for key, it in sorted(config.items()) if key not in named]


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise ScriptEnded(
            f"the script calls {name}, which is for real clients that Flower connects by itself."
            " Umbel runs scripts that call start_simulation or run_simulation; start this one"
            " with `python`"
        )

    return refuse


def install_hooks() -> None:
    proxies.install()
    if 8 <= flower.RELEASE < 18:
        drivers.serve_client_managers()


def shared_folder(own: Path) -> Path:
    """The run's own, unless the run is confined. Then its workers are on this host."""
    try:
        (own / "script").mkdir()
    except OSError:
        return Path(tempfile.mkdtemp(prefix="umbel-"))
    return own / "script"


class ScriptMain:
    """Is to a script what `ServerApp` is to an app."""

    def __init__(
        self, project: Project, words: list[str], simulations: Simulations, reports: Reports
    ) -> None:
        self._project, self._words, self._simulations = project, words, simulations
        self._reports = reports
        # Python would clear the runner's own module once nothing refers to it.
        self._runner = sys.modules["__main__"]
        entry_points.replace(
            {
                "start_simulation": simulations.start_simulation,
                "run_simulation": simulations.run_simulation,
                **{name: _refusing(name) for name in _REAL_SERVERS},
            }
        )

    def __call__(self, grid: object, context: object) -> None:
        try:
            self._execute()
        except SystemExit as ending:
            if ending.code not in (None, 0):
                self._fail(ending)
        if not self._simulations.count:
            raise ScriptEnded(_NO_SIMULATION)
        self._reports.tell("exited", status=0)

    def _fail(self, ending: SystemExit) -> NoReturn:
        if was_signalled(self._reports.folder):
            raise ending
        if isinstance(ending.code, int):
            status = ending.code % 256 or 1
            raise ScriptEnded(f"the script has exited with status {status}", status)
        raise ScriptEnded(f"the script has exited: {ending.code}")

    def _execute(self) -> None:
        script, folder = self._project.script or {}, self._project.folder
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(main)["__builtins__"] = builtins
        if "module" in script:
            sys.argv[:], sys.path[:0] = ["-m", *self._words], [str(folder)]
            runpy._run_module_as_main(script["module"])  # type: ignore[attr-defined]
            return
        path = folder / script["path"]
        sys.argv[:], sys.path[:0] = [str(path), *self._words], [str(path.parent)]
        loader = importlib.machinery.SourceFileLoader("__main__", str(path))
        vars(main).update(__file__=str(path), __loader__=loader)
        loader.exec_module(main)
