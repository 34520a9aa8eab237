"""Describes where this process runs, as evidence for a run's results."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

# Installers name these folders after the distribution and its version. Opening each would take a
# tenth of a second in a large environment, for every run.
_INSTALLED = re.compile(r"([^-]+)-([^-]+)(-py.*)?\.(dist|egg)-info")
_TOP_LEVEL = re.compile(r"^(\w+)(?:/|\.py,|\.[\w.-]*so,)", re.MULTILINE)
_GPU_QUERY = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]


def _packages() -> dict[str, str]:
    """Of two with one name, the first on the path is the one that is imported."""
    versions: dict[str, str] = {}
    for entry in sys.path:
        with contextlib.suppress(OSError):
            for path in Path(entry).iterdir():
                if found := _INSTALLED.fullmatch(path.name):
                    versions.setdefault(re.sub(r"[._]+", "-", found[1]).lower(), found[2])
    return versions


def _modules_of(record: Path) -> set[str]:
    """The top-level names in a distribution's list of files."""
    with contextlib.suppress(OSError):
        return set(_TOP_LEVEL.findall(record.read_text(encoding="utf-8", errors="replace")))
    return set()


@functools.cache
def versions_by_module() -> dict[str, str]:
    """The installed versions, by the names that the packages are imported under."""
    versions: dict[str, str] = {}
    for entry in sys.path:
        with contextlib.suppress(OSError):
            names = {path.name for path in Path(entry).iterdir()}
            for found in filter(None, map(_INSTALLED.fullmatch, sorted(names))):
                # Most are named after their distribution, and then no file has to be opened.
                modules = {found[1], found[1].lower()} & names
                for module in modules or _modules_of(Path(entry, found[0], "RECORD")):
                    versions.setdefault(module, found[2])
    return versions


@functools.cache
def _gpus() -> list[str]:
    try:
        listed = subprocess.run(
            _GPU_QUERY, capture_output=True, text=True, errors="replace", timeout=10, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return [", driver ".join(line.rsplit(", ", 1)) for line in listed.stdout.splitlines()]


def describe() -> str:
    """JSON with the fields of `umbel.v1.Platform`."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return json.dumps(
        {
            "host": platform.node(),
            "job": os.environ.get("SLURM_JOB_ID"),
            "python": platform.python_version(),
            "gpus": [] if visible == "" else _gpus(),
            "cuda_visible_devices": visible,
            "packages": _packages(),
        }
    )
