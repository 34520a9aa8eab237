"""Installs those of an app's dependencies that the environment lacks, once for each FAB."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

# Written last, and touched at each use.
_MARK = "umbel-installed"
_UNUSED_SECONDS = 30 * 24 * 3600
_LAST_LINES = 20
_PACKAGES = Path("lib", f"python{sys.version_info.major}.{sys.version_info.minor}", "site-packages")


def _name_in(requirement: str) -> str:
    return re.sub(r"[-_.]+", "_", re.split(r"[^\w.-]", requirement.strip())[0]).lower()


def activate(
    project: Path, environments: Path, wanted: Sequence[str], *, has_sources: bool
) -> None:
    """Put the app's environment in front of this one. flwr itself is never replaced.

    With `has_sources`, the project says where packages come from, so their names do not tell
    whether the installed ones will do.
    """
    wanted = [each for each in wanted if _name_in(each) != "flwr"]
    if not wanted:
        return
    installed = [each.name for folder in sys.path for each in Path(folder).glob("*-info")]
    base = repr((sys.executable, sys.version, sorted(installed)))
    environment = environments / f"{project.name}.{hashlib.sha256(base.encode()).hexdigest()[:8]}"
    environments.mkdir(parents=True, exist_ok=True)
    with (environments / f"{environment.name}.lock").open("a") as lock:
        # Some cluster file systems have no locks. uv has its own for the worst of what follows.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not (environment / _MARK).exists():
            _remove_unused(environments)
            _install(project, environment, None if has_sources else wanted)
        (environment / _MARK).touch()
    if any((environment / _PACKAGES).glob("*.dist-info")):
        sys.path.insert(0, str(environment / _PACKAGES))
        os.environ["PATH"] = f"{environment / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}"
        os.environ["VIRTUAL_ENV"] = str(environment)


def _install(project: Path, environment: Path, wanted: Sequence[str] | None) -> None:
    import importlib.metadata
    import venv

    def uv(
        *arguments: str | Path, env: dict[str, str] | None = None
    ) -> subprocess.CompletedProcess[str]:
        install = [sys.executable, "-m", "uv", "pip", "install"]
        return subprocess.run(
            [*install, "--python", environment / "bin/python", *arguments],
            cwd=project,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )

    venv.create(environment, clear=True, symlinks=True)
    # uv sees only one environment. So this one gets an empty stand-in for each installed package.
    stand_ins: dict[str, Path] = {}
    limits: list[str] = []
    for package in importlib.metadata.distributions():
        name = _name_in(package.metadata["Name"] or "")
        if name and name not in stand_ins:
            folder = environment / _PACKAGES / f"{name}-{package.version}.dist-info"
            metadata = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
            stand_ins[name] = _write_stand_in(folder, metadata)
            if name in ("flwr", "flwr_nightly"):
                needs = [each for each in package.requires or [] if "extra" not in each]
                limits = [re.sub(r"\[.*?\]", "", each) for each in needs]
    (environment / "limits.txt").write_text("\n".join(limits))
    (environment / "without.txt").write_text("flwr; sys_platform == 'none'")
    bounds = ["-c", f"{environment}/limits.txt", "--override", f"{environment}/without.txt"]

    offline = ["--offline", "--no-index", "--no-config", "--no-cache"]
    unconfigured = {name: it for name, it in os.environ.items() if not name.startswith("UV_")}
    if wanted is None or uv(*offline, "--", *wanted, env=unconfigured).returncode:
        print(f"umbel: installing the app's dependencies in {environment}", file=sys.stderr)
        if (done := uv(*bounds, "-r", "pyproject.toml")).returncode:
            said = "\n".join(done.stdout.splitlines()[-_LAST_LINES:])
            raise RuntimeError(f"the app's dependencies could not be installed: {said}")
    for folder in stand_ins.values():
        if (folder / _MARK).exists():
            shutil.rmtree(folder)
    # For the programs that were installed, which start with this environment's Python.
    (environment / _PACKAGES / "umbel-base.pth").write_text("\n".join(sys.path))


def _write_stand_in(folder: Path, metadata: str) -> Path:
    """Its record lists only its own files, so replacing it leaves the real package alone."""
    files = {"METADATA": metadata, _MARK: ""}
    files["RECORD"] = "".join(f"{folder.name}/{name},,\n" for name in [*files, "RECORD"])
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def _remove_unused(environments: Path) -> None:
    for mark in environments.glob(f"*/{_MARK}"):
        with contextlib.suppress(OSError):
            if time.time() - mark.stat().st_mtime > _UNUSED_SECONDS:
                mark.unlink()
                shutil.rmtree(mark.parent)
