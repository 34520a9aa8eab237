"""Forks the workers of a node, and tells how each has ended.

This process imports flwr and libraries, and never the app's own modules. So a worker starts in
milliseconds, and yet runs all of the app's code as a new process would.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import select
import signal
import sys
import traceback
from pathlib import Path
from typing import NamedTuple, NoReturn

from ..app import platforms
from ..app.project import Project
from ..channel import fields
from ..channel.frames import Channel
from ..compat.shortcuts import arrays, records
from ..files import usage
from . import exiting
from .generators import Generators
from .preloading import Preloader, Spoilt
from .worker import Worker


def _environment_stamp() -> list[int]:
    """Installing or removing a package changes the time of a folder on the path."""
    folders = [Path(entry) for entry in sys.path if entry.endswith("-packages")]
    return [folder.stat().st_mtime_ns for folder in folders if folder.exists()]


class Leaving(BaseException):
    """Takes a child out of the fork server's loop. It has the function to go on with."""


class _Opened(NamedTuple):
    project: Project
    preloader: Preloader


class ForkServer:
    def __init__(self, channel: Channel, generators: Generators) -> None:
        arrays.install()
        records.install()
        self._generators = generators
        self._channel = channel
        self._opened: _Opened | None = None
        self._stamp = _environment_stamp()
        # For each child, the channel on which its exit is told.
        self._exits: dict[int, Channel] = {}
        self._workers: set[int] = set()
        self._woken, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        # A worker that gets this has been killed from outside, and has not raised an exception.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def serve(self) -> None:
        """Ends when Umbel has, however that happened, and takes the workers along."""
        try:
            while True:
                self._serve_once()
        except Leaving as leaving:
            (go_on,) = leaving.args
        except BaseException as error:
            try:
                if not isinstance(error, (EOFError, BrokenPipeError)):
                    traceback.print_exc()
            finally:
                for pid in self._workers:
                    _kill_group(pid)
                os._exit(0)
        go_on()

    def _serve_once(self) -> None:
        ready, _, _ = select.select([self._channel.socket.fileno(), self._woken], [], [])
        if self._woken in ready:
            os.read(self._woken, 1 << 16)
            self._reap()
        if self._channel.socket.fileno() in ready:
            frame = self._channel.receive()
            try:
                answer = self.answer(frame)
            except Exception as error:
                traceback.print_exc()
                answer = "failed", f"{type(error).__name__}: {error}"
            self._channel.send(*answer)

    def answer(self, frame: fields.Received) -> fields.ForkServerAnswer:
        if frame[0] == "open":
            return self._open(frame[1])
        if frame[0] == "fork":
            return "forked", fields.Forked(pid=self._fork(frame[1]["lifetime"], *frame[2]))
        assert frame[0] == "preload"
        assert self._opened is not None
        (project, preloader), component = self._opened, frame[1]["first_of"]
        first = project.first_imports(component) if component else []
        try:
            obstacle = preloader.preload([*((it, {}, True) for it in first), *frame[1]["imports"]])
        except Spoilt as spoilt:
            return "preloaded", fields.Preloaded(
                obstacle=str(spoilt), first_left=None, is_spoilt=True
            )
        cause, first_left = obstacle or (None, None)
        return "preloaded", fields.Preloaded(obstacle=cause, first_left=first_left, is_spoilt=False)

    def _open(self, request: fields.Open) -> fields.ForkServerAnswer:
        if _environment_stamp() != self._stamp:
            return "stale", fields.Nothing()
        if not self._opened:
            project = Project(**request["project"])
            preloader = Preloader(project, self._generators, is_on=request["preloads"])
            self._opened = _Opened(project, preloader)
            self._stamp = _environment_stamp()
            if request["wants_platform"]:
                usage.prepare_workers()
        platform = platforms.describe() if request["wants_platform"] else None
        return "ready", fields.Ready(platform=platform)

    def _fork(
        self, lifetime: fields.Lifetime, channel: int, exits: int, last_traceback: int, *output: int
    ) -> int:
        # Each worker's collector would otherwise write to every object, and so copy every page.
        gc.freeze()
        pid = os.fork()
        if pid == 0:
            os.close(exits)
            for pipe in output:
                os.dup2(pipe, 1)
                os.dup2(pipe, 2)
                os.close(pipe)
            self._become_worker(lifetime, channel, last_traceback)
        # Both sides set the group, so that it exists whichever runs first.
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        self.watch(pid, exits, is_own=True)
        for given_away in (channel, last_traceback, *output):
            os.close(given_away)
        return pid

    def _become_worker(
        self, lifetime: fields.Lifetime, channel: int, last_traceback: int
    ) -> NoReturn:
        status = 1
        try:
            self.part_from_server()
            faulthandler.enable(last_traceback, all_threads=False)
            assert self._opened is not None
            project, preloader = self._opened
            Worker(Channel(channel), project, preloader.watch(), lifetime).serve()
            status = 0
        except SystemExit as ending:
            status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def watch(self, pid: int, exits: int, *, is_own: bool) -> None:
        """A child that is this process's own ends with it, and takes its group along."""
        self._exits[pid] = Channel(exits)
        if is_own:
            self._workers.add(pid)

    def part_from_server(self) -> None:
        """In a child."""
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for inherited in (self._channel, *self._exits.values()):
            inherited.close()
        os.close(self._woken)
        os.close(self._wake)
        self._generators.reseed()
        exiting.disown_finalizers()

    def _reap(self) -> None:
        for pid in list(self._exits):
            # Until the worker is reaped, no other process can have the id of its group.
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if pid in self._workers:
                    self._workers.remove(pid)
                    _kill_group(pid)
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                with (
                    contextlib.closing(self._exits.pop(pid)) as exits,
                    contextlib.suppress(OSError),
                ):
                    exits.send("Status" if code >= 0 else "Signal", abs(code))


def _kill_group(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
