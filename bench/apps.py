"""Runs bench/app on two nodes, in each of the ways that are compared."""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from bench.generator import Measured
from bench.layout import APP, NEW, ROOT, UMBEL, WITH_RAY_AND_TORCH, Release
from bench.servers import Server
from bench.workspace import Process, Workspace

NUMPY, TORCH = "timed.client_app", "timed.torch_client_app"
LIMIT = ("timeout", "20m")
# Ray asks cloud metadata addresses, so it gets a network with nothing but loopback.
CUT_OFF = ("unshare", "--net", "--map-root-user", "sh", "-ec", 'ip link set lo up; exec "$@"', "-")


def copy_app(workspace: Workspace, client: str = NUMPY) -> Path:
    app = shutil.copytree(APP, workspace.path / "app")
    project = app / "pyproject.toml"
    project.write_text(project.read_text().replace(NUMPY, client))
    return app


def measurements(process: Process) -> Measured:
    process.popen.wait()
    if not (found := re.search(r"measured (\{.*\})", process.log.read_text())):
        raise process.failure("showed no measurements")
    measured: Measured = json.loads(found[1])
    return measured


def _start_supernode(server: Server, partition: int) -> None:
    port = server.workspace.reserve_port()
    command = ["flower-supernode", "--insecure", "--superlink", server.fleet]
    command += ["--node-config", f"partition-id={partition}"]
    if server.release.name == NEW.name:
        command += ["--host", "127.0.0.1", "--port", str(port)]
    else:
        command += ["--clientappio-api-address", f"127.0.0.1:{port}"]
    server.workspace.start(f"node-{partition}", command, server.release)


def on_supernodes(
    kind: type[Server],
    release: Release,
    config: str,
    flags: Sequence[str] = (),
    client: str = NUMPY,
) -> Measured:
    """With `flwr run` and plain SuperNodes. `flags` go to the server."""
    with Workspace() as workspace:
        server = kind(workspace, release, *flags, isolation="subprocess")
        for partition in range(2):
            _start_supernode(server, partition)
        app = copy_app(workspace, client)
        if release.name == NEW.name:
            file, table = workspace.home("flwr") / "config.toml", "superlink"
        else:
            file, table = app / "pyproject.toml", "tool.flwr.federations"
        with file.open("a") as settings:
            settings.write(f'\n[{table}.bench]\naddress = "{server.control}"\ninsecure = true\n')
        config += f" server-pid={server.process.popen.pid}"
        command = [*LIMIT, "flwr", "run", app, "bench", "--stream", "-c", config]
        return measurements(workspace.start("flwr", command, release))


def on_runner(runner: str, release: Release, config: str, client: str = NUMPY) -> Measured:
    """With `umbel run --local 2`, whose server checks every signature and syncs every commit."""
    with Workspace() as workspace:
        command = [*LIMIT, UMBEL, "run", copy_app(workspace, client), "--local", "2"]
        command += ["--runner", runner, "-c", config]
        return measurements(workspace.start("umbel", command, release))


def on_ray(rounds: int, numbers: int, client: str = NUMPY) -> Measured:
    with Workspace() as workspace:
        app, config = copy_app(workspace, client), {"rounds": rounds, "numbers": numbers}
        variables = ("env", "RAY_USAGE_STATS_ENABLED=0", f"PYTHONPATH={app}")
        script = ("python", "-P", ROOT / "bench" / "on_ray.py", app, 2, json.dumps(config))
        command = [*LIMIT, *CUT_OFF, *variables, *script]
        return measurements(workspace.start("ray", command, WITH_RAY_AND_TORCH))
