"""Makes each of Ray's actors tell which files its ClientApps use."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from .wrapping import Method, wrap


def watch(run_folder: Path, runner: Path, package: str) -> None:
    """`runner` is the folder of the runner's code, and `package` the name that it is loaded by."""
    try:
        from flwr.server.superlink.fleet.vce.backend.raybackend import RayBackend
    except ImportError:
        # flwr says itself that Ray is missing.
        return
    package_file = Path(runner, "__init__.py").resolve()

    def build(method: Method, backend: Any, /, *args: object, **kwargs: object) -> object:
        usual = backend.actor_kwargs.get("on_actor_init_fn")

        # Ray sends a nested function by value. It must load the runner before it can use any of it.
        def start_actor() -> None:
            # The hosts of a cluster that was running already may not see the state directory.
            if package_file.exists():
                spec = importlib.util.spec_from_file_location(package, package_file)
                assert spec is not None
                sys.modules[package] = importlib.util.module_from_spec(spec)
                importlib.import_module(f"{package}.client.stock").watch(run_folder)
            if usual:
                usual()

        backend.actor_kwargs["on_actor_init_fn"] = start_actor
        return method(backend, *args, **kwargs)

    wrap(RayBackend, "build", build)
