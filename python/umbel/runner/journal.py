"""Takes the checkpoints of one training, and restores one.

Flower's own loop always runs from round 1. In a resumed training, its calls into the strategy are
answered from the checkpoint up to that one's round. So Flower builds its own `Result` or `History`.
"""

from __future__ import annotations

import contextlib
import io
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO, Any

from .anchors import UnsavableError
from .attempt import Attempt
from .checkpoints import Checkpoint
from .pickling import Sink
from .snapshot import Snapshots

# Each training that has ended keeps a checkpoint.
_MOST_TRAININGS = 10
# What the first checkpoint is expected to take.
_LEAST_SECONDS, _BYTES_PER_SECOND = 0.003, 200e6
# The end of a training is worth a checkpoint if another follows, and waits in memory until then.
_MOST_HELD_BYTES = 256 << 20
# The files that it holds cannot wait, so it has only so many bytes of new ones.
_MOST_HELD_FILE_BYTES = 4 << 20


class Journals:
    """Makes a journal for each training of an attempt."""

    def __init__(self, attempt: Attempt, context: Any) -> None:
        self.attempt = attempt
        self.context = context
        self.count = 0
        self.rounds_done = 0
        self.held_state = b""
        self.lacks_last_end = False

    @contextlib.contextmanager
    def open(
        self, loop: str, roots: dict[str, Any], find_client: Callable[[str], Any] = str
    ) -> Iterator[Journal]:
        attempt = self.attempt
        with attempt.lock:
            is_alone = (
                not attempt.is_in_loop and threading.current_thread() is threading.main_thread()
            )
            if not is_alone:
                attempt.obstruct("it has a training in a thread, or inside another")
        if not is_alone:
            yield Journal(self, loop)
            return
        attempt.is_in_loop = True
        attempt.tracking.watch()
        try:
            self.count += 1
            self._keep_last_end()
            journal = Journal(self, loop)
            journal.begin({**roots, "context": self.context}, find_client)
            yield journal
            journal.end()
        except Exception:
            # An app that catches this would go on from a state that no checkpoint has.
            self.lacks_last_end = True
            raise
        finally:
            attempt.is_in_loop, attempt.trace = False, None

    def _keep_last_end(self) -> None:
        attempt = self.attempt
        if self.count > _MOST_TRAININGS:
            attempt.obstruct(f"it has more than {_MOST_TRAININGS} trainings")
        elif attempt.held:
            try:
                attempt.keep(
                    attempt.held, len(self.held_state), lambda file: file.write(self.held_state)
                )
            except (OSError, RuntimeError):
                self.lacks_last_end = True
        if self.lacks_last_end:
            attempt.obstruct("the end of its earlier training could not be saved")
        attempt.held, self.held_state = None, b""


class Journal:
    def __init__(self, journals: Journals, loop: str) -> None:
        self._journals, self._attempt = journals, journals.attempt
        self._loop = loop
        self._snapshots: Snapshots | None = None
        self._size: int | None = None
        # What the last checkpoint took, apart from copying files.
        self._cost: float | None = None
        self._is_comparing = False
        self._is_final = False
        self._last_round = 0
        # The round that the checkpoint was taken after. `None` unless the training is resumed.
        self.resumed_after: int | None = None
        # Whatever else the loop needs again, by its own keys.
        self.answers: dict[Any, Any] = {}

    def skips(self, number: int) -> bool:
        return self.resumed_after is not None and number <= self.resumed_after

    def remembered(self, source: str, number: int, call: Callable[[], Any]) -> Any:
        if not self.skips(number):
            self.answers[source, number] = call()
        return self.answers[source, number]

    def begin(self, roots: dict[str, Any], find_client: Callable[[str], Any]) -> None:
        attempt, began = self._attempt, time.monotonic()
        checkpoint = attempt.plan.pop(0) if attempt.plan else None
        if attempt.is_obstructed and not checkpoint:
            return
        try:
            self._snapshots = Snapshots(roots, attempt.kinds, attempt.files.folders, find_client)
            if checkpoint:
                self._restore(self._snapshots, checkpoint)
        except Exception as error:
            cause = str(error) if isinstance(error, UnsavableError) else repr(error)
            if checkpoint:
                attempt.refuse(cause)
            attempt.obstruct(cause)
            return
        attempt.tell(entered_loop=True)
        if not checkpoint:
            attempt.spend(time.monotonic() - began)

    def _restore(self, snapshots: Snapshots, checkpoint: Checkpoint) -> None:
        attempt = self._attempt
        if checkpoint.loop != self._loop:
            raise UnsavableError(f"it is of {checkpoint.loop}, and the app now calls {self._loop}")
        with attempt.folder.state_of(checkpoint) as state:
            (self.answers, told), differing, set_anew = snapshots.load(state)
        differing += attempt.files.restore(checkpoint.files)
        attempt.recorder.skip_own_file()
        attempt.recorder.restore(told)
        attempt.nodes.restore(checkpoint.versions)
        self.resumed_after, self._is_final = checkpoint.round, checkpoint.is_final
        place = {"training": attempt.recorder.current.number, "round": checkpoint.round}
        attempt.tell(resumed={"run": checkpoint.run, "losses": checkpoint.losses, **place})
        if set_anew:
            attempt.say_once("anew", f"keeping this attempt's own {', '.join(set_anew[:10])}")
        if differing:
            names = ", ".join(differing[:3]).encode(errors="replace").decode()
            attempt.tell(warning=f"it was resumed without restoring {names}")
        if not checkpoint.is_final:
            attempt.trace_after(checkpoint)
            self._is_comparing = True

    def before_round(self, number: int) -> None:
        """Between two rounds, no message is under way."""
        self._last_round = number
        if self._snapshots and number > 1 and not self.skips(number - 1):
            self._after_round(self._snapshots, number - 1, is_final=False)

    def end(self) -> None:
        if self._snapshots and not self._is_final:
            is_saved = self._after_round(self._snapshots, self._last_round, is_final=True)
            self._journals.lacks_last_end = not is_saved
        self._journals.rounds_done += self._last_round

    def _after_round(self, snapshots: Snapshots, number: int, *, is_final: bool) -> bool:
        """Return whether the state was saved."""
        attempt, began = self._attempt, time.monotonic()
        if self._is_comparing and attempt.trace and not self.skips(number):
            matched = attempt.trace.matched
            attempt.tell(compared={"messages": matched("messages"), "replies": matched("replies")})
        attempt.trace, self._is_comparing = None, False
        is_warned = not is_final and attempt.is_warned()
        try:
            is_saved = not attempt.is_obstructed and self._save(
                snapshots, number, is_final, is_warned
            )
        except (OSError, RuntimeError) as error:
            attempt.say_once(
                "trouble", f"cannot keep a checkpoint, and will try again later: {error}"
            )
            with contextlib.suppress(OSError):
                attempt.folder.keep_only(attempt.folder.kept)
            is_saved = False
        except Exception as error:
            attempt.obstruct(str(error) if isinstance(error, UnsavableError) else repr(error))
            is_saved = False
        attempt.spend(time.monotonic() - began)
        if is_warned:
            attempt.halt(f"its job is about to end, so it stopped after round {number}")
        return is_saved

    def _save(self, snapshots: Snapshots, number: int, is_final: bool, is_urgent: bool) -> bool:
        attempt = self._attempt

        def dump(file: IO[bytes] | Sink) -> None:
            snapshots.dump(file, (self.answers, attempt.recorder.current.told))
            self._size = file.size if isinstance(file, Sink) else self._size

        # What would prevent every checkpoint is said after round 1, whether or not one is due. The
        # state may have grown much by the end.
        if self._size is None or is_final:
            self._require_native_nodes()
            dump(Sink(has_checksum=False))
        size = self._size or 0
        seconds = self._cost or _LEAST_SECONDS + size / _BYTES_PER_SECOND
        if not (is_urgent or is_final or attempt.can_afford(seconds)):
            return False
        file_bytes = attempt.files.changed_bytes()
        is_due = is_urgent or attempt.can_afford(seconds + file_bytes / _BYTES_PER_SECOND)
        can_wait = is_final and size <= _MOST_HELD_BYTES and file_bytes <= _MOST_HELD_FILE_BYTES
        began = time.monotonic()
        if not (is_due or can_wait) or not (checkpoint := self._describe(number, is_final)):
            return False
        if not is_due:
            dump(state := io.BytesIO())
            attempt.held, self._journals.held_state = checkpoint, state.getvalue()
            return True
        try:
            attempt.keep(checkpoint, size, dump)
        finally:
            self._cost = max(
                time.monotonic() - began - file_bytes / _BYTES_PER_SECOND, _LEAST_SECONDS
            )
        if not is_final:
            attempt.trace_after(checkpoint)
        return True

    def _require_native_nodes(self) -> None:
        if found := self._attempt.nodes.obstacle():
            raise UnsavableError(f"{self._attempt.name_of(found[0])} {found[1]}")

    def _describe(self, number: int, is_final: bool) -> Checkpoint | None:
        attempt = self._attempt
        self._require_native_nodes()
        nodes = attempt.grid.get_node_ids()
        if attempt.has_given_up:
            attempt.tell(loss="the ServerApp stopped waiting for a reply")
        if (losses := attempt.server.call("assess", {})["losses"]) is None:
            return None
        if (versions := attempt.nodes.versions(nodes)) is None:
            attempt.say_once(
                "busy", "no checkpoint is taken while a node has not answered its last message"
            )
            return None
        return attempt.describe(
            training=self._journals.count,
            round=number,
            progress=self._journals.rounds_done + number,
            is_final=is_final,
            loop=self._loop,
            nodes=nodes,
            versions=versions,
            losses=losses,
        )
