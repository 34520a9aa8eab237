"""Installs the dependencies that an app declares, once for each FAB and interpreter."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

# Written last, and touched at each use.
_MARK = "umbel-installed"
_UNUSED_SECONDS = 30 * 24 * 3600
_LAST_LINES = 20


def activate(project: Path, environments: Path) -> None:
    """Put the app's environment in front of this one. flwr itself is never replaced."""
    interpreter = hashlib.sha256(f"{sys.executable} {sys.version}".encode()).hexdigest()[:8]
    environment = environments / f"{project.name}.{interpreter}"
    environments.mkdir(parents=True, exist_ok=True)
    with (environments / f"{environment.name}.lock").open("a") as lock:
        # Some cluster file systems have no locks. uv has its own for the worst of what follows.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not (environment / _MARK).exists():
            _remove_unused(environments)
            _install(project, environment)
        (environment / _MARK).touch()
    python = f"python{sys.version_info.major}.{sys.version_info.minor}"
    sys.path.insert(0, str(environment / "lib" / python / "site-packages"))
    os.environ["PATH"] = f"{environment / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}"
    os.environ["VIRTUAL_ENV"] = str(environment)


def _install(project: Path, environment: Path) -> None:
    print(f"umbel: installing the app's dependencies in {environment}", file=sys.stderr)
    command = [sys.executable, "-m", "uv", "sync", "--python", sys.executable, "--inexact"]
    command += ["--no-install-project", "--no-install-package", "flwr"]
    uv = subprocess.run(
        command,
        cwd=project,
        env={**os.environ, "UV_PROJECT_ENVIRONMENT": str(environment)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    if uv.returncode:
        said = "\n".join(uv.stdout.splitlines()[-_LAST_LINES:])
        raise RuntimeError(f"the app's dependencies could not be installed: {said}")


def _remove_unused(environments: Path) -> None:
    for mark in environments.glob(f"*/{_MARK}"):
        with contextlib.suppress(OSError):
            if time.time() - mark.stat().st_mtime > _UNUSED_SECONDS:
                mark.unlink()
                shutil.rmtree(mark.parent)
