"""A campaign becomes a project in Weights & Biases, online or offline."""

from __future__ import annotations

import glob
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import wandb

from .runs import Run, is_marked, mark

# The last thing that an export writes to a run's summary.
_WHOLE = "umbel.exported"


def _stem(run_id: str) -> str:
    """The start of a copy's id. An app that calls W&B itself has the id `umbel-RUN`."""
    return f"umbel-export-{run_id}"


class Exporter:
    def __init__(self, campaign: str, to: str | None) -> None:
        if to:
            Path(to).mkdir(parents=True, exist_ok=True)
            os.environ.update(WANDB_MODE="offline", WANDB_DIR=str(Path(to).resolve()))
        settings = wandb.setup().settings
        if settings.mode == "disabled":
            raise ValueError("W&B is disabled; give --to FOLDER to write offline")
        self._is_offline = settings.mode in ("offline", "dryrun")
        self._folder = Path(settings.wandb_dir)
        self._campaign, self._project = campaign, settings.project or campaign
        self._entity = settings.entity
        self.place = str(self._folder) if self._is_offline else f"the W&B project {self._project}"

    def _offline_copies(self, run_id: str) -> list[Path]:
        return [
            copy
            for end in ("", "-*")
            for copy in self._folder.glob(f"offline-run-*-{_stem(run_id)}{end}")
        ]

    def _online_copies(self, run_id: str) -> list[Any]:
        project = "/".join(filter(None, [self._entity, self._project]))
        try:
            return list(wandb.Api().runs(project, {"name": {"$regex": f"^{_stem(run_id)}(-|$)"}}))
        except (ValueError, wandb.errors.CommError) as error:
            # Any other trouble must not pass for a missing copy, or the run would get a second.
            if "Could not find project" not in str(error):
                raise
            return []

    def has(self, run_id: str) -> bool:
        if self._is_offline:
            return any(map(is_marked, self._offline_copies(run_id)))
        return any(copy.summary.get(_WHOLE) for copy in self._online_copies(run_id))

    def _id(self, run_id: str) -> str:
        """That of an unfinished copy, or a new one, since W&B never takes a deleted run's again."""
        unfinished = [] if self._is_offline else self._online_copies(run_id)
        return str(unfinished[0].id) if unfinished else f"{_stem(run_id)}-{secrets.token_hex(4)}"

    def write(self, run: Run) -> None:
        for unfinished in self._offline_copies(run.id) if self._is_offline else ():
            shutil.rmtree(unfinished)
        # What W&B would find out by itself is about the export, and not about the run.
        settings = wandb.Settings(
            silent=True,
            console="off",
            disable_git=True,
            x_disable_stats=True,
            x_disable_meta=True,
            x_save_requirements=False,
        )
        with wandb.init(
            id=self._id(run.id),
            # Online, W&B drops the rounds that it has already.
            resume=None if self._is_offline else "allow",
            project=self._project,
            group=self._campaign,
            name=run.name,
            config={"umbel": run.facts, **run.config},
            settings=settings,
        ) as copy:
            for step in sorted({step for curve in run.curves.values() for step in curve}):
                copy.log({name: at[step] for name, at in run.curves.items() if step in at}, step)
            # W&B would only link to a file elsewhere, which is gone before a later sync.
            outputs = shutil.copytree(run.outputs, Path(copy.dir) / "outputs")
            for file in filter(Path.is_file, outputs.rglob("*")):
                copy.save(glob.escape(str(file)), base_path=copy.dir, policy="end")
            copy.summary[_WHOLE] = True
            folder = Path(copy.dir).parent
        mark(folder, run.id)
