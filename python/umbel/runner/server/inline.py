"""`--debug`: the ServerApp's own process answers the messages, whenever it waits for replies.

To give the numbers that workers give, the ClientApp has an import of the app's modules to itself,
and the ServerApp gets its generators back afterwards.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from ..app import timekeeping
from ..app.debugging import Debugging
from ..app.project import Project
from ..app.sources import Sources
from ..channel import fields
from ..channel.calls import Server
from ..channel.frames import PayloadReader, file_with
from ..checkpoint.objects import process_state
from ..client.preloading import ImportWatch
from ..client.worker import Worker
from ..compat import flower
from ..compat.wrapping import Method, wrap

_UNDOING = fields.Undoing(writes=None, tries=None, left_out=[], replaced="", process=0)


class Inline:
    """To its worker, it is the channel to a host."""

    def __init__(
        self, server: Server, begun: fields.Begun, project: Project, debugging: Debugging
    ) -> None:
        self._server, self._run, self._project = server, begun["run"], project
        self._debugging, self._sources = debugging, Sources(project.folder)
        self._outputs = Path(os.environ["UMBEL_RUN_DIR"])
        self._lock = threading.RLock()
        self._task = fields.InlineTask(seq=0, partition=0, batch={"contents": [], "messages": []})
        self._began = 0.0
        self._modules_seen, self._keeps_folders = 0, False
        assert begun["simulation"]
        self.begin_simulation(begun["simulation"])
        wrap(Server, "collect", self._collect)

    def begin_simulation(self, simulation: fields.Simulation) -> None:
        self._simulation = simulation
        self._contexts: dict[int, bytes] = {}
        # A worker has none of the script's own variables.
        self._modules: dict[str, Any] = {"__main__": types.ModuleType("__main__")}
        self._torch: dict[str, Any] = {"gradients": True}
        if "OMP_NUM_THREADS" not in os.environ:
            self._torch["threads"] = simulation["threads"]
        self._worker: Worker | None = None

    def _collect(self, method: Method, /, *args: Any) -> Any:
        with self._lock, contextlib.ExitStack() as stack:
            has_entered = False
            while tasks := list(self._server.tasks()):
                if not has_entered:
                    has_entered = stack.enter_context(self._as_client())
                for task, payload in tasks:
                    self._answer(task, payload)
        return method(*args)

    def _swap(self) -> None:
        """Exchanges the ServerApp's modules and PyTorch's settings with the ClientApp's."""
        own = {**self._sources.own_modules(), "__main__": sys.modules["__main__"]}
        for name in own:
            del sys.modules[name]
        sys.modules.update(self._modules)
        self._modules = own
        if torch := sys.modules.get("torch"):
            now, wanted = process_state.settings(), {"dtype": torch.float32, **self._torch}
            process_state.Changes(wanted, {}).apply()
            self._torch = {name: now[name] for name in wanted}

    @contextlib.contextmanager
    def _as_client(self) -> Iterator[bool]:
        states = process_state.generators()
        keeper, where = timekeeping.keeper, self._debugging.where
        self._swap()
        try:
            yield True
        finally:
            self._swap()
            process_state.set_generators(states)
            timekeeping.keeper, self._debugging.where = keeper, where
            os.environ["UMBEL_RUN_DIR"] = str(self._outputs)
            flower.identify(self._run["run_id"], flower.SERVER_NODE_ID)

    def _answer(self, task: fields.InlineTask, payload: int) -> None:
        watch = ImportWatch(lambda _: False)
        self._worker = self._worker or Worker(self, self._project, watch, "warm", self._debugging)
        partition, simulation = task["partition"], self._simulation
        (folder := self._outputs / "nodes" / str(partition)).mkdir(parents=True, exist_ok=True)
        numbers = {"partition-id": partition, "num-partitions": simulation["nodes"]}
        whole = fields.Task(
            run=self._run,
            node_id=simulation["first_id"] + partition,
            partition=partition,
            simulation_memory=simulation["memory"],
            node_config=[(key, {"int": number}) for key, number in numbers.items()],
            working_dir=None,
            run_dir=str(folder),
            scope=None,
            app_variables={},
            batch=task["batch"],
            is_successor=False,
            needs_new_noise=False,
            undoing=_UNDOING,
            trial=None,
        )
        self._task, self._began = task, time.perf_counter()
        self._worker.answer(whole, payload, file_with(self._contexts.get(partition, b"")))
        # An app that has kept the path may write there later.
        if self._modules_seen != len(sys.modules):
            self._modules_seen = len(sys.modules)
            self._keeps_folders = self._sources.mention("UMBEL_RUN_DIR")
        with contextlib.suppress(OSError):
            if not self._keeps_folders:
                folder.rmdir()
                folder.parent.rmdir()

    def send(self, kind: str, frame: fields.Reply, /, *descriptors: int) -> None:
        if kind == "reply":
            with PayloadReader(os.dup(descriptors[1])) as context:
                self._contexts[self._task["partition"]] = context.read((0, context.size))
            seconds, seq = time.perf_counter() - self._began, self._task["seq"]
            reply = fields.InlineReply(seq=seq, seconds=seconds, batch=frame["batch"])
            self._server.call("pool", {"reply": reply}, descriptors[0])

    def receive(self) -> NoReturn:
        raise EOFError
