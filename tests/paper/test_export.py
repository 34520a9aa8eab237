"""Exports, read back with each tool's own library."""

import math

import pytest

from harness import Exit

pytestmark = pytest.mark.full

# Each gives `result` a row for each run that the tool has.
READERS = {
    "mlflow": """
        from mlflow import MlflowClient
        client = MlflowClient(PLACE)
        experiment = client.get_experiment_by_name("study").experiment_id
        result = []
        for run in client.search_runs([experiment]):
            history = client.get_metric_history(run.info.run_id, "server.accuracy")
            file = client.download_artifacts(run.info.run_id, "own.json")
            result.append({
                "run": run.data.tags["umbel.run"], "config": run.data.params,
                "curve": [point.value for point in sorted(history, key=lambda point: point.step)],
                "output": json.loads(Path(file).read_text()),
                "node_files": len(client.list_artifacts(run.info.run_id, "nodes")),
            })
    """,
    "tensorboard": """
        from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
        from tensorboard.plugins.hparams import metadata
        runs = EventMultiplexer().AddRunsFromDirectory(PLACE).Reload()
        result = []
        for run in runs.Runs():
            content = runs.PluginRunToTagToContent("hparams")[run][metadata.SESSION_START_INFO_TAG]
            hparams = metadata.parse_session_start_info_plugin_data(content).hparams
            config = {k: v.string_value or int(v.number_value) for k, v in hparams.items()}
            result.append({
                "run": config["umbel.run"], "config": config,
                "curve": [point.value for point in runs.Scalars(run, "server.accuracy")],
                "output": json.loads(Path(PLACE, run, "outputs/own.json").read_text()),
                "node_files": len(list(Path(PLACE, run).rglob("local.txt"))),
            })
    """,
    "wandb": """
        import subprocess
        result = []
        for file in Path(PLACE).glob("wandb/offline-run-*/*.wandb"):
            lines = subprocess.check_output(["wandb", "leet", "inspect", "--json", file])
            records = [json.loads(line) for line in lines.splitlines()]
            of = lambda kind: [record[kind] for record in records if record["type"] == kind]
            config = of("run")[0]["config"]["update"]
            to_upload = [each["path"] for files in of("files") for each in files["files"]]
            (output,) = (path for path in to_upload if path.endswith("own.json"))
            result.append({
                "run": config["umbel"]["run"], "config": config,
                "curve": [step["item"]["server.accuracy"] for step in of("history")],
                "output": json.loads((file.parent / "files" / output).read_text()),
                "node_files": len(list(file.parent.rglob("local.txt"))),
            })
    """,
}


def place_in(folder, tool):
    return f"sqlite:///{folder}/mlflow.db" if tool == "mlflow" else str(folder)


@pytest.mark.parametrize("tool", READERS)
def test_an_export_has_each_completed_run_once(study, tmp_path, tool):
    place = place_in(tmp_path, tool)
    export = ["campaign", "export", "study.toml", tool, "--to", place]
    told = study.umbel(*export, env=study.research_env()).expect(0).stderr
    assert "exported 6 runs" in told
    assert "--node-files" in told
    again = study.umbel(*export, env=study.research_env()).expect(0)
    assert "exported 0 runs" in again.stderr

    found = study.python(READERS[tool].replace("PLACE", repr(place)))
    rows = study.json("campaign", "results", "study.toml")
    configs = {row["run"]: row["config"] for row in rows if row["status"] == "completed"}
    assert sorted(run["run"] for run in found) == sorted(configs)
    assert not any(run["node_files"] for run in found)
    for run in found:
        config = configs[run["run"]]
        assert all(str(run["config"][key]) == str(value) for key, value in config.items())
        assert config.items() <= run["output"][0].items()
        # TensorBoard keeps 32 bits of a number.
        precision = 1e-7 if tool == "tensorboard" else 0
        pairs = zip(run["curve"], run["output"], strict=True)
        assert all(math.isclose(value, own["accuracy"], rel_tol=precision) for value, own in pairs)


@pytest.mark.parametrize("tool", READERS)
def test_the_files_of_nodes_go_along_when_asked_for(study, tmp_path, tool):
    place = place_in(tmp_path, tool)
    export = ["campaign", "export", "study.toml", tool, "--to", place, "--node-files"]
    assert "private data" not in study.umbel(*export, env=study.research_env()).expect(0).stderr
    found = study.python(READERS[tool].replace("PLACE", repr(place)))
    assert [run["node_files"] for run in found] == [2] * 6


def test_a_deleted_experiment_gets_a_successor(study, tmp_path):
    place = place_in(tmp_path, "mlflow")
    study.python(f"""
        from mlflow import MlflowClient
        client = MlflowClient({place!r})
        result = client.delete_experiment(client.create_experiment("study"))
    """)
    export = ["campaign", "export", "study.toml", "mlflow", "--to", place, "--no-outputs"]
    for count in (6, 0):
        told = study.umbel(*export, env=study.research_env()).expect(0).stderr
        assert f"exported {count} runs to the MLflow experiment study-2" in told


# W&B's service, as far as its ids go: it keeps those of deleted runs, and refuses them.
ONLINE_WANDB = """
import contextlib, os, pathlib, re, types

HOME = pathlib.Path(__file__).parent
errors, Settings = types.SimpleNamespace(CommError=ConnectionError), dict
settings = types.SimpleNamespace(mode="online", wandb_dir=HOME, project=None, entity=None)
setup = lambda: types.SimpleNamespace(settings=settings)

class Api:
    def runs(self, project, filters):
        if not (HOME / project).exists():
            raise ValueError(f"Could not find project {project}")
        for file in (HOME / project).glob("*.whole"):
            if re.search(filters["name"]["$regex"], file.stem):
                yield types.SimpleNamespace(id=file.stem, summary={"umbel.exported": True})

@contextlib.contextmanager
def init(id, project, **_):
    if (HOME / project / f"{id}.deleted").exists():
        raise ConnectionError(f"run {id} was previously created and deleted")
    (HOME / project).mkdir(exist_ok=True)
    files = str(HOME / f"run-{id}/files")
    yield types.SimpleNamespace(dir=files, summary={}, log=lambda *_: None)
    (HOME / project / f"{id}.whole").touch()
"""


def test_a_run_that_was_deleted_in_wandb_is_exported_again(study, tmp_path):
    (tmp_path / "wandb.py").write_text(ONLINE_WANDB)
    env = study.research_env() | {"PYTHONPATH": str(tmp_path)}
    export = ["campaign", "export", "study.toml", "wandb", "--no-outputs"]
    assert "exported 6 runs" in study.umbel(*export, env=env).expect(0).stderr
    copy = next(tmp_path.glob("study/*.whole"))
    copy.rename(copy.with_suffix(".deleted"))
    assert "exported 1 runs" in study.umbel(*export, env=env).expect(0).stderr
    assert len(list(tmp_path.glob("study/*.whole"))) == 6


def test_a_missing_library_is_named(study):
    refusal = study.umbel("campaign", "export", "study.toml", "mlflow").expect(Exit.FAILED)
    assert "pip install mlflow" in refusal.stderr
