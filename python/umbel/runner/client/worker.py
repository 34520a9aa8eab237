"""Calls a ClientApp: for one message, or for all of a run's if the worker is warm.

`crates/runner/src/workers/worker.rs` is the other side.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ..app import denials, open_files, programs, timekeeping
from ..app.debugging import Debugging
from ..app.project import Project
from ..app.sources import RUNNER, Sources
from ..channel import fields, records, regions
from ..channel.frames import LIBC, PayloadReader, PayloadWriter, encodable, memory_file
from ..channel.inbox import Inbox
from ..channel.outbox import Outbox
from ..checkpoint import renewal
from ..checkpoint.noise import FreshNoise
from ..compat import flower

# A script's pickles name this, and the runner's files are gone by the time that they are read.
from ..compat import legacy_calls as legacy_calls
from ..files import usage
from . import exiting, gpu
from .generators import number_in
from .preloading import ImportWatch
from .seeding import Seeding
from .simulating import Simulating
from .trial import Trial
from .tries import NotUndone, Tries

# The codes of flwr's error replies.
_NOT_LOADED, _RAISED, _CRASHED = 1, 2, 8
# The reason has the innermost frames, and the node's log has them all.
_MOST_FRAMES = 5
# flwr's mods for secure aggregation keep their keys and mask seeds in this record, and make new
# ones in each round.
_SECRET_RECORD = "secaggplus_state"


def _error_reply(message: flower.Message, code: int, error: BaseException) -> flower.Message:
    """The reason starts as flwr's own does. It leaves out the errors that led to this one."""
    reason = f"{type(error)}:<'{error}'>{denials.explain(error)}"
    if code == _NOT_LOADED:
        reason = f"the ClientApp could not be loaded: {reason}"
    frames = traceback.extract_tb(error.__traceback__)
    shown = [frame for frame in frames if not frame.filename.startswith((RUNNER, "<frozen"))]
    if shown:
        lines = traceback.format_list(shown[-_MOST_FRAMES:])
        reason += f"\nTraceback (most recent call last):\n{''.join(lines).rstrip()}"
    reason = encodable(reason)
    return flower.Message(flower.Error(code, reason), reply_to=message)


def _seed_of(task: fields.Task) -> fields.Seed | None:
    """The run's seed and the message's number, for a node that Umbel seeds."""
    return task["batch"]["messages"][0]["seed"]


def _is_simulated(task: fields.Task) -> bool:
    return task["simulation_memory"] is not None


def _partition_of(task: fields.Task) -> int:
    """Of a node that Umbel seeds. A job's real node has it in its config."""
    config = records.load_values(task["node_config"]) if task["partition"] is None else {}
    return int(config.get("partition-id", task["partition"] or 0))


def _turn_of(message: flower.Message, task: fields.Task) -> object:
    """What tells a message's random numbers from those of all others."""
    if task["needs_new_noise"]:
        return secrets.token_bytes()
    kind = message.metadata.message_type
    # Flower picks a node at random to make the first model. Its choice must not decide the model.
    partition = None if kind == "get_parameters" else _partition_of(task)
    seed = _seed_of(task)
    assert seed, "only some nodes are seeded"
    return partition, kind, seed[1]


class Line(Protocol):
    """Where a worker's tasks come from, and where its replies go."""

    def send(self, kind: str, fields: Any, /, *descriptors: int) -> None: ...

    def receive(self) -> fields.Received: ...


class Worker:
    def __init__(
        self,
        channel: Line,
        project: Project,
        watch: ImportWatch,
        lifetime: fields.Lifetime,
        debugging: Debugging | None = None,
    ) -> None:
        self._debugging = debugging or Debugging()
        self._programs = programs.Receiver()
        self._clock: timekeeping.DeviceClock | None = None
        self._channel = channel
        self._project = project
        self._watch = watch
        self._is_warm = lifetime == "warm"
        self._pid = os.getpid()
        # Of the error that the current message has led to.
        self._traceback = ""
        self._app: Callable[..., object] | None = None
        self._simulating: Simulating | None = None
        self._findings: fields.Globals = {}
        self._noise = FreshNoise()
        self._usage = usage.OfWorker(project.folder)
        self._tries = Tries()
        self._gpu = gpu.Gpu()
        self._gpu_use: fields.GpuUse = {}
        denials.listen()
        self._inherited = exiting.descriptors()
        self._inbox = Inbox(sys.maxsize)
        self._outbox: Outbox | None = None
        self._empty_file = memory_file()
        if self._is_warm:
            regions.keep_heap()

    def serve(self) -> None:
        try:
            exiting.unwind_on_sigterm()
            self._serve()
        except exiting.Terminated:
            try:
                open_files.flush_all()
                exiting.wind_down(self._project.folder)
            finally:
                self._tries.note_life()
                exiting.die_of_sigterm()

    def _serve(self) -> None:
        has_worked = False
        with contextlib.suppress(EOFError):
            while self._is_warm or not has_worked:
                frame = self._channel.receive()
                if frame[0] != "task":
                    break
                _, task, files = frame
                self.answer(task, *files)
                has_worked = True
                if self._is_warm:
                    gpu.free_memory()
        if has_worked:
            exiting.wind_down(self._project.folder)
            self._tries.note_life()
        with contextlib.suppress(OSError):
            holds_files = not exiting.descriptors().items() <= self._inherited.items()
            self._channel.send("exited", {"holds_files": holds_files})

    def answer(self, task: fields.Task, message_file: int, context_file: int) -> None:
        run_id, node_id = task["run"]["run_id"], task["node_id"]
        flower.identify(run_id, node_id)
        self._debugging.begin(run_id, "a ClientApp's worker")
        node = node_id if task["partition"] is None else task["partition"]
        self._debugging.where = f"the ClientApp of node {node}"
        os.environ["UMBEL_RUN_DIR"] = task["run_dir"]
        for name, value in task["app_variables"].items():
            os.environ[name] = value
        if task["working_dir"] and os.environ.get("PWD") != task["working_dir"]:
            os.chdir(task["working_dir"])
            os.environ["PWD"] = task["working_dir"]
        self._usage.begin(task["scope"])
        self._outbox = self._outbox or Outbox(task["simulation_memory"], keeps_files=self._is_warm)
        self._inbox.tidy()
        message = self._inbox.load(task["batch"], message_file)
        trial = Trial(task, task["trial"]) if task["trial"] else None
        if trial and trial.failure:
            self._gpu_use = {"failure": trial.failure}
            refusal = flower.Message(flower.Error(_CRASHED, trial.failure), reply_to=message)
            self._send(refusal, [context_file])
            os.close(context_file)
            return
        is_first = not self._app
        # A simulated node's context may hold objects of the app's classes, so the app comes first.
        reply, is_simulated = self._prepare(message, task), _is_simulated(task)
        last = PayloadReader(context_file)
        context = records.load_context(run_id, node_id, last) if last.size else None
        context = context or self._first_context(task)
        # An empty file stands for the first context, which the node then need not store.
        untouched = None if last.size else repr((context.node_config, context.run_config))
        if trial:
            if is_first:
                open_files.flush_all()
            trial.begin()
            self._gpu.listen()
        reply = reply or self._call_app(message, context, task)

        # The ServerApp may read the app's files, or take a checkpoint, as soon as it has the reply.
        if not self._is_warm:
            open_files.flush_all()
        elif self._app and self._simulating and self._is_warm and task["partition"] is not None:
            self._findings = self._simulating.end(
                task["partition"],
                message.metadata.message_type,
                self._outbox.descriptors,
                is_trial=bool(trial),
            )
        if (denied := denials.take_unnoticed()) and not reply.has_error():
            reason = f"the ClientApp has gone on without data that it asked for ({denied})"
            reply = flower.Message(flower.Error(_RAISED, reason), reply_to=message)
        # What C libraries have printed belongs to this node, and not to the worker's next one.
        LIBC.fflush(None)
        self._gpu_use = {**self._gpu.measure(), **trial.end()} if trial else {}
        if not reply.has_error():
            self._gpu_use["failure"] = self._gpu.failure(is_trial=bool(trial))
        self._tries.note_life()
        with last, contextlib.ExitStack() as stack:
            kept = None
            try:
                kept = self._dump(context, untouched, stack, is_simulated=is_simulated)
                self._send(reply, kept)
            except Exception as error:
                # A context that cannot be written stays as it was before the message.
                if not kept and last.size:
                    context = records.load_context(run_id, node_id, last)
                    kept = self._dump(context, None, stack, is_simulated=is_simulated)
                self._send(self._fail(message, _RAISED, error), kept or [context_file])

    def _dump(
        self,
        context: flower.Context,
        untouched: str | None,
        stack: contextlib.ExitStack,
        *,
        is_simulated: bool,
    ) -> list[int]:
        """The context as a file. One with secrets is followed by a copy that may go to a disk."""
        states: list[Mapping[str, records.Record]] = [context.state]
        if _SECRET_RECORD in context.state:
            states.append({key: it for key, it in context.state.items() if key != _SECRET_RECORD})
        is_touched, files = repr((context.node_config, context.run_config)) != untouched, []
        for state in states:
            if state or is_touched or (is_simulated and flower.added_attributes(context)):
                files.append(records.dump_context(context, state, is_simulated=is_simulated))
                stack.callback(os.close, files[-1])
            else:
                files.append(self._empty_file)
        return files

    def _first_context(self, task: fields.Task) -> flower.Context:
        run, node_config = task["run"], records.load_values(task["node_config"])
        run_config = self._project.run_config(records.load_values(run["overrides"]))
        state = flower.RecordDict()
        return flower.context(run["run_id"], task["node_id"], node_config, state, run_config)

    def _prepare(self, message: flower.Message, task: fields.Task) -> flower.Message | None:
        """Return an error reply, unless the app can be called."""
        try:
            self._tries.begin(task, message.metadata.message_id)
        except (NotUndone, OSError) as error:
            reason = f"the files from before the node's restart cannot be set back: {error}"
            reason = encodable(reason)
            return flower.Message(flower.Error(_CRASHED, reason), reply_to=message)
        try:
            self._app = self._app or self._load(message, task)
        except BaseException as error:
            return self._fail(message, _NOT_LOADED, error)
        return None

    def _load(self, message: flower.Message, task: fields.Task) -> Callable[..., object]:
        seed, frame = _seed_of(task), task["batch"]["messages"][0]
        if frame.get("clock") is not None:
            self._project.enter_run()
            timekeeping.install(Sources(self._project.folder))
            # Which message imports the app depends on the host, so its time must not count.
            timekeeping.keeper = timekeeping.DeviceClock(0)
        if seed and (self._is_warm or number_in(seed[0]) is not None):
            self._simulating = self._simulating or Simulating(self._project, seed[0])
        elif seed:
            # A fresh worker is seeded only here, so that the app's import has the last word.
            Seeding(seed[0], _turn_of(message, task))
        with self._simulating.importing() if self._simulating else contextlib.nullcontext():
            self._project.enter_run()
            app: Callable[..., object] = (
                self._programs.load(frame["program"])
                if "program" in frame
                else self._project.load("clientapp", flower.ClientApp)
            )
        self._watch.is_loading = False
        if self._is_warm and task["is_successor"] and not seed:
            # A seed that the app gives at import would repeat earlier noise on other data.
            renewal.renew(renewal.all_objects())
        if _is_simulated(task):
            self._channel.send("loaded", {})
        return app

    def _call_app(
        self, message: flower.Message, context: flower.Context, task: fields.Task
    ) -> flower.Message:
        """What the app has put into the context before an exception is kept."""
        asked = message.metadata.message_id
        assert self._app is not None
        try:
            frame = task["batch"]["messages"][0]
            if self._simulating and _seed_of(task):
                partition = _partition_of(task)
                self._simulating.begin(_turn_of(message, task), partition, task["node_id"])
            app = self._programs.load(frame["program"]) if "program" in frame else self._app
            if (began := frame.get("clock")) is not None:
                timekeeping.keeper = self._clock = timekeeping.DeviceClock(began)
            self._noise.switch(is_on=task["needs_new_noise"])
            reply = app(message=message, context=context)
            if not isinstance(reply, flower.Message) or reply.metadata.reply_to_message_id != asked:
                raise TypeError(
                    f"a ClientApp must return Message(..., reply_to=message): {reply!r:.80}"
                )
        except BaseException as error:
            return self._fail(message, _RAISED, error)
        return reply

    def _fail(self, message: flower.Message, code: int, error: BaseException) -> flower.Message:
        # A process that the app has forked ends as it would anywhere else.
        if os.getpid() != self._pid or isinstance(error, exiting.Terminated):
            raise error
        lines = traceback.format_exception(type(error), error, error.__traceback__)
        self._traceback = encodable("".join(lines))
        with contextlib.suppress(OSError, ValueError):
            print(self._traceback, end="", file=sys.stderr)
        return _error_reply(message, code, error)

    def _send(self, reply: flower.Message, contexts: list[int]) -> None:
        assert self._outbox is not None
        batch = records.dump_batch([reply], payload := PayloadWriter())
        if self._clock:
            batch["messages"][0]["clock"], self._clock = self._clock.slept, None
        file = self._outbox.put(payload)
        try:
            frame: fields.Reply = {
                "batch": batch,
                "imports": self._watch.take(),
                "traceback": self._traceback,
                "uses": self._usage.take(),
                "globals": self._findings,
                "gpu": self._gpu_use,
            }
            self._channel.send("reply", frame, file, *contexts)
        finally:
            os.close(file)
        self._traceback = ""
