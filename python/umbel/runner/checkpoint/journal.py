"""Takes the checkpoints of one training, and restores one.

Flower's own loop always runs from round 1. In a resumed training, its calls into the strategy are
answered from the checkpoint up to that one's round. So Flower builds its own `Result` or `History`.

A checkpoint is a draft until the next round has been aggregated. So the attempt that goes on from
it has a round to compare with. An attempt's first checkpoint, and one that a job's end has asked
for, wait only for that round's messages, or else a short job would never get further.
"""

from __future__ import annotations

import contextlib
import io
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any, cast

from ..channel.fields import Resumption
from ..compat import flower
from ..record.model import is_numpy
from .attempt import Attempt
from .checkpoints import Checkpoint, Content
from .files import later_names
from .objects.kind import UnsavableError
from .objects.pickling import Sink
from .objects.snapshot import Loaded, Snapshots

# Each training that has ended keeps a checkpoint.
_MOST_TRAININGS = 10
# What the first checkpoint is expected to take.
_LEAST_SECONDS, _BYTES_PER_SECOND = 0.003, 200e6
# The end of a training is worth a checkpoint if another follows, and waits in memory until then.
_MOST_HELD_BYTES = 256 << 20
# Most trainings are their app's last, so this is all that a short one spends on its end.
_MOST_HELD_SECONDS = 0.5
# The files that it holds cannot wait, so it has only so many bytes of new ones.
_MOST_HELD_FILE_BYTES = 4 << 20


@dataclass
class Loop:
    """What a journal must know of a loop over rounds."""

    # With the number of rounds that it was asked for.
    name: str
    roots: dict[str, Any]
    # The global model as it is now, by its arrays' keys.
    model: Callable[[], Mapping[str, bytes]] = dict
    # Those of its client manager, by their ids.
    clients: Mapping[str, Any] = field(default_factory=dict)
    list_clients: Callable[[], object] = dict


def _cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, UnsavableError) else repr(error)


class Journals:
    """Makes a journal for each training of an attempt."""

    def __init__(self, attempt: Attempt, context: flower.Context) -> None:
        self.attempt = attempt
        self.context = context
        self.current: Journal | None = None
        self.count = 0
        self.rounds_done = 0
        self.held_content: Content | None = None
        self.lacks_last_end = False

    @contextlib.contextmanager
    def open(self, loop: Loop) -> Iterator[Journal]:
        attempt = self.attempt
        with attempt.lock:
            is_alone = not self.current and threading.current_thread() is threading.main_thread()
            if not is_alone:
                attempt.obstruct("it has a training in a thread, or inside another")
        journal = Journal(self, loop)
        if not is_alone:
            yield journal
            return
        self.current, attempt.is_in_loop = journal, True
        attempt.entropy.stop_repeating()
        attempt.tracking.watch()
        try:
            self.count += 1
            self._keep_last_end()
            journal.begin()
            yield journal
            journal.end()
        except Exception:
            # An app that catches this would go on from a state that no checkpoint has.
            self.lacks_last_end = True
            raise
        finally:
            journal.close()
            self.current, attempt.is_in_loop = None, False
            attempt.repeats.begin_round((self.count + 1, 0))
            attempt.entropy.repeat(attempt.plan[0].seed if attempt.plan else "")

    def _keep_last_end(self) -> None:
        attempt, held = self.attempt, self.attempt.folder.held
        if self.count > _MOST_TRAININGS:
            attempt.obstruct(f"it has more than {_MOST_TRAININGS} trainings")
        elif held and self.held_content:
            try:
                attempt.folder.write(held, self.held_content)
                attempt.keep_draft()
            except (OSError, RuntimeError):
                self.lacks_last_end = True
        if self.lacks_last_end:
            attempt.obstruct("the end of its earlier training could not be saved")
        attempt.folder.held, self.held_content = None, None


class Journal:
    def __init__(self, journals: Journals, loop: Loop) -> None:
        self._journals, self._attempt = journals, journals.attempt
        self._loop = loop
        self._snapshots: Snapshots | None = None
        self._size: int | None = None
        # What the last checkpoint took, apart from copying files.
        self._cost: float | None = None
        # The round that is under way, unless it is answered from a checkpoint.
        self._round: int | None = None
        self._last_round = 0
        self._follows_a_checkpoint = False
        self._is_draft_urgent = False
        # The round of the checkpoint that was taken because the job is about to end.
        self._parting_round: int | None = None
        # The round that the checkpoint was taken after. `None` unless the training is resumed.
        self.resumed_after: int | None = None
        # That checkpoint ends the training.
        self.is_over = False
        # A loop of the app's own can be left in a way that a resumed one would not repeat.
        self.has_known_end = True
        # Whatever else the loop needs again, by its own keys.
        self.answers: dict[Any, Any] = {}

    def skips(self, number: int) -> bool:
        return self.resumed_after is not None and number <= self.resumed_after

    def remembered(self, source: str, number: int, call: Callable[[], Any]) -> Any:
        if not self.skips(number):
            self.answers[source, number] = call()
        return self.answers[source, number]

    def begin(self) -> None:
        attempt = self._attempt
        later_names.show()
        checkpoint = attempt.plan.pop(0) if attempt.plan else None
        if attempt.is_obstructed and not checkpoint:
            return
        roots = {**self._loop.roots, "context": self._journals.context}
        try:
            self._snapshots = Snapshots(roots, attempt.around, self._loop.clients)
            attempt.files.begin_training()
            if checkpoint:
                self._restore(self._snapshots, checkpoint)
        except Exception as error:
            if checkpoint:
                attempt.refuse(_cause_of(error))
            attempt.obstruct(_cause_of(error))
            return
        attempt.tell(entered_loop=True)

    def close(self) -> None:
        if self._snapshots:
            self._snapshots.close()

    def _restore(self, snapshots: Snapshots, checkpoint: Checkpoint) -> None:
        attempt, loop = self._attempt, self._loop.name
        if checkpoint.loop != loop:
            raise UnsavableError(f"it is of {checkpoint.loop}, and the app now calls {loop}")
        if attempt.is_script and (then := len(checkpoint.nodes)) != len(attempt.grid.roster.ids):
            raise UnsavableError(f"it had {then} nodes, and now has {len(attempt.grid.roster.ids)}")
        if attempt.grid.clock and checkpoint.clock:
            attempt.grid.clock.restore(checkpoint.clock)
            # Its client manager has only the nodes that are online.
            self._loop.list_clients()
        with attempt.folder.content_of(checkpoint) as (state, model):
            loaded = snapshots.load(state, model, lambda: attempt.files.restore(checkpoint))
        if loaded.differing:
            names = ", ".join(loaded.differing[:3])
            raise UnsavableError(f"the app has made {names} differently, which no checkpoint holds")
        self.answers, told, *unanswered = loaded.extra
        attempt.recorder.skip_own_file()
        attempt.recorder.restore(told)
        attempt.nodes.restore(checkpoint.versions)
        attempt.restore_seeds(checkpoint)
        self.resumed_after, self.is_over = checkpoint.round, checkpoint.is_final
        self._last_round = checkpoint.round
        resumption: Resumption = {
            "run": checkpoint.run,
            "losses": checkpoint.losses,
            "training": attempt.recorder.current.number,
            "round": checkpoint.round,
        }
        attempt.tell(resumed=resumption)
        self._tell_of_gaps(checkpoint, loaded)
        if not attempt.plan:
            times = checkpoint.clock["sent"] if checkpoint.clock else None
            attempt.grid.send_again(unanswered[0] if unanswered else {}, times)
            attempt.resume_repeats(checkpoint)
            self._follows_a_checkpoint = True

    def _tell_of_gaps(self, checkpoint: Checkpoint, loaded: Loaded) -> None:
        attempt = self._attempt
        if kept := loaded.texts + loaded.flags:
            attempt.say_once("anew", f"keeping this attempt's own {', '.join(kept[:10])}")
        # An app that asks which attempt this is wants its flags to differ.
        is_aware = loaded.flags and attempt.around.kinds.sources.mention("UMBEL_ATTEMPT")
        if names := loaded.doubtful + ([] if is_aware else loaded.flags):
            attempt.warn(f"it was resumed without restoring {', '.join(names[:3])}")
        if checkpoint.stragglers:
            names = [attempt.name_of(node) for node in checkpoint.stragglers[:3]]
            attempt.warn(
                f"it was resumed with the context.state that {', '.join(names)} had before a"
                " message which the ServerApp had stopped waiting for"
            )

    def before_round(self, number: int) -> None:
        """Between two rounds, the strategy is waiting for no reply."""
        if self._journals.current is not self or self.skips(number):
            return
        goal = self._attempt.pause_after
        is_pausing = goal is not None and self._journals.rounds_done + self._last_round >= goal
        is_saved = self._end_round(is_final=False, is_pausing=is_pausing)
        if is_pausing:
            self._keep_draft()
            self._attempt.pause(has_checkpoint=is_saved)
        self._round = self._last_round = number
        with self._attempt.lock:
            self._attempt.repeats.begin_round((self._journals.count, number))

    def cancel_round(self) -> None:
        """For a loop that finds out only now that it has ended."""
        if self._round is not None:
            self._round, self._last_round = None, self._last_round - 1

    def sent(self) -> None:
        if self._is_draft_urgent:
            self._keep_draft()

    def aggregated(self) -> None:
        """The round has made a model of its replies. A second call in a round does nothing."""
        attempt = self._attempt
        if self._round is None:
            return
        with attempt.lock, attempt.spending():
            attempt.repeats.aggregated(self._loop.model, is_noted=self._follows_a_checkpoint)
            self._follows_a_checkpoint = False
            self._keep_draft()
            if self._parting_round is not None:
                with self._tolerating_trouble():
                    attempt.server.call("keep", {})
                self._halt(self._parting_round)

    def end(self) -> None:
        if self._snapshots and not self.is_over:
            self._parting_round = None
            is_saved = self._end_round(is_final=True) and self.has_known_end
            self._journals.lacks_last_end = not is_saved
        self._journals.rounds_done += self._last_round

    def _halt(self, number: int) -> None:
        self._attempt.halt(f"its job is about to end, so it stopped after round {number}")

    @contextlib.contextmanager
    def _tolerating_trouble(self) -> Iterator[None]:
        attempt = self._attempt
        try:
            yield
        except (OSError, RuntimeError) as error:
            attempt.say_once(
                "trouble", f"cannot keep a checkpoint, and will try again later: {error}"
            )
            with contextlib.suppress(OSError):
                attempt.folder.drop_draft()
        except Exception as error:
            attempt.obstruct(_cause_of(error))

    def _keep_draft(self) -> None:
        self._is_draft_urgent = False
        with self._tolerating_trouble():
            self._attempt.keep_draft()

    def _end_round(self, *, is_final: bool, is_pausing: bool = False) -> bool:
        """Return whether the state was saved."""
        attempt, number = self._attempt, self._last_round
        if self._round is not None:
            self.aggregated()
            with attempt.lock:
                attempt.repeats.end_round(attempt.recorder.current.told.get(("server", number), {}))
        elif not is_final:
            return False
        if not self._snapshots or (is_final and not self.has_known_end):
            return False
        if (
            is_final
            and (cost := self._cost or 0) > _MOST_HELD_SECONDS
            and not attempt.can_afford(cost)
        ):
            return False
        is_warned, is_saved = not is_final and attempt.is_warned(), False
        with self._tolerating_trouble():
            # What would prevent every checkpoint is said after round 1, whether or not one is due.
            # The state may have grown much by the end.
            if not attempt.is_obstructed and (self._size is None or is_final):
                self._measure(self._snapshots)
            if not attempt.is_obstructed:
                with attempt.spending():
                    is_saved = self._save(
                        self._snapshots, number, is_final, is_warned or is_pausing
                    )
        if is_warned and is_saved:
            self._parting_round = number
        elif is_warned and not is_pausing:
            self._halt(number)
        return is_saved

    def _content(self, snapshots: Snapshots) -> Content:
        attempt, model = self._attempt, self._loop.model()
        model = model if is_numpy(model) else {}
        extra = self.answers, attempt.recorder.current.told, attempt.grid.unanswered_pushes()
        return Content(self._size or 0, lambda file: snapshots.dump(file, extra, model), model)

    def _measure(self, snapshots: Snapshots) -> None:
        self._require_native_nodes()
        self._attempt.files.require_savable()
        content, sink = self._content(snapshots), Sink(has_checksum=False)
        began = time.perf_counter()
        content.dump(cast(IO[bytes], sink))
        self._size = sink.size + sum(map(len, content.model.values()))
        writing = _LEAST_SECONDS + self._size / _BYTES_PER_SECOND
        self._cost = max(self._cost or 0, writing, time.perf_counter() - began)

    def _save(self, snapshots: Snapshots, number: int, is_final: bool, is_urgent: bool) -> bool:
        attempt, size = self._attempt, self._size or 0
        # Going on from here would skip that round, also once its cause is gone.
        if attempt.repeats.has_only_failed:
            return False
        seconds = self._cost or 0
        if not (is_urgent or is_final or attempt.can_afford(seconds)):
            return False
        file_bytes = attempt.files.changed_bytes()
        is_due = is_urgent or attempt.can_afford(seconds + file_bytes / _BYTES_PER_SECOND)
        is_small = size <= _MOST_HELD_BYTES and file_bytes <= _MOST_HELD_FILE_BYTES
        began = time.monotonic()
        if not (is_due or (is_final and is_small)):
            return False
        if not (checkpoint := self._describe(number, is_final)):
            return False
        content = self._content(snapshots)
        if is_due:
            try:
                attempt.folder.write(checkpoint, content)
            finally:
                copying = file_bytes / _BYTES_PER_SECOND
                self._cost = max(time.monotonic() - began - copying, _LEAST_SECONDS)
        else:
            content.dump(state := io.BytesIO())
            content = content._replace(dump=lambda file: file.write(state.getvalue()))
            attempt.folder.held, self._journals.held_content = checkpoint, content
        attempt.repeats.pass_checkpoint(checkpoint.name)
        self._follows_a_checkpoint = True
        self._is_draft_urgent = is_urgent or not attempt.has_kept_a_checkpoint
        if is_final:
            attempt.keep_draft()
        return True

    def _require_native_nodes(self) -> None:
        if found := self._attempt.nodes.obstacle():
            raise UnsavableError(f"{self._attempt.name_of(found[0])} {found[1]}")

    def _describe(self, number: int, is_final: bool) -> Checkpoint | None:
        attempt = self._attempt
        self._require_native_nodes()
        attempt.files.require_savable()
        nodes = attempt.grid.all_nodes().ids.copy()
        if attempt.has_given_up:
            attempt.tell(loss="the ServerApp stopped waiting for a reply")
        if (losses := attempt.server.call("assess", {})["losses"]) is None:
            return None
        if node := attempt.nodes.overtaken(attempt.grid.unanswered_pushes()):
            cause = f"{attempt.name_of(node)} has a reply that the ServerApp has not fetched"
            attempt.obstruct_for_now(cause)
            return None
        return attempt.describe(
            training=self._journals.count,
            round=number,
            progress=self._journals.rounds_done + number,
            is_final=is_final,
            loop=self._loop.name,
            nodes=nodes,
            versions=attempt.nodes.versions(nodes),
            stragglers=attempt.nodes.stragglers(nodes),
            losses=losses,
        )
