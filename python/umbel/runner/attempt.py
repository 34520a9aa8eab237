"""What all parts of checkpointing share in one attempt at a run."""

from __future__ import annotations

import contextlib
import importlib
import os
import platform
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from .checkpoints import Checkpoint, Dump, Folder
from .grid import RunnerGrid, RunOver, Server
from .kinds import Kinds
from .node_states import NodeStates
from .project import Project
from .recorder import Recorder
from .run_files import RunFiles
from .traces import Trace
from .tracking import Tracking

# The share of a run's time that its checkpoints may take.
_MOST_SHARE = 0.05
# Raise it when what a checkpoint holds changes.
_FORMAT = 1


def _software() -> str:
    python = ".".join(platform.python_version_tuple()[:2])
    return f"flwr {importlib.import_module('flwr').__version__}, Python {python}, format {_FORMAT}"


def _path(name: list[int]) -> Path:
    return Path(os.fsdecode(bytes(name)))


class Attempt:
    def __init__(
        self,
        fields: dict[str, Any],
        own_folder: Path,
        link: tuple[Server, RunnerGrid, Recorder],
        project: Project,
    ) -> None:
        self.server, self.grid, self.recorder = link
        self.kinds = Kinds(project.folder)
        self.folder = Folder(_path(fields["checkpoints"]))
        self.nodes = NodeStates(fields["lineage"], is_stateless=project.is_stateless)
        self.files = RunFiles(
            self.folder.files,
            Path(os.environ["UMBEL_RUN_DIR"]),
            fields["mirror"] and _path(fields["mirror"]),
            [_path(name) for name in fields["shared"]],
            # The server writes this file once the mirror is built.
            (own_folder / "attempt").stat().st_ctime_ns,
        )
        self.tracking = Tracking()
        self.lock = threading.RLock()
        # The checkpoint to go on from in each training, in their order.
        self.plan: list[Checkpoint] = []
        # One that is in memory only. The nodes keep their states for it too.
        self.held: Checkpoint | None = None
        self.trace: Trace | None = None
        self.nodes_at_checkpoint: list[int] = []
        # Whether the attempt goes on with other nodes than its checkpoint has.
        self.has_other_nodes = False
        self.is_in_loop = False
        self.is_obstructed = False
        self.has_given_up = False
        self._warning_file = own_folder / "warned"
        self.first_run = self.grid.run.run_id
        self.software = _software()
        self._began = time.monotonic() - time.process_time()
        self._seconds_spent = 0.0
        # What UMBEL_CHECKPOINT_DIR held at the last look.
        self.app_files = self._look_at_app_files()
        self._said: set[str] = set()

    def tell(self, **news: object) -> None:
        self.server.call("tell", news)

    def say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            print(f"umbel: {text}".encode(errors="replace").decode(), flush=True)

    def obstruct(self, cause: str) -> None:
        """Take no more checkpoints."""
        if not self.is_obstructed:
            self.is_obstructed = True
            self.tell(obstacle=cause.encode(errors="replace").decode())

    def name_of(self, node_id: int) -> str:
        return f"node {self.grid.names.get(node_id) or node_id}"

    def refuse(self, cause: str) -> NoReturn:
        """Fail this attempt, which cannot go on from its checkpoint. The checkpoints are kept."""
        cause = cause.encode(errors="replace").decode()
        self.tell(refusal=cause)
        raise RunOver(cause)

    def halt(self, cause: str) -> NoReturn:
        self.tell(halt=cause)
        raise RunOver(cause)

    def trace_after(self, checkpoint: Checkpoint) -> None:
        self.trace = Trace(self.folder.trace_of(checkpoint))
        self.nodes_at_checkpoint = checkpoint.nodes

    def is_warned(self) -> bool:
        """Whether the job is about to end."""
        return self._warning_file.exists()

    def spend(self, seconds: float) -> None:
        self._seconds_spent += seconds

    def can_afford(self, seconds: float) -> bool:
        return self._seconds_spent + seconds <= _MOST_SHARE * (time.monotonic() - self._began)

    def describe(self, **fields: Any) -> Checkpoint:
        """With the run's files as they are now."""
        self.files.flush()
        self.recorder.read_own_file()
        run, files = self.grid.run.run_id, self.files.save()
        return Checkpoint(run, self.first_run, self.software, files=files, **fields)

    def keep(self, checkpoint: Checkpoint, size: int = 0, dump: Dump | None = None) -> None:
        """Older checkpoints go only once the server has this one, which it refuses for an attempt
        that it has given up."""
        self.folder.write(checkpoint, size, dump)
        self.server.call("keep", {})
        if checkpoint.progress:
            place = {"training": checkpoint.training, "round": checkpoint.round}
            self.tell(checkpoint={**place, "progress": checkpoint.progress})
        self.folder.add(checkpoint)

    def _look_at_app_files(self) -> object:
        facts = []
        for folder, _, names in os.walk(self.folder.app):
            for name in names:
                with contextlib.suppress(OSError):
                    stat = Path(folder, name).lstat()
                    facts.append((folder, name, stat.st_size, stat.st_mtime_ns))
        return sorted(facts)

    def keep_app_files(self, next_round: int = 0) -> None:
        """If the app has saved its own state anew, keep the run's files with that."""
        if (found := self._look_at_app_files()) == self.app_files:
            return
        self.app_files, done = found, 0 if self.is_in_loop else max(next_round - 1, 0)
        versions = {"any": "state"} if self.nodes.any_has_state() else {}
        try:
            nodes = list(self.grid.places)
            self.keep(self.describe(round=done, progress=done, nodes=nodes, versions=versions))
        except Exception as error:
            self.say_once("app files", f"cannot keep what is in UMBEL_CHECKPOINT_DIR: {error}")
