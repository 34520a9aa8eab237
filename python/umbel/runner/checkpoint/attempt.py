"""What all parts of checkpointing share in one attempt at a run."""

from __future__ import annotations

import contextlib
import os
import platform
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ..app.project import Project
from ..app.sources import Sources
from ..channel import fields as frames
from ..channel.calls import RunOver, Server
from ..channel.frames import encodable
from ..channel.grid import RunnerGrid
from ..compat import on_demand
from ..record.recorder import Recorder
from . import in_flight
from .checkpoints import Checkpoint, Folder, module_hash
from .circumstances import Circumstances
from .entropy import Entropy
from .files.run_files import RunFiles
from .files.shared_paths import SharedPaths
from .files.writes import Writes
from .node_states import NodeStates
from .objects.kinds import Kinds
from .objects.scratch import Scratch
from .objects.snapshot import Surroundings
from .repeats import Repeats
from .traces import Traces
from .tracking import Tracking

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The share of a run's time that its checkpoints may take.
_MOST_SHARE = 0.05
# Raise it when older checkpoints can no longer be read.
_FORMAT = 1


def _software() -> str:
    python = ".".join(platform.python_version_tuple()[:2])
    return f"flwr {on_demand.version}, Python {python}, format {_FORMAT}"


def _path(name: frames.PathBytes) -> Path:
    return Path(os.fsdecode(bytes(name)))


def pause(server: Server, number: int) -> NoReturn:
    server.call("tell", {"pause": number})
    raise RunOver(f"its search has paused it after round {number}")


class Attempt:
    def __init__(
        self,
        fields: frames.Attempt,
        own_folder: Path,
        project: Project,
        server: Server,
        grid: RunnerGrid,
        recorder: Recorder,
    ) -> None:
        self.server, self.grid, self.recorder = server, grid, recorder
        self.is_script = project.script is not None
        sources, run_id = Sources(project.folder), self.grid.run.run_id
        scratch = Scratch(sources)
        self._live_sources = sources if project.is_live else None
        self.folder = Folder(_path(fields["checkpoints"]))
        self.nodes = NodeStates(fields["lineage"], is_stateless=project.is_stateless)
        outputs, self._state_dir = Path(os.environ["UMBEL_RUN_DIR"]), own_folder.parents[1]
        mirror = _path(fields["mirror"]).resolve() if fields["mirror"] else None
        is_own = any(map(Path.cwd().is_relative_to, [mirror or outputs, outputs.resolve()]))
        # An executor's records of what came after the last checkpoint go with its attempt.
        users = None if is_own or fields["is_copy"] else Path.cwd()
        shared = SharedPaths([_path(name) for name in fields["shared"]])
        # What a resumed run has replaced in the user's folder stays beside its log.
        self.replaced = self._state_dir / "runs" / own_folder.name / "replaced"
        self.files = RunFiles(
            self.folder.files,
            outputs,
            Writes(self.folder.writes, mirror, users, shared.real_paths()),
            shared,
            # The server writes this file once the mirror is built.
            (own_folder / "attempt").stat().st_ctime_ns,
            scratch,
        )
        self.around = Surroundings(
            Kinds(sources),
            scratch,
            Circumstances(run_id),
            self.files.folders,
            self.files.are_named_by,
        )
        self.entropy = Entropy()
        self.repeats = Repeats(Traces(self.folder.traces, run_id), self.entropy, self)
        self.tracking = Tracking()
        self.lock = threading.RLock()
        # The checkpoint to go on from in each training, in their order.
        self.plan: list[Checkpoint] = []
        self.has_kept_a_checkpoint = False
        # Why the rounds of a method that the app has overridden cannot be told.
        self.unknown_loop: str | None = None
        # Whether the attempt goes on with other nodes than its checkpoint has.
        self.has_other_nodes = False
        self.is_in_loop = False
        self.is_obstructed = False
        self.has_given_up = False
        # The round after which the run's search wants it to stop.
        self.pause_after: int | None = None
        self._app_round = 0
        self._app_seconds = 0.0
        self._warning_file = own_folder / "warned"
        self.first_run = run_id
        self.software = _software()
        self._began = time.monotonic() - time.process_time()
        self._seconds_spent = 0.0
        # What UMBEL_CHECKPOINT_DIR held at the last look.
        self.app_files = self._look_at_app_files()
        self._said: set[str] = set()
        self._passing_obstacle: str | None = None

    def tell(self, **news: Unpack[frames.News]) -> None:
        self.server.call("tell", news)

    def begin(self) -> None:
        """Comes right before the app is loaded."""
        self.tracking.begin(self.first_run)
        self.entropy.install(self.plan[0].seed if self.plan else "")
        if self.plan and self.grid.seeds:
            self.grid.seeds.seed = self.plan[0].node_seed
        self.around.scratch.watch()
        self.repeats.warn_again()
        if self.app_files and not self.plan:
            self.repeats.forget()

    def watch_writes(self) -> None:
        """Comes before anything of this attempt's is written to its working folder."""
        # The working directory may be the state directory itself.
        own = [self._state_dir / name for name in ("", "apps", "runs")]
        own += [self.folder.writes.parent, Path(os.environ["UMBEL_RUN_DIR"])]
        self.files.writes.begin(self.grid.run.run_id, own)

    def warn(self, text: str) -> None:
        self.tell(warning=encodable(text))

    def say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            print(encodable(f"umbel: {text}"), flush=True)

    def obstruct(self, cause: str) -> None:
        """Take no more checkpoints."""
        if not self.is_obstructed:
            self.is_obstructed = True
            self.tell(obstacle=encodable(cause))

    def obstruct_for_now(self, cause: str) -> None:
        """The server forgets it when a known loop begins, or with the next checkpoint."""
        if self._passing_obstacle != cause:
            self._passing_obstacle = cause
            self.tell(obstacle=encodable(cause))

    def name_of(self, node_id: int) -> str:
        return f"node {self.grid.roster.name_of(node_id) or node_id}"

    def refuse(self, cause: str) -> NoReturn:
        """Fail this attempt, which cannot go on from its checkpoint. The checkpoints are kept."""
        cause = encodable(cause)
        self.tell(refusal=cause)
        raise RunOver(cause)

    def halt(self, cause: str) -> NoReturn:
        self.tell(halt=cause)
        raise RunOver(cause)

    def pause(self, *, has_checkpoint: bool) -> NoReturn:
        """An app that goes on by its own code need not equal an unbroken run, so it starts over."""
        if not has_checkpoint and self._look_at_app_files():
            in_flight.clear(self.folder.app)
            self.tell(obstacle="it saves its own state, which need not give the unbroken result")
            self.server.call("keep", {})
        pause(self.server, self.pause_after or 0)

    def restore_seeds(self, checkpoint: Checkpoint | None) -> None:
        if seeds := self.grid.seeds:
            seed = checkpoint and checkpoint.node_seed
            seeds.restore(seed or seeds.seed, checkpoint.message_counts if checkpoint else {})

    def resume_repeats(self, checkpoint: Checkpoint) -> None:
        place = checkpoint.training, checkpoint.round
        with self.lock:
            self.repeats.resume(checkpoint.name, place, has_other_nodes=self.has_other_nodes)

    def is_warned(self) -> bool:
        """Whether the job is about to end."""
        return self._warning_file.exists()

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        """Counts the time against the checkpoints' share."""
        began = time.perf_counter()
        try:
            yield
        finally:
            self._seconds_spent += time.perf_counter() - began

    def can_afford(self, seconds: float) -> bool:
        return self._seconds_spent + seconds <= _MOST_SHARE * (time.monotonic() - self._began)

    def describe(self, **fields: Any) -> Checkpoint:
        """With the run's files as they are now."""
        self.files.flush()
        self.recorder.read_own_file()
        run, files = self.grid.run.run_id, self.files.save()
        seed, fields["files_at_start"] = self.entropy.seed, self.files.at_start
        fields["hard_links"] = self.files.hard_links
        if seeds := self.grid.seeds:
            drafts = [draft for _, draft in self.grid.unanswered_pushes().values()]
            are_resent = "training" in fields or self.grid.clock
            resent = [(it.dst_node_id, it.message_type) for it in drafts if are_resent]
            fields.update(node_seed=seeds.seed, message_counts=seeds.counts(resent))
        if self._live_sources:
            texts = self._live_sources.texts().items()
            fields["modules"] = {path: module_hash(path, text) for path, text in texts if text}
        fields["clock"] = self.grid.clock and self.grid.clock.save(self.server)
        return Checkpoint(run, self.first_run, self.software, files=files, seed=seed, **fields)

    def keep_draft(self) -> None:
        if draft := self.folder.draft:
            self._keep(draft)
            self.folder.draft, self.has_kept_a_checkpoint = None, True

    def _keep(self, checkpoint: Checkpoint) -> None:
        """Older checkpoints go only once the server has this one, which it refuses for an attempt
        that it has given up."""
        self.folder.finish(checkpoint)
        self.server.call("keep", {})
        if checkpoint.progress:
            training, number, progress = checkpoint.training, checkpoint.round, checkpoint.progress
            self.tell(checkpoint={"training": training, "round": number, "progress": progress})
            self._passing_obstacle = None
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
        self._app_round = max(self._app_round, next_round)
        if (found := self._look_at_app_files()) == self.app_files:
            return
        next_round = self._app_round if self.grid.clock else next_round
        self.app_files, done = found, 0 if self.is_in_loop else max(next_round - 1, 0)
        versions = {"any": "state"} if self.nodes.any_has_state() else {}
        is_replayed = self.grid.clock and not self.is_in_loop
        if is_replayed and self._app_seconds and not self.can_afford(self._app_seconds):
            return
        began = time.perf_counter()
        try:
            costs, content = self.recorder.costs, None
            if is_replayed and not (
                content := in_flight.content(self.folder.app, self.grid, costs)
            ):
                return
            nodes = self.grid.roster.ids
            checkpoint = self.describe(round=done, progress=done, nodes=nodes, versions=versions)
            self.folder.write(checkpoint, content)
            if is_replayed:
                self.folder.draft = None
            self._keep(checkpoint)
        except Exception as error:
            self.say_once("app files", f"cannot keep what is in UMBEL_CHECKPOINT_DIR: {error}")
        if is_replayed:
            self._app_seconds = time.perf_counter() - began
            self._seconds_spent += self._app_seconds

    def keep_app_files_by_itself(self) -> None:
        """Before simulated time moves, where the app has a loop of its own."""
        if not (self.is_in_loop or (self.grid.clock and self.grid.clock.turns.has_several)):
            with self.lock:
                self.keep_app_files()

    def note_app_files(self) -> None:
        """Umbel has changed them itself."""
        self.app_files = self._look_at_app_files()
