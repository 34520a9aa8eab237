"""The servers: Umbel on its default SQLite store or on Postgres, and stock in memory."""

import json
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from bench import postgres
from bench.layout import NEW, UMBEL, Release
from bench.workspace import Workspace


class Server(ABC):
    """Ready for calls once made. `prefix` goes before its command."""

    database_pid: int | None = None

    def __init__(
        self,
        workspace: Workspace,
        release: Release,
        *flags: str,
        isolation: str = "process",
        host: str = "127.0.0.1",
        prefix: Sequence[str] = (),
    ) -> None:
        self.workspace = workspace
        self.release = release
        if release.name == NEW.name:
            port = workspace.reserve_port()
            self.fleet = self.control = self.runtime = f"{host}:{port}"
            flags += ("--host", host, "--port", str(port))
            flags += ("--disable-runtime-dependency-installation",)
        else:
            self.fleet, self.control, self.runtime = (
                f"{host}:{workspace.reserve_port()}" for _ in range(3)
            )
            flags += ("--fleet-api-address", self.fleet, "--control-api-address", self.control)
            flags += ("--serverappio-api-address", self.runtime)
        self._command = [*prefix, *self._program(), "--insecure", "--isolation", isolation, *flags]
        self.start()

    def start(self) -> None:
        started = time.monotonic()
        self.process = self.workspace.start("server", self._command, self.release)
        self.process.wait_for(self._is_ready, "being ready", pause=0.001)
        self.seconds_to_ready = time.monotonic() - started

    @abstractmethod
    def _program(self) -> list[str]: ...

    @abstractmethod
    def _is_ready(self) -> bool: ...


class Umbel(Server):
    def _program(self) -> list[str]:
        return [str(UMBEL), "serve", "--dir", str(self.workspace.path / "state")]

    def _is_ready(self) -> bool:
        file = self.workspace.path / "state" / "server.json"
        return file.exists() and json.loads(file.read_text())["pid"] == self.process.popen.pid


class UmbelOnPostgres(Umbel):
    def _program(self) -> list[str]:
        self.database_pid = postgres.pid()
        return [*super()._program(), "--database", postgres.new_database()]


class Stock(Server):
    def _program(self) -> list[str]:
        return ["flower-superlink"]

    def _is_ready(self) -> bool:
        return all(map(_is_listening, {self.fleet, self.control, self.runtime}))


def _is_listening(address: str) -> bool:
    host, port = address.rsplit(":", 1)
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0
