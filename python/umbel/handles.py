"""Starts runs and campaigns, and gives handles to them."""

from __future__ import annotations

import atexit
import contextlib
import json
import math
import numbers
import os
import shutil
import signal
import subprocess
import tempfile
import time
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Union, cast

from . import reading
from .command import (
    Command,
    RunFailed,
    RunStopped,
    ServerUnreachable,
    UmbelError,
    UmbelWarning,
    UsageError,
    WaitTimedOut,
    flag_words,
)
from .reading import Place

if TYPE_CHECKING:
    import numpy
    import pandas

Value = Union[bool, int, float, str]
RunStatus = Literal["pending", "starting", "running", "completed", "failed", "stopped"]
CampaignStatus = Literal["running", "paused", "suspended", "cancelled", "completed", "failed"]

_LOOK_SECONDS = 0.05
# The flags that say where a server is, which every later command needs too.
_WHERE = ("dir", "server", "insecure", "root_certificates", "token_file", "database")


def _plain(value: Any) -> Any:
    """NumPy's numbers and paths as JSON knows them."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "ndim", None) is not None:
        return value.tolist()
    raise UsageError(f"a config cannot hold {value!r:.80}")


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(str(k))} = {_toml(it)}" for k, it in value.items()) + "}"
    if isinstance(value, (list, tuple, range)):
        return "[" + ", ".join(map(_toml, value)) + "]"
    if isinstance(value, (bool, str)):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    if isinstance(value, numbers.Real):
        return str(int(value)) if isinstance(value, numbers.Integral) else repr(float(value))
    return _toml(_plain(value))


def _document(table: Mapping[str, Any]) -> str:
    return "".join(f"{_toml(str(key))} = {_toml(it)}\n" for key, it in table.items())


def _stop(process: subprocess.Popen[bytes]) -> None:
    """As Ctrl-C does."""
    process.send_signal(signal.SIGINT)
    process.wait()


class _Handle:
    """The command that has submitted some work follows it, and may be its server too."""

    def __init__(self, flags: Mapping[str, object]) -> None:
        self._flags, self._cwd = flags, Path.cwd()
        self._where = {name: flags[name] for name in _WHERE if name in flags}
        self._command: Command | None = None

    def _begin(self, words: Sequence[Place]) -> str:
        """Returns the run's id or the campaign's name."""
        command = self._command = Command(words, self._cwd)
        # The work ends with Python, and not with a handle that is only dropped.
        atexit.register(lambda: _stop(command.process))
        try:
            while not command.notices("submitted") and command.process.poll() is None:
                time.sleep(_LOOK_SECONDS)
        except BaseException:
            _stop(command.process)
            raise
        for notice in command.notices("submitted"):
            if "server" not in self._where:
                self._where["dir"] = self._cwd / notice["dir"]
            return str(notice["id"])
        command.raise_error()
        raise UmbelError(f"the umbel command has ended with status {command.process.returncode}")

    def _ask(self, *words: str, subject: str) -> bytes:
        return Command([*words, *flag_words(self._where), "--", subject]).output()

    def _await_end(self, timeout: float | None) -> None:
        try:
            if self._command:
                self._command.process.wait(None if timeout == math.inf else timeout)
        except subprocess.TimeoutExpired:
            raise WaitTimedOut(f"it has not ended within {timeout} s, and goes on") from None


class Run(_Handle):
    """A run, as `umbel.run` and `Campaign.run` give it."""

    id: str

    def __repr__(self) -> str:
        return f"<umbel.Run {self.id}>"

    def _facts(self) -> dict[str, Any]:
        return dict(json.loads(self._ask("show", "--format=json", subject=self.id))["run"])

    @property
    def status(self) -> RunStatus:
        return cast(RunStatus, self._facts()["status"])

    def wait(self, timeout: float | None = None) -> Run:
        """Raises `RunFailed`, `RunStopped` or `WaitTimedOut` unless the run completes."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self._await_end(timeout)
        while not (facts := self._facts()).get("finished_at"):
            if self._command:
                self._command.raise_error()
            if time.monotonic() > deadline:
                raise WaitTimedOut(f"it has not ended within {timeout} s, and goes on")
            time.sleep(10 * _LOOK_SECONDS)
        if facts["status"] != "completed":
            kind = RunStopped if facts["status"] == "stopped" else RunFailed
            raise kind(f"run {self.id} {facts['status']}: {facts['details']}")
        for caveat in filter(None, (facts.get(it) for it in ("details", "short", "client_error"))):
            warnings.warn(f"run {self.id}: {caveat}", UmbelWarning, stacklevel=2)
        return self

    def stop(self) -> None:
        """Does nothing to a run that has ended."""
        # A run's own server ends with it, perhaps before it has answered.
        with contextlib.suppress(ServerUnreachable):
            self._ask("stop", subject=self.id)
        self._await_end(None)

    def logs(self, node: str | int | None = None) -> str:
        """The run's log so far, or what one node's ClientApp has printed."""
        return self._ask("logs", *flag_words({"node": node}), subject=self.id).decode()

    def metrics(self, metrics: str | Iterable[str] = ()) -> pandas.DataFrame:
        """The curves: a row for each round of each metric, with `training`, `round` and `value`."""
        words = ["metrics", "--curves", *flag_words({"metric": metrics, **self._where})]
        return reading.frame(words, self.id)

    def node_metrics(self) -> pandas.DataFrame:
        """The numbers in each node's replies, and the ServerApp's own: `umbel metrics`."""
        return reading.frame(["metrics", *flag_words(self._where)], self.id)

    def results(self) -> pandas.DataFrame:
        """The last value of each metric of the last training, with its round."""
        curves = self.metrics()
        last = curves[curves["training"] == curves["training"].max()]
        return last.groupby("metric").tail(1).set_index("metric")[["round", "value"]]

    def model(self) -> dict[str, numpy.ndarray[Any, Any]]:
        """The final model by its arrays' keys. A run that did not complete has its checkpoint's."""
        import numpy

        with tempfile.TemporaryDirectory(prefix="umbel-") as folder:
            self._ask("pull", f"--to={folder}/outputs", subject=self.id)
            found = sorted(Path(folder, "outputs").glob("umbel_*model*.npz"))
            if not found:
                raise UmbelError(f"run {self.id} has no model among its outputs")
            with numpy.load(found[-1]) as arrays:
                return dict(arrays)


class Campaign(_Handle):
    """A campaign, as `umbel.campaign` gives it."""

    def __init__(
        self, source: Place | Mapping[str, Any], overrides: list[str], flags: Mapping[str, object]
    ) -> None:
        super().__init__(flags)
        self._folder = Path(tempfile.mkdtemp(prefix="umbel-"))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._further: list[Mapping[str, Value]] = []
        if isinstance(source, Mapping):
            self._flags = {**flags, "paths_from": self._cwd}
            (file := self._folder / "campaign.toml").write_text(_document(source), "utf-8")
            source = file
        self._words: list[Place] = [source, *overrides]
        self.name = ""

    def __repr__(self) -> str:
        return f"<umbel.Campaign {self.name}>"

    def start(self) -> Campaign:
        """Submits the campaign, or goes on with it."""
        self._await_end(None)
        further = self._folder / "further.json"
        further.write_text(json.dumps(self._further, default=_plain))
        flags = flag_words({**self._flags, "further": further})
        self.name = self._begin(["campaign", "run", *flags, "--", *self._words])
        return self

    def add(self, configs: Iterable[Mapping[str, Value]]) -> Campaign:
        """Runs further configs, each with every combination of the sweep and the seeds.

        This first waits for the runs that are in progress or queued.
        """
        known, self._further = self._further, [*self._further, *map(dict, configs)]
        try:
            return self.start()
        except UsageError:
            self._further = known
            raise

    def _facts(self) -> dict[str, Any]:
        if not self.name:
            raise UsageError("the campaign has not been started")
        return dict(json.loads(self._ask("campaign", "status", "--format=json", subject=self.name)))

    @property
    def status(self) -> CampaignStatus:
        return cast(CampaignStatus, self._facts()["status"])

    def wait(self, timeout: float | None = None) -> Campaign:
        """Raises `RunFailed`, `RunStopped` or `WaitTimedOut` unless the campaign completes."""
        self._await_end(timeout)
        if (facts := self._facts())["status"] != "completed":
            if self._command:
                self._command.raise_error()
            failed = [run for run in facts["runs"] if run["status"] == "failed" and run["listed"]]
            first = "".join(f"; run {run['number']}: {run['details']}" for run in failed[:1])
            kind = RunFailed if facts["status"] == "failed" else RunStopped
            raise kind(f"campaign {self.name} {facts['status']}: {facts['reason']}{first}")
        return self

    def stop(self) -> None:
        """The runs in progress go back into the queue, and `start` goes on with them."""
        if self._command and self._command.process.poll() is None:
            with contextlib.suppress(ServerUnreachable):
                self._ask("campaign", "cancel", subject=self.name)
            self._await_end(None)

    def run(self, number: int) -> Run:
        """The latest attempt of one of its runs."""
        attempts = [run["attempts"] for run in self._facts()["runs"] if run["number"] == number]
        if not (attempts and attempts[0]):
            raise UsageError(f"run {number} of campaign {self.name} has not begun")
        handle = Run(self._where)
        handle.id = attempts[0][-1]
        return handle

    def logs(self, number: int, node: str | int | None = None) -> str:
        return self.run(number).logs(node)

    def model(self, number: int) -> dict[str, numpy.ndarray[Any, Any]]:
        return self.run(number).model()

    def results(self, **options: Any) -> pandas.DataFrame:
        """Takes the keywords of `umbel.results`."""
        return reading.results(self.name, **options, **cast(Any, self._where))

    def metrics(self, metrics: str | Iterable[str] = ()) -> pandas.DataFrame:
        return reading.metrics(self.name, metrics=metrics, **self._where)


def run(
    app: Place = ".",
    *,
    config: Mapping[str, Any] | None = None,
    simulate: int | bool | None = None,
    args: Sequence[object] = (),
    **flags: object,
) -> Run:
    """Starts a run of an app or a script, and returns once it is submitted: `umbel run`.

    `args` are a script's. Further keywords are the command's flags, such as `local` and `seed`.
    """
    if isinstance(args, str):
        raise UsageError("`args` must be a list, with a word in each place")
    handle = Run(flags)
    with tempfile.TemporaryDirectory(prefix="umbel-") as folder:
        (file := Path(folder, "config.toml")).write_text(_document(config or {}), "utf-8")
        if isinstance(devices := flags.get("devices"), Mapping):
            flags["devices"] = [f"{key}={_toml(value)}" for key, value in devices.items()]
        words = flag_words({**flags, "simulate": simulate, "run_config": file, "wait": True})
        place = [] if "module" in flags else [Path.cwd() / app]
        handle.id = handle._begin(["run", *place, *words, "--", *map(str, args)])
    return handle


def campaign(
    source: Place | Mapping[str, Any],
    *,
    overrides: Iterable[str] = (),
    start: bool = True,
    **flags: object,
) -> Campaign:
    """Starts a campaign, or goes on with it, and returns at once: `umbel campaign run`.

    `source` is its file, or a dict with the same keys. `overrides` are such as `"lr=0.1,0.01"`.
    Further keywords are the command's flags, such as `local` and `slurm`.
    """
    handle = Campaign(source, list(overrides), flags)
    return handle.start() if start else handle
