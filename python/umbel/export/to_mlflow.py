"""A campaign becomes an MLflow experiment."""

from __future__ import annotations

import itertools
import os
from pathlib import Path
from urllib.parse import unquote, urlsplit

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from .runs import Run, mark, safe_names

# MLflow takes a name for a path, and allows only these characters in it.
_UNSAFE = r"[^\w. /-]|^[./]+|/$|(?<=/)[./]+"
_LONGEST_PARAM = 6000


class Exporter:
    def __init__(self, campaign: str, to: str | None) -> None:
        self._client = MlflowClient(to)
        wanted = os.environ.get("MLFLOW_EXPERIMENT_NAME", campaign)
        # A deleted experiment keeps its name, and restoring it would bring back its runs.
        for name in itertools.chain([wanted], (f"{wanted}-{it}" for it in itertools.count(2))):
            known = self._client.get_experiment_by_name(name)
            if not known or known.lifecycle_stage == "active":
                break
        self._experiment = known.experiment_id if known else self._client.create_experiment(name)
        self.place = f"the MLflow experiment {name}"

    def _copies(self, run_id: str) -> dict[str, str]:
        """The status of each MLflow run that was made for the run."""
        found = self._client.search_runs([self._experiment], f"tags.`umbel.run` = '{run_id}'")
        return {copy.info.run_id: copy.info.status for copy in found}

    def has(self, run_id: str) -> bool:
        return "FINISHED" in self._copies(run_id).values()

    def write(self, run: Run) -> None:
        client, ended = self._client, int(run.ended * 1000)
        for unfinished in self._copies(run.id):
            client.delete_run(unfinished)
        tags = {f"umbel.{key}": value for key, value in run.facts.items()}
        copy = client.create_run(self._experiment, int(run.started * 1000), tags, run.name).info
        params = [
            Param(safe, str(run.config[key])[:_LONGEST_PARAM])
            for key, safe in safe_names(run.config, _UNSAFE).items()
        ]
        metrics = [
            Metric(safe, value, ended, step)
            for name, safe in safe_names(run.curves, _UNSAFE).items()
            for step, value in run.curves[name].items()
        ]
        client.log_batch(copy.run_id, metrics, params, synchronous=True)
        client.log_artifacts(copy.run_id, str(run.outputs))
        artifacts = urlsplit(copy.artifact_uri)
        if artifacts.scheme in ("", "file"):
            # The experiment's folder, which has one for each of its runs.
            folder = Path(unquote(artifacts.path)).parents[1]
            if folder.name == self._experiment and folder.is_dir():
                mark(folder, run.id)
        client.set_terminated(copy.run_id, "FINISHED", ended)
