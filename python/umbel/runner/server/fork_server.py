"""Forks a campaign's ServerApps from a process that has imported their libraries.

A ServerApp must be its shim's child. So this forks twice, and the process in the middle becomes
the shim. `crates/runner/src/attend/forked.rs` is the other side.
"""

from __future__ import annotations

import contextlib
import gc
import os
import resource
import signal
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from ..channel import fields
from ..channel.frames import Channel, PayloadReader
from ..client.generators import Generators

# The ServerApp's own imports come after this, so that their generators are watched.
with (_generators := Generators()).watching():
    from ..client.forking import ForkServer, Leaving
    from . import server_app

_FORKED = b"UMBEL_FORKED_APP"


def _words(descriptor: int) -> list[bytes]:
    with PayloadReader(descriptor) as file:
        return file.read((0, file.size)).split(b"\0")


def _variables(words: list[bytes]) -> dict[bytes, bytes]:
    return {name: it for name, _, it in (each.partition(b"=") for each in words if each)}


class _Starter(ForkServer):
    def answer(self, frame: fields.Received) -> fields.ForkServerAnswer:
        if frame[0] != "start":
            return super().answer(frame)
        exits, words_file, variables_file = frame[2]
        (folder, working_dir, *command), variables = (
            _words(words_file),
            _variables(_words(variables_file)),
        )
        gc.freeze()
        if (pid := os.fork()) == 0:
            os.close(exits)
            self._become_shim(Path(os.fsdecode(folder)), working_dir, command, variables)
        self.watch(pid, exits, is_own=False)
        return "forked", fields.Forked(pid=pid)

    def _become_shim(
        self, folder: Path, working_dir: bytes, command: list[bytes], variables: dict[bytes, bytes]
    ) -> NoReturn:
        try:
            self.part_from_server()
            os.chdir(working_dir)
            of_shim, of_app = Channel.pair()
            if (app := os.fork()) == 0:
                of_shim.close()
                self._become_app(of_app)
                raise Leaving(lambda: server_app.main(folder))
            os.dup2(of_shim.socket.fileno(), 0)
            # Python ignores this signal, and a program that it starts would too.
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            os.execve(command[0], command[1:], {**variables, _FORKED: b"%d" % app})
        except Exception:
            traceback.print_exc()
        os._exit(1)

    def _become_app(self, shim: Channel) -> None:
        """Waits until the shim gives it all that a new process would inherit."""
        os.setpgid(0, 0)
        with contextlib.closing(shim):
            _, _, (calls, output, variables) = shim.receive()
        for descriptor, standard in ((calls, 0), (output, 1), (output, 2)):
            os.dup2(descriptor, standard)
        os.close(calls)
        os.close(output)
        limit = resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, limit)
        first = _variables(Path("/proc/self/environ").read_bytes().split(b"\0"))
        set_by_libraries = dict(os.environb.items() - first.items())
        os.environb.clear()
        os.environb.update({**_variables(_words(variables)), **set_by_libraries})
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.path_importer_cache.clear()


def main(_folder: Path) -> None:
    _Starter(Channel.from_input(), _generators).serve()
