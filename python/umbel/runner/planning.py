"""Finds the checkpoint that an attempt goes on from, before its app is loaded.

So an attempt that has to start over never sees the last one's files.
"""

from __future__ import annotations

from .attempt import Attempt
from .checkpoints import Checkpoint


def prepare(attempt: Attempt, earlier_obstacle: str | None) -> None:
    """For every attempt but the first."""
    try:
        _prepare(attempt, earlier_obstacle)
    except Exception as error:
        # The app is not to blame, so the checkpoints stay for another attempt.
        attempt.tell(loss=f"cannot resume: {error}".encode(errors="replace").decode())
        raise


def _prepare(attempt: Attempt, earlier_obstacle: str | None) -> None:
    causes = [f"the checkpoint {name} is damaged" for name in attempt.folder.find()]
    kept = attempt.folder.kept
    of_loops = [each for each in kept if each.training]
    attempt.plan = _newest_plan(attempt, of_loops, causes)
    of_app = [each for each in kept if not each.training and not attempt.files.damaged(each.files)]
    of_app = of_app[-1:] if attempt.app_files else []
    usable = of_loops[: of_loops.index(attempt.plan[-1]) + 1] if attempt.plan else []
    attempt.folder.keep_only(of_app + usable)
    for checkpoint in of_app + usable[-1:]:
        attempt.first_run = checkpoint.first_run
        attempt.files.restore(checkpoint.files)

    cause = "; ".join(dict.fromkeys(causes))
    if attempt.plan:
        attempt.recorder.skip_own_file()
        if cause:
            attempt.say_once("fallback", f"going back to an earlier checkpoint, because {cause}")
    elif attempt.app_files:
        attempt.say_once("own", "UMBEL_CHECKPOINT_DIR has what the last attempt saved there")
        if any(checkpoint.versions for checkpoint in of_app):
            attempt.tell(warning="it resumed by its own code, and its nodes' state began empty")
    else:
        cause = cause or earlier_obstacle or "the last attempt left no checkpoint"
        attempt.tell(started_over=cause.encode(errors="replace").decode())


def _newest_plan(attempt: Attempt, kept: list[Checkpoint], causes: list[str]) -> list[Checkpoint]:
    """A checkpoint for each training. `causes` gains the reasons against newer ones."""
    faults: dict[str, str | None] = {}
    for last in reversed(kept):
        plan = [*(each for each in kept if each.is_final and each.training < last.training), last]
        cause = "an earlier training's checkpoint is lost" if len(plan) != last.training else None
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
    if (nodes := attempt.grid.get_node_ids()) != checkpoint.nodes:
        return f"the {len(nodes)} nodes are not the {len(checkpoint.nodes)} of the checkpoint"
    if name := attempt.files.damaged(checkpoint.files):
        return f"the checkpoint's copy of {name} is damaged"
    notes = {int(node): attempt.nodes.probe_for(it) for node, it in checkpoint.versions.items()}
    attempt.recorder.count_messages(len(notes))
    for node, note, error in attempt.grid.probe(notes, checkpoint.round):
        # That says nothing against the checkpoint.
        if error:
            raise ConnectionError(error)
        if note["trouble"]:
            return f"{attempt.name_of(node)} {note['trouble']}"
        if note["is_warm"]:
            attempt.say_once("warm", "warm workers begin anew, without globals and generators")
    return None
