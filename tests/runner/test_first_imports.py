"""Which libraries are imported before an app is."""

import sys

import pytest

from harness.layout import ROOT

sys.path.insert(0, str(ROOT / "python"))
from umbel.runner.app import first_imports


def found(folder, **modules):
    (folder / "lab").mkdir()
    for name, text in modules.items():
        (folder / "lab" / f"{name}.py").write_text(text)
    return first_imports.find(folder, "lab.app")


def test_the_apps_own_modules_are_followed_in_pythons_order(tmp_path):
    app = '"""Trains."""\nimport json, wandb\nfrom . import task\nfrom torch.nn import Linear, ReLU'
    task = "import numpy\nSIZE = 2 * 3\ndef load(size=SIZE): pass\nimport lab.app, sklearn"
    imports = found(tmp_path, __init__="import os", app=app, task=task)
    assert imports == ["os", "json", "numpy", "sklearn", "torch.nn Linear ReLU"]


@pytest.mark.parametrize(
    "line",
    [
        "os.environ['OMP_NUM_THREADS'] = '2'",
        "os.environ.update(CUDA_VISIBLE_DEVICES='')",
        "_ = os.putenv('A', 'b')",
        "os.flag = 1",
        "def load(path=os.chdir('..')): pass",
        "import the_labs_own_library",
        "import keras",
        "if os.name: import numpy",
        "no Python at all",
    ],
)
def test_nothing_is_imported_past_code_that_could_affect_it(tmp_path, line):
    assert found(tmp_path, app="import os\nfrom .setup import *\nimport torch", setup=line) == [
        "os"
    ]


def test_a_module_of_the_app_hides_a_library_of_its_name(tmp_path):
    (tmp_path / "datasets.py").write_text("import numpy")
    assert found(tmp_path, app="import datasets") == ["numpy"]
