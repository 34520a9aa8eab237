"""Makes each of Ray's actors work in the run's tree, and tell which files its ClientApps use."""

from __future__ import annotations

import importlib
import importlib.util
import platform
import sys
from pathlib import Path
from typing import Any

from .wrapping import Method, wrap

BACKEND = "flwr.server.superlink.fleet.vce.backend.raybackend"


def set_variables(variables: dict[str, str]) -> None:
    """The actors of a cluster that was running already inherit none from this process."""
    ray: Any = importlib.import_module("ray")
    usual = ray.init

    def init(*args: object, runtime_env: dict[str, Any] | None = None, **kwargs: object) -> object:
        given = runtime_env or {}
        own = {**given, "env_vars": {**given.get("env_vars", {}), **variables}}
        return usual(*args, runtime_env=own, **kwargs)

    ray.init = init


def watch(run_folder: Path, runner: Path, package: str) -> None:
    """`runner` is the folder of the runner's code, and `package` the name that it is loaded by."""
    package_file = Path(runner, "__init__.py").resolve()

    def build(method: Method, backend: Any, /, *args: object, **kwargs: object) -> object:
        usual = backend.actor_kwargs.get("on_actor_init_fn")

        # Ray sends a nested function by value. It must load the runner before it can use any of it.
        def start_actor() -> None:
            if not package_file.exists():
                raise RuntimeError(
                    f"Ray's host {platform.node()} does not see {run_folder}, so its ClientApps"
                    " cannot work in the run's own files"
                )
            spec = importlib.util.spec_from_file_location(package, package_file)
            assert spec is not None
            sys.modules[package] = importlib.util.module_from_spec(spec)
            importlib.import_module(f"{package}.client.stock").enter(run_folder)
            if usual:
                usual()

        backend.actor_kwargs["on_actor_init_fn"] = start_actor
        return method(backend, *args, **kwargs)

    backend_class = importlib.import_module(BACKEND).RayBackend
    if not hasattr(backend_class, "build"):
        raise AttributeError("flwr's RayBackend has no method `build`")
    wrap(backend_class, "build", build)
