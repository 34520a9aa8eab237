"""Finds the checkpoint that an attempt goes on from, before its app is loaded.

No checkpoint is deleted here. An attempt that finds checkpoints and cannot use any refuses to
go on, so that a later one can once the cause is gone.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ..channel import fields
from ..channel.frames import encodable
from ..files import undo
from . import in_flight
from .attempt import Attempt
from .checkpoints import Checkpoint, File, module_hash
from .files import later_names
from .objects.kind import UnsavableError

_STATES_LOST = "its nodes keep state, which is not in what the app has saved"


def prepare(attempt: Attempt, given: fields.Attempt) -> None:
    """For every attempt but the first."""
    try:
        if given["starts_over"]:
            # The folder has been emptied. A bucket or an executor's server must learn of that.
            attempt.server.call("keep", {})
            _take_back_writes(attempt, None)
            attempt.watch_writes()
        else:
            _prepare(attempt, given["earlier_obstacle"])
    except Exception as error:
        # The app is not to blame, so the checkpoints stay for another attempt.
        attempt.tell(loss=encodable(f"cannot resume: {error}"))
        raise


def _prepare(attempt: Attempt, earlier_obstacle: str | None) -> None:
    folder = attempt.folder
    causes = [f"the checkpoint {name} is damaged" for name in folder.find()]
    resumable = folder.resumable()
    attempt.plan = _newest_plan(attempt, [each for each in resumable if _has_work(each)], causes)
    of_app = [each for each in folder.kept if not each.training and attempt.app_files][-1:]
    if of_app and (name := attempt.files.damaged(of_app[0].files)):
        causes.append(f"the checkpoint's copy of {name} is damaged")
        of_app = []
    cause = "; ".join(dict.fromkeys(causes))
    if cause and not attempt.plan:
        attempt.refuse(cause)
    clock, pushes, costs = attempt.grid.clock, dict[str, Any](), None
    if clock and not attempt.plan and attempt.app_files:
        if of_app and of_app[0].clock and not of_app[0].versions:
            pushes, costs = in_flight.restore(folder, of_app[0])
            clock.restore(of_app[0].clock)
        else:
            # Nothing says at what time the app has saved that, or what its nodes held then.
            has_states = of_app and of_app[0].versions
            earlier_obstacle = _STATES_LOST if has_states else earlier_obstacle
            in_flight.clear(folder.app)
            of_app = []
        attempt.note_app_files()
    if not attempt.plan and of_app and of_app[0].nodes:
        _gather_nodes(attempt, of_app[0])

    # The others stay on the disk until this attempt has taken a checkpoint of its own.
    last = attempt.plan[-1:]
    usable = [each for each in folder.kept if each.training and last and each.name <= last[0].name]
    folder.kept = of_app + usable
    # An app that saves its own state goes on with the files that it has left.
    if last or not attempt.app_files:
        _take_back_writes(attempt, last[0].files if last else {})
    attempt.watch_writes()
    for checkpoint in of_app + last:
        attempt.first_run = checkpoint.first_run
    for checkpoint in of_app:
        attempt.files.restore(checkpoint, spares_real_files=not last)

    if attempt.plan:
        attempt.recorder.skip_own_file()
        if cause:
            attempt.say_once("fallback", f"going back to an earlier checkpoint, because {cause}")
    elif attempt.app_files:
        attempt.tell(resumes_by_itself=True)
        attempt.restore_seeds(of_app[0] if of_app else None)
        if pushes and of_app[0].clock:
            attempt.grid.send_again(pushes, of_app[0].clock["sent"])
        if costs and attempt.recorder.costs:
            attempt.recorder.costs.restore(costs)
        if any(checkpoint.versions for checkpoint in of_app):
            attempt.tell(warning="it resumed by its own code, and its nodes' state began empty")
    elif resumable:
        attempt.tell(started_over="the last attempt got only errors from its nodes")
    else:
        attempt.tell(started_over=earlier_obstacle or "the last attempt left no checkpoint")


def _take_back_writes(attempt: Attempt, files: dict[str, File] | None) -> None:
    """Make the user's real files what they were before the run. With `None` for the checkpoint's
    files, what others have changed is left as it is, and is no reason to refuse."""
    writes, wanted = attempt.files.writes, attempt.files.among_real_files(files or {})
    changed = writes.changed_by_others(wanted)
    try:
        if files is not None:
            writes.require_restorable(wanted, changed)
    except UnsavableError as error:
        attempt.refuse(str(error))

    def keep(path: Path) -> None:
        """Nothing shows whether a person wrote to the file while the run went on."""
        if not (path.is_file() and (attempt.folder.files / undo.hash_of(path)).exists()):
            base = writes.users if writes.users and writes.users in path.parents else "/"
            undo.set_aside(path, attempt.replaced / path.relative_to(base))

    attempt.files.spared = set(changed)
    later_names.hide(writes.records(writes.users).values())
    writes.take_back(attempt.grid.run.run_id, wanted, attempt.files.spared, keep)
    if attempt.replaced.exists():
        text = "some of the run's files are set back, and their later contents are kept in"
        attempt.say_once("replaced", f"{text} {attempt.replaced}")
    if files and changed:
        names = ", ".join(path.name for path in changed[:3])
        attempt.warn(f"it was resumed without restoring {names}, which others have changed too")


def _has_work(checkpoint: Checkpoint) -> bool:
    """Going on after rounds in which every client failed would skip those rounds."""
    losses = json.loads(checkpoint.losses or "{}")
    return bool(losses.get("has_usable_reply") or not losses.get("error_replies"))


def _gather_nodes(attempt: Attempt, checkpoint: Checkpoint) -> None:
    """A node that is away may come back, so that is no reason to try an older checkpoint."""
    if attempt.is_script:
        return
    gathered = attempt.server.call("gather", checkpoint.nodes)
    if gathered["lack"]:
        attempt.refuse(gathered["lack"])
    attempt.has_other_nodes = gathered["has_other_nodes"]


def _newest_plan(attempt: Attempt, kept: list[Checkpoint], causes: list[str]) -> list[Checkpoint]:
    """A checkpoint for each training. `causes` gains the reasons against newer ones."""
    faults: dict[str, str | None] = {}
    for last in reversed(kept):
        plan = [*(each for each in kept if each.is_final and each.training < last.training), last]
        cause = "an earlier training's checkpoint is lost" if len(plan) != last.training else None
        if not cause:
            _gather_nodes(attempt, last)
        for each in plan:
            if not cause and each.name not in faults:
                faults[each.name] = _fault_of(attempt, each)
            cause = cause or faults[each.name]
        if not cause:
            return plan
        causes.append(cause)
    return []


def _fault_of(attempt: Attempt, checkpoint: Checkpoint) -> str | None:
    """Why the run cannot go on from it."""
    if checkpoint.software != attempt.software:
        return f"the checkpoint is of {checkpoint.software}, and this is {attempt.software}"
    if changed := [it for it, own in checkpoint.modules.items() if module_hash(it) != own]:
        return f"{changed[0]} has been edited since the checkpoint"
    if name := attempt.files.damaged(checkpoint.files):
        return f"the checkpoint's copy of {name} is damaged"
    nodes = checkpoint.nodes if attempt.is_script else attempt.grid.all_nodes().ids
    versions = {node: checkpoint.versions.get(str(node)) for node in nodes}
    notes = {node: attempt.nodes.probe_for(it) for node, it in versions.items() if it}
    if attempt.is_script:
        # It has no workers yet, and any will do for this. An empty state cannot be lost.
        notes = {node: note for node, note in notes.items() if "-" in note["version"]}
        if notes:
            limits = {"most_cpus": 1, "most_gpus": None, "visible_gpus": None}
            wish: Any = {"nodes": len(nodes), "cpus": 1, "gpus": 0, **limits}
            attempt.server.call("pool", {"simulate": wish})
    attempt.recorder.count_messages(len(notes))
    for node, note, error in attempt.grid.probe(notes, checkpoint.round):
        # That says nothing against the checkpoint.
        if error or not note:
            raise ConnectionError(error)
        if note["trouble"]:
            return f"{attempt.name_of(node)} {note['trouble']}"
        if note["is_warm"]:
            attempt.say_once("warm", "warm workers begin anew, without globals and generators")
    return None
