"""`umbel pull` gives the model of the last checkpoint of a run that was cut short."""

import hashlib
import io
import tarfile
import urllib.request

import numpy as np
import pytest

from harness import RELEASES, Cluster, Exit, wait_until
from resuming.props import interrupted, outcome, resumed

OLD = RELEASES[0]


def model_of(run, later=0):
    """Its name in the state directory, and in a bucket."""
    stem = f"001-{run['checkpoint'] + later:09}-{run['id']}"
    return f"umbel.checkpoints/{run['id']}/models/{stem}.npz"


def cut_short(cluster):
    run = interrupted(cluster)
    wait_until(lambda: not (cluster.server.dir / "apps" / run["id"]).exists(), "its end")
    return run


def pulled_models(cluster, run, name, *flags):
    folder = cluster.sandbox.path / name
    command = cluster.umbel.call("pull", run["id"], "--to", folder, *flags)
    models = {path.name: path.read_bytes() for path in folder.glob("umbel_model*")}
    assert ("the model of its last checkpoint" in command.stderr) == bool(models)
    return models


@pytest.mark.parametrize("store", ["disk", pytest.param("s3", marks=pytest.mark.s3)])
def test_it_is_of_the_round_that_the_run_reports_with_or_without_a_server(request, sandbox, store):
    bucket = request.getfixturevalue("bucket") if store == "s3" else None
    cluster = Cluster(sandbox, OLD, *(bucket.flags if bucket else []), nodes=4)
    run = cut_short(cluster)
    for name, content in {model_of(run): b"reported", model_of(run, 1): b"newer"}.items():
        if bucket:
            bucket.put(f"state/{name}", content)
        else:
            (cluster.server.dir / name).write_bytes(content)
    name = f"umbel_model_round_{run['checkpoint']}.npz"
    assert pulled_models(cluster, run, "served") == {name: b"reported"}

    link = cluster.flwr.pull(run["id"]).wait_for_output(r"http://\S+")[0]
    with (
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(link) as answer,
        tarfile.open(fileobj=answer, mode="r|") as archive,
    ):
        assert f"{run['id']}/{name}" in [member.name for member in archive]

    cluster.nodes[3].terminate()
    cluster.umbel.wait_for_ready_nodes(3)
    refused = resumed(cluster.umbel, run, Exit.FAILED)
    assert pulled_models(cluster, refused, "refused") == {name: b"reported"}

    cluster.server.stop()
    flags = bucket.access_flags if bucket else []
    assert pulled_models(cluster, run, "stored", *flags) == {name: b"reported"}


@pytest.mark.parametrize("api", ["strategy", "server_fn", "workflow"])
def test_it_has_the_arrays_that_the_app_evaluated_in_that_round(sandbox, api):
    cluster = Cluster(sandbox, OLD, nodes=4)
    run = interrupted(cluster, api=api)
    ((name, content),) = pulled_models(cluster, run, "pulled").items()
    assert name == f"umbel_model_round_{run['checkpoint']}.npz"
    (weights,) = np.load(io.BytesIO(content)).values()
    log = outcome(cluster.umbel, resumed(cluster.umbel, run)["id"])["report"]["log"]
    assert f"{run['checkpoint']} {hashlib.sha256(weights.tobytes()).hexdigest()}\n" in log


def test_no_link_is_followed(sandbox):
    cluster = Cluster(sandbox, OLD, nodes=4)
    run = cut_short(cluster)
    model, elsewhere = cluster.server.dir / model_of(run), sandbox.dir("elsewhere")
    (elsewhere / model.name).write_text("private")
    model.unlink(missing_ok=True)
    model.symlink_to(elsewhere / model.name)
    assert pulled_models(cluster, run, "file") == {}
    model.parent.rename(sandbox.path / "moved")
    model.parent.symlink_to(elsewhere)
    assert pulled_models(cluster, run, "folder") == {}
