"""The start of a fork server. `crates/runner/src/workers/fork_server.rs` is the other side."""

import traceback
from pathlib import Path

from ..channel.frames import Channel


def main(_folder: Path) -> None:
    channel = Channel.from_input()
    try:
        from .generators import Generators

        generators = Generators()
        with generators.watching():
            from .forking import ForkServer
    except Exception as error:
        # This becomes the error reply to the first message, so that the run's owner sees it.
        traceback.print_exc()
        channel.receive()
        channel.send("failed", f"flwr cannot be imported: {type(error).__name__}: {error}")
    else:
        ForkServer(channel, generators).serve()
