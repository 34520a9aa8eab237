"""What a warm worker does around the messages of simulated nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import PurePath

from ..app.imports import ImportHook
from ..app.project import Project
from ..app.sources import Sources
from ..channel import fields
from . import exiting, fills
from .globals import Globals, Origin, names_a_node
from .seeding import Seeding

_PLAIN = (bool, bytes, float, int, str, type(None), PurePath)


def _is_plain(key: object) -> bool:
    """Whether it has the same text in every process."""
    if isinstance(key, dict):
        return _is_plain(tuple(key.values()))
    return all(map(_is_plain, key)) if isinstance(key, tuple) else isinstance(key, _PLAIN)


class Simulating:
    def __init__(self, project: Project, seed: str) -> None:
        """Comes right before the app's import."""
        project.enter_run()
        self._sources = Sources(project.folder)
        self._globals = Globals(self._sources, is_stateless=project.is_stateless)
        self._seeding = Seeding(seed)
        self._files = exiting.KeptFiles()
        # The ways in which an app may name the node of the current message.
        self._node: set[object] = set()
        self._filled: set[str] = set()
        # The fills that have run on this worker, whatever their keys.
        self._sites: set[str] = set()
        self._late_imports = 0
        fills.install(self._sources.is_own_file, self._around_fill)

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        with self._globals.importing():
            yield
        self._seeding.adopt(self._globals.new_generators())
        ImportHook(lambda _, file: self._sources.is_own_file(file), around=self._importing_late)

    @contextlib.contextmanager
    def _importing_late(self, module: str) -> Iterator[None]:
        with self._seeding.apart(module, may_seed=True), self._globals.importing():
            self._late_imports += 1
            try:
                yield
            finally:
                self._late_imports -= 1
            self._seeding.add(self._globals.new_generators())

    @contextlib.contextmanager
    def _around_fill(self, fill: fills.Fill) -> Iterator[fills.Fill]:
        # Finding out which variables a fill changes takes time, so that is done once for each.
        # It is not done during an import, whose new variables would pass for changed ones.
        is_due = self._node and fill.site not in self._sites and not self._late_imports
        self._sites.add(fill.site)
        with self._globals.filling() if is_due else contextlib.nullcontext(), self._filling(fill):
            yield fill

    @contextlib.contextmanager
    def _filling(self, fill: fills.Fill) -> Iterator[fills.Fill]:
        site = f"{fill.site} {fill.key!r}" if _is_plain(fill.key) else ""
        parts = [it for key in fill.key for it in (key if isinstance(key, tuple) else [key])]
        # A node's own entry follows from the seed that the app has given for its message.
        is_own = names_a_node(parts, self._node)
        is_seeded = is_own and self._seeding.is_seeded_by_app()
        # Code that runs again and again fills no cache, and must not repeat its numbers.
        is_repeated = site in self._filled and not fill.is_function
        self._filled.add(site)
        origin = Origin(site if is_own and not is_repeated else "")
        if self._node and site and not (is_seeded or is_repeated):
            with self._seeding.apart(site, may_seed=not fill.key):
                yield fill
        elif is_own:
            has_drawn = self._seeding.watch()
            yield fill
            origin = origin._replace(has_drawn=has_drawn())
        else:
            yield fill
        if fill.is_function and fill.key:
            self._globals.note_made(fill.result, origin)
        elif isinstance(fill.entries, dict):
            self._globals.note_made(fill.entries.get(fill.key[0]), origin)

    def begin(self, turn: object, partition: int, node_id: int) -> None:
        self._node = {partition, node_id, str(partition), str(node_id)}
        self._seeding.begin(turn)

    def end(
        self, partition: int, kind: str, own_descriptors: int, *, is_trial: bool
    ) -> fields.Globals:
        """The ServerApp may take a checkpoint of the app's files as soon as it has the reply."""
        self._files.flush(own_descriptors)
        is_seeded = self._seeding.is_seeded_by_app()
        return self._globals.after_message(
            partition, self._node, kind, is_seeded=is_seeded, is_trial=is_trial
        )
