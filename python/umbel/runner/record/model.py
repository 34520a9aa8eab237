"""Keeps the final model with the run's outputs."""

from __future__ import annotations

import contextlib
import itertools
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from ..compat import on_demand

NAME = "umbel_final_model"
_NUMPY_MAGIC = b"\x93NUMPY"


def arrays_of(record: Mapping[str, Any]) -> dict[str, bytes]:
    """This copies no data, and is safe from an app that empties the record afterwards."""
    return {key: array.data for key, array in record.items()}


def tensors_of(parameters: on_demand.Parameters) -> dict[str, bytes]:
    """A script may have put anything in the place of its parameters, and then has no model."""
    tensors = getattr(parameters, "tensors", ())
    is_plain = isinstance(tensors, (list, tuple)) and all(isinstance(it, bytes) for it in tensors)
    return {str(index): tensor for index, tensor in enumerate(tensors)} if is_plain else {}


def workflow_model(context: on_demand.LegacyContext) -> dict[str, bytes]:
    name = "array_records" if hasattr(context.state, "array_records") else "parameters_records"
    return arrays_of(getattr(context.state, name).get("parameters", {}))


def is_numpy(model: Mapping[str, bytes]) -> bool:
    return all(data[: len(_NUMPY_MAGIC)] == _NUMPY_MAGIC for data in model.values())


def write(model: Mapping[str, bytes], file: IO[bytes]) -> None:
    """flwr holds each array in NumPy's file format, and an `.npz` file is a zip of such files."""
    with zipfile.ZipFile(file, "w") as archive:
        for key, data in model.items():
            archive.writestr(zipfile.ZipInfo(f"{key}.npy"), data)


def read(path: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        return {name.removesuffix(".npy"): archive.read(name) for name in archive.namelist()}


def save(model: dict[str, bytes], folder: Path, started: float) -> None:
    """`started` is the time at which the app was loaded."""
    names = (f"{NAME}{f'_{count}' if count > 1 else ''}.npz" for count in itertools.count(1))
    # What the app wrote to its working directory may become an output as well.
    name = next(
        name for name in names if not (folder / name).exists() and not _is_new(Path(name), started)
    )
    try:
        with (folder / name).open("xb") as file:
            write(model, file)
    except OSError as error:
        if not isinstance(error, FileExistsError):
            with contextlib.suppress(OSError):
                (folder / name).unlink()
        raise


def _is_new(path: Path, started: float) -> bool:
    return path.is_file() and path.stat().st_mtime >= started
