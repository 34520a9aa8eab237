"""A ServerApp's calls to Umbel. `crates/runner/src/exchange` is the other side."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable, Iterator
from typing import Any, Literal, overload

from . import fields
from .frames import Channel


class RunOver(BaseException):
    """The run has ended on the server. An app's `except Exception` must not keep it going."""


class Server:
    """Makes calls to the server, from any number of threads."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._open: set[Channel] = set()
        self._is_closed = False

    @overload
    def call(self, kind: Literal["begin"], request: fields.Nothing) -> fields.Begun: ...
    @overload
    def call(self, kind: Literal["nodes"], request: fields.Nothing) -> fields.Nodes: ...
    @overload
    def call(
        self, kind: Literal["node_facts"], request: fields.Nothing
    ) -> list[fields.NodeFacts]: ...
    @overload
    def call(self, kind: Literal["send"], request: fields.Batch, *files: int) -> fields.Sent: ...
    @overload
    def call(self, kind: Literal["finish"], request: fields.Finish) -> fields.Nothing: ...
    @overload
    def call(self, kind: Literal["tell"], request: fields.News) -> fields.Nothing: ...
    @overload
    def call(self, kind: Literal["gather"], request: list[int]) -> fields.Gathered: ...
    @overload
    def call(self, kind: Literal["assess"], request: fields.Nothing) -> fields.Assessment: ...
    @overload
    def call(self, kind: Literal["keep"], request: fields.Nothing) -> fields.Nothing: ...
    @overload
    def call(self, kind: Literal["pool"], request: fields.PoolRequest, *files: int) -> Any: ...
    def call(self, kind: str, request: object, *files: int) -> object:
        ((_, answer, _),) = self._answers(kind, request, *files)
        return answer

    def collect(
        self, request: fields.Collect, on_end: Callable[[fields.Waited], object] = lambda _: None
    ) -> Iterator[list[tuple[fields.Batch, int]]]:
        """Yield the replies that have come together, each with the descriptor of its payload.

        In simulated time, `on_end` then learns how the wait has ended.
        """
        for kind, answer, files in self._answers("collect", request):
            if kind == "waited":
                on_end(answer)
            elif len(answer) != len(files):
                raise RuntimeError("the ServerApp has too many files open to take its replies")
            else:
                yield list(zip(answer, files))

    def tasks(self) -> Iterator[tuple[fields.InlineTask, int]]:
        """The messages that wait for this process to answer them, each with its payload."""
        answers = self._answers("pool", {"take": {}})
        return ((task, files[0]) for kind, task, files in answers if kind == "task")

    def _answers(
        self, kind: str, request: object, *files: int
    ) -> Iterator[tuple[str, Any, list[int]]]:
        """Yield each answer's kind, fields and files. Only replies and tasks have more behind."""
        own, other = Channel.pair()
        with contextlib.closing(own) as answers:
            self._open.add(answers)
            try:
                with other.socket:
                    if self._is_closed:
                        raise RunOver("the ServerApp was told to end")
                    self._channel.send(kind, request, other.socket.fileno(), *files)
                while True:
                    kind, answer, received = answers.receive()
                    if kind in ("over", "failed"):
                        raise RunOver(answer) if kind == "over" else RuntimeError(answer)
                    yield kind, answer, received
                    if kind not in ("replies", "task"):
                        return
            finally:
                self._open.discard(answers)

    def hang_up(self) -> None:
        """End every call, so that no thread of the app waits on."""
        self._is_closed = True
        for answers in list(self._open):
            with contextlib.suppress(OSError):
                answers.socket.shutdown(socket.SHUT_RDWR)
