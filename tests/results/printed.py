"""Compares Umbel's figures with those that an app has printed."""

import csv
import hashlib
import io
import json
import re

import numpy as np

from harness import ROOT

MEASURED = ROOT / "tests/results/measured"
CLASSIC = ROOT / "tests/results/classic"


def printed(log):
    """By training, round and name."""
    lines = re.findall(r"figure (\d+) (\d+) (\S+) (\S+)", log)
    assert lines, log
    return {(int(t), int(r), name): float.fromhex(value) for t, r, name, value in lines}


def recorded(umbel, run):
    return {
        (row["training"], row["round"], f"{row['type']}.{key}"): value
        for row in umbel.json("metrics", run)
        if row["node"] is None
        for key, value in row["values"].items()
    }


def run_campaign(sandbox, umbel, app, name, body="", expected=0):
    """Return the row of its one run."""
    path = sandbox.path / f"{name}.toml"
    path.write_text(f'name = "{name}"\napp = {json.dumps(str(app))}\n{body}')
    (row,) = umbel.call("campaign", "run", path, "--format", "json").expect(expected).json()
    return row


def assert_exact(umbel, name, row):
    """Every format has the app's own figures, to the last bit. Returns those."""
    figures = printed(umbel.logs(row["run"]))
    assert recorded(umbel, row["run"]) == figures

    last_training = max(training for training, _, _ in figures)
    last = {k: (r, v) for (t, r, k), v in sorted(figures.items()) if t == last_training}
    own = row["metrics"].keys() - {*row["umbel_means"], *row["umbel_sums"]}
    assert {key: (row["rounds"][key], row["metrics"][key]) for key in own} == last
    text = umbel.call("campaign", "results", name, "--format", "csv").expect(0).stdout
    (cells,) = csv.DictReader(io.StringIO(text))
    assert {key: float(cells[key]) for key in own} == {key: v for key, (_, v) in last.items()}
    return figures


def assert_final_model(path, log, keys):
    with np.load(path) as model:
        assert list(model) == keys
        digest = hashlib.sha256(b"".join(model[key].tobytes() for key in keys)).hexdigest()
    assert digest == re.findall(r"model ([0-9a-f]{64})", log)[-1]
