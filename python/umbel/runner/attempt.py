"""One attempt at a run: it finds a checkpoint to go on from, and watches the grid's messages."""

from __future__ import annotations

import contextlib
import importlib.metadata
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
_OWN_LOOP = "its ServerApp has a loop of its own, and has saved nothing in UMBEL_CHECKPOINT_DIR"


def _software() -> str:
    python = ".".join(platform.python_version_tuple()[:2])
    return f"flwr {importlib.metadata.version('flwr')}, Python {python}, format {_FORMAT}"


def _path(name: list[int]) -> Path:
    return Path(os.fsdecode(bytes(name)))


def _round_named_by(message: Any) -> int:
    """0 if it names none."""
    configs = message.content.config_records.values() if message.has_content() else []
    names = [message.metadata.group_id, *(config.get("server-round") for config in configs)]
    return next((int(str(name)) for name in names if str(name).isdecimal()), 0) % 2**32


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
        self.is_in_loop = False
        self.is_obstructed = False
        self.has_given_up = False
        self._fields = fields
        self._warning_file = own_folder / "warned"
        self._first_run = self.grid.run.run_id
        self._software = _software()
        self._began = time.monotonic() - time.process_time()
        self._seconds_spent = 0.0
        self._has_trained_by_hand = False
        self._app_files: object = None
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

    # Before the app is loaded.

    def begin(self) -> None:
        self._app_files = self._look_at_app_files()
        if self._fields["number"] > 1:
            self._choose()
        self.tracking.begin(self._first_run)

    def _choose(self) -> None:
        causes = [f"the checkpoint {name} is damaged" for name in self.folder.find()]
        kept = self.folder.kept
        faults: dict[str, str | None] = {}
        for last in reversed([each for each in kept if each.training]):
            plan = [each for each in kept if each.is_final and each.training < last.training]
            plan.append(last)
            cause = (
                "an earlier training's checkpoint is lost" if len(plan) != last.training else None
            )
            for each in plan:
                if not cause and each.name not in faults:
                    faults[each.name] = self._fault_of(each)
                cause = cause or faults[each.name]
            if not cause:
                self.plan = plan
                break
            causes.append(cause)
        own = [each for each in kept if not each.training and not self.files.damaged(each.files)]
        own = own[-1:] if self._app_files else []
        place = (self.plan[-1].training, self.plan[-1].round) if self.plan else (0, -1)
        self.folder.keep_only(
            own + [it for it in kept if it.training and (it.training, it.round) <= place]
        )

        cause = "; ".join(dict.fromkeys(causes))
        for checkpoint in own + self.plan[-1:]:
            self._first_run = checkpoint.first_run
            self.files.restore(checkpoint.files)
        if self.plan:
            self.recorder.skip_own_file()
            if cause:
                self.say_once("fallback", f"going back to an earlier checkpoint, because {cause}")
        elif self._app_files:
            self.say_once("own", "UMBEL_CHECKPOINT_DIR has what the last attempt saved there")
            if any(checkpoint.versions for checkpoint in own):
                self.tell(
                    warning="it resumed by its own code, and its nodes' context.state began empty"
                )
        else:
            earlier = self._fields["earlier_obstacle"] or "the last attempt left no checkpoint"
            self.tell(started_over=cause or earlier)

    def _fault_of(self, checkpoint: Checkpoint) -> str | None:
        """Why the run cannot go on from it."""
        if checkpoint.software != self._software:
            return f"the checkpoint is of {checkpoint.software}, and this is {self._software}"
        if (nodes := self.grid.get_node_ids()) != checkpoint.nodes:
            return f"the {len(nodes)} nodes are not the {len(checkpoint.nodes)} of the checkpoint"
        if name := self.files.damaged(checkpoint.files):
            return f"the checkpoint's copy of {name} is damaged"
        notes = {int(node): self.nodes.probe_for(it) for node, it in checkpoint.versions.items()}
        self.recorder.count_messages(len(notes))
        for node, note, error in self.grid.probe(notes, checkpoint.round):
            # That says nothing against the checkpoint, which stays for the next attempt.
            if error:
                raise RuntimeError(f"cannot resume: {error}")
            if note["trouble"]:
                return f"{self.name_of(node)} {note['trouble']}"
            if note["is_warm"]:
                self.say_once(
                    "warm", "warm workers begin anew, without their globals and generators"
                )
        return None

    def start_over(self, cause: str) -> NoReturn:
        """For an app that has run with the checkpoint's files, and then cannot go on from it."""
        self.folder.keep_only([])
        with contextlib.suppress(RuntimeError):
            self.server.call("keep", {})
        self.obstruct(f"its checkpoint could not be restored: {cause}")
        self.halt("its checkpoint could not be restored, so the next attempt starts over")

    def halt(self, cause: str) -> NoReturn:
        self.tell(halt=cause)
        raise RunOver(cause)

    # Checkpoints.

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
        return Checkpoint(run, self._first_run, self._software, files=files, **fields)

    def keep(self, checkpoint: Checkpoint, size: int = 0, dump: Dump | None = None) -> None:
        """Older checkpoints go only once the server has this one, which it refuses for an attempt
        that it has given up."""
        self.folder.write(checkpoint, size, dump)
        self.server.call("keep", {})
        if checkpoint.progress:
            self.tell(checkpoint={"round": checkpoint.round, "progress": checkpoint.progress})
        self.folder.add(checkpoint)

    def _look_at_app_files(self) -> object:
        facts = []
        for folder, _, names in os.walk(self.folder.app):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    stat = Path(folder, name).lstat()
                    facts.append((folder, name, stat.st_size, stat.st_mtime_ns))
        return sorted(facts)

    def keep_app_files(self, next_round: int = 0) -> None:
        """If the app has saved its own state anew, keep the run's files with that."""
        if (found := self._look_at_app_files()) == self._app_files:
            return
        self._app_files, done = found, 0 if self.is_in_loop else max(next_round - 1, 0)
        versions = {"any": "state"} if self.nodes.any_has_state() else {}
        try:
            self.keep(self.describe(round=done, progress=done, versions=versions))
        except (OSError, RuntimeError) as error:
            self.say_once("app files", f"cannot keep what is in UMBEL_CHECKPOINT_DIR: {error}")

    # What the grid calls.

    def before_sending(self, messages: list[Any], frames: list[Any]) -> list[int]:
        """Give each frame its note, and return tickets for `after_sending`."""
        with self.lock:
            self.tracking.watch()
            self.keep_app_files(_round_named_by(messages[0]))
            if self._has_trained_by_hand and not (self._app_files or self.is_in_loop or self.plan):
                self.obstruct(_OWN_LOOP)
            tickets, kept = [], [*self.folder.kept, *filter(None, [self.held])]
            for frame in frames:
                frame["note"], tick = self.nodes.note_for(frame["metadata"]["dst_node_id"], kept)
                frame["note"]["has_no_checkpoints"] = self.is_obstructed
                tickets.append(tick)
            return tickets

    def after_sending(
        self, frames: list[Any], tickets: list[int], ids: list[str], contents: list[str]
    ) -> None:
        with self.lock:
            entries = []
            for frame, tick, message_id, content in zip(frames, tickets, ids, contents):
                node, kind = frame["metadata"]["dst_node_id"], frame["metadata"]["message_type"]
                self.nodes.sent(message_id, node, tick)
                entries.append((node, kind, content))
            if self.trace:
                if len(self.grid.places) != len(self.nodes_at_checkpoint):
                    self.trace.note_loss()
                self.trace.add("messages", entries)

    def received(self, frame: Any) -> None:
        with self.lock:
            metadata, is_error = frame["metadata"], "error" in frame["body"]
            node, kind = metadata["src_node_id"], metadata["message_type"]
            news = self.nodes.replied(
                metadata["reply_to_message_id"], frame["note"], is_error=is_error
            )
            if news and repr(news) not in self._said:
                self._said.add(repr(news))
                self.tell(**news)
            self._has_trained_by_hand |= kind.startswith("train") and not self.is_in_loop
            if self.trace and is_error:
                self.trace.note_loss()
            elif self.trace:
                self.trace.add("replies", [(node, kind, frame["arrays_id"])])

    def gave_up(self, ids: list[str]) -> None:
        with self.lock:
            for message_id in ids:
                self.nodes.give_up(message_id)
            self.has_given_up = True
            if self.trace:
                self.trace.note_loss()
