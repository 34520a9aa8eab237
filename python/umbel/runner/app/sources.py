"""Tells the app's own code from its libraries'."""

from __future__ import annotations

import re
import sys
import types
from pathlib import Path
from typing import Any

RUNNER = f"{Path(__file__).parents[1]}/"
RUNNER_PACKAGE = __name__.partition(".")[0]
# What these packages make is a connection or a display, and has no part in a result.
CONNECTION_PACKAGES = {
    *("aim", "clearml", "comet_ml", "mlflow", "neptune", "tensorboard", "tensorboardX", "wandb"),
    *("colorama", "logging", "loguru", "rich", "structlog", "tqdm"),
    *("boto3", "botocore", "httpx", "requests", "socket", "ssl", "urllib3"),
    *("opentelemetry", "prometheus_client", "psutil", "pynvml", "sentry_sdk"),
}
# Their modules keep nothing of an experiment, but for generators and what `process_state.py` lists.
_STATELESS_PACKAGES = CONNECTION_PACKAGES | {
    *("flwr", "flwr_datasets", "cryptography", "google", "grpc", "ray", "umbel"),
    *("h5py", "joblib", "networkx", "numba", "numpy", "pandas", "polars", "pyarrow", "scipy"),
    *("catboost", "lifelines", "lightgbm", "sklearn", "statsmodels", "sympy", "xgboost"),
    *("einops", "fastai", "monai", "opacus", "timm", "torch", "torchaudio", "torchmetrics"),
    *("lightning", "pytorch_lightning", "torch_geometric", "torchvision"),
    *("flax", "jax", "keras", "mlx", "optax", "pennylane", "tensorflow", "tf_keras"),
    *("accelerate", "datasets", "evaluate", "huggingface_hub", "peft", "safetensors"),
    *("tokenizers", "transformers", "trl"),
    *("PIL", "cv2", "matplotlib", "plotly", "seaborn"),
    *("hydra", "omegaconf", "pydantic", "toml", "tomli", "typing_extensions", "yaml"),
}
# It writes such a module for each function that it traces.
_OF_TENSORFLOW = "/__autograph_generated_file"
_IMPORTS = re.compile(rb"^\s*(?:from +(\w+)|import +([\w., ]+))", re.MULTILINE)
_ASSIGNMENTS = re.compile(rb"(?<!\bself)\.([A-Za-z]\w*) *[-+*/|]?=(?!=)")


def file_of(module: object) -> str:
    file = vars(module).get("__file__") if issubclass(type(module), types.ModuleType) else None
    return file if isinstance(file, str) else ""


def is_standard(file: str) -> bool:
    """Whether it is of Python's own library."""
    is_inside = file.startswith((f"{sys.prefix}/lib", f"{sys.base_prefix}/lib"))
    return file.startswith("<frozen") or (is_inside and "-packages/" not in file)


def is_known(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _STATELESS_PACKAGES


def is_fit_to_preload(module_name: str) -> bool:
    """Whether it is known to be the same when it is imported in advance, and outside any run.

    Trackers note a run's folder and variables when they are imported.
    """
    return is_known(module_name) and module_name.partition(".")[0] not in CONNECTION_PACKAGES


class Sources:
    def __init__(self, app_folder: Path) -> None:
        self._app = f"{app_folder}/"
        self._texts: dict[str, bytes] = {}
        self._imported: set[str] = set()
        # The attributes that the app's code sets on anything but `self`, in order.
        self.assigned: list[str] = []

    def is_own_file(self, file: str) -> bool:
        """A package that is installed as editable is the user's own too."""
        # A script's folder may hold its Python environment, and the runner in a state directory.
        below, is_inside = file.removeprefix(self._app), file.startswith(self._app)
        may_be_standard = not is_inside or f"{sys.base_prefix}/".startswith(self._app)
        is_foreign = "-packages/" in below or file.startswith(RUNNER) or _OF_TENSORFLOW in file
        return file.endswith(".py") and not (is_foreign or (may_be_standard and is_standard(file)))

    def is_own(self, module: object) -> bool:
        if not self.is_own_file(file := file_of(module)):
            return False
        is_flwr = str(vars(module).get("__name__")).partition(".")[0] in ("flwr", "sitecustomize")
        return file.startswith(self._app) or not is_flwr

    def has_defined(self, class_or_function: object) -> bool:
        return self.is_own(sys.modules.get(class_or_function.__module__))

    def is_watched(self, name: object) -> bool:
        """Whether the module is of a library that the app imports, and that Umbel does not know."""
        return self.is_watched_file(str(name), file_of(sys.modules.get(str(name))))

    def is_watched_file(self, name: str, file: str) -> bool:
        is_imported = name.partition(".")[0] in self._imported
        return is_imported and not is_known(name) and "-packages/" in file and file.endswith(".py")

    def runs_app_code(self, frame: types.FrameType) -> bool:
        """Whether it runs the app's own code, or that of a watched library."""
        name, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        if "-packages/" in file and not is_known(name):
            self.own_modules()
        return self.is_own_file(file) or self.is_watched_file(name, file)

    def own_modules(self) -> dict[str, Any]:
        modules = dict(sys.modules)
        own = {name: modules[name] for name in sorted(modules) if self.is_own(modules[name])}
        for file in set(map(file_of, own.values())) - self._texts.keys():
            self._texts[file] = text = Path(file).read_bytes() if Path(file).is_file() else b""
            for names in _IMPORTS.findall(text):
                self._imported.update(re.findall(r"\w+", b" ".join(names).decode()))
            assigned = map(bytes.decode, _ASSIGNMENTS.findall(text))
            self.assigned = sorted({*self.assigned, *assigned})
        return own

    def texts(self) -> dict[str, bytes]:
        """Of the app's modules that are loaded, by their files, as they were at the first look."""
        self.own_modules()
        return self._texts

    def watched_modules(self) -> dict[str, Any]:
        modules = dict(sys.modules)
        return {name: modules[name] for name in sorted(filter(self.is_watched, modules))}

    def mention(self, word: str) -> bool:
        """Whether any of the app's modules that are loaded has it in its text."""
        return any(word.encode() in text for text in self.texts().values())
