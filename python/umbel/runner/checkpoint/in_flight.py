"""What a simulation with devices needs to go on exactly, if its app saves its own state.

The clock and the messages on their way belong to one moment, and the app's folder may have moved on
since. So the checkpoint has a copy of that folder as well.
"""

from __future__ import annotations

import pickle
import shutil
from pathlib import Path
from typing import Any

from ..channel.grid import RunnerGrid
from ..record.costs import Costs, Saved
from .checkpoints import Checkpoint, Content, Folder


def content(app_folder: Path, grid: RunnerGrid, costs: Costs | None) -> Content | None:
    """`None` if the app has saved before it had dealt with all the replies that it has."""
    paths = sorted(app_folder.rglob("*"))
    files = {str(it.relative_to(app_folder)): it.is_file() and it.read_bytes() for it in paths}
    if any(each.encode() in (it or b"") for it in files.values() for each in grid.last_pulled):
        return None
    state = pickle.dumps((files, grid.unanswered_pushes(), costs and costs.save()))
    return Content(len(state), lambda file: file.write(state), {})


def clear(app_folder: Path) -> None:
    for path in app_folder.iterdir():
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def restore(folder: Folder, checkpoint: Checkpoint) -> tuple[dict[str, Any], Saved | None]:
    """Returns the messages to send again, and the costs so far."""
    with folder.content_of(checkpoint) as (state, _):
        files, pushes, costs = pickle.load(state)
    clear(folder.app)
    for name, data in files.items():
        (folder.app / name).mkdir() if data is False else (folder.app / name).write_bytes(data)
    return dict(pushes), costs
