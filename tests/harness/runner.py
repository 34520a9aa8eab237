"""Umbel's own node and executor, and apps that a test writes for itself."""

import hashlib
import json
import zipfile
from textwrap import dedent

from harness.layout import UMBEL

_PROJECT = """
[project]
name = "written"
version = "1.0.0"
dependencies = {dependencies}

[tool.flwr.app]
publisher = "umbel"

[tool.flwr.app.components]
serverapp = "written.server:server"
clientapp = "written.client:client"

[tool.flwr.app.config]
"""
_IMPORTS = """
import json, os, random, sys, time
from pathlib import Path

import numpy as np
from flwr.common import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
"""
_CLIENT = """
from flwr.client import ClientApp

client = ClientApp()

def answer(message, **facts):
    content = RecordDict({"facts": ConfigRecord({"json": json.dumps(facts)})})
    return Message(content, reply_to=message)
"""
_SERVER = """
from flwr.server import ServerApp

server = ServerApp()

def report(**facts):
    print(f"report {json.dumps(facts)} end of report", flush=True)

def afford_every_checkpoint():
    # Checkpoints get a share of the run's time, so the run is made to seem an hour old.
    time.monotonic = lambda real=time.monotonic: real() + 3600

def question(node, **config):
    return Message(RecordDict({"config": ConfigRecord(config)}), node, "query")

def facts(reply):
    if reply.has_error():
        return {"code": reply.error.code, "reason": reply.error.reason}
    return json.loads(reply.content["facts"]["json"])

def ask(grid, **config):
    questions = [question(node, **config) for node in grid.get_node_ids()]
    return [facts(reply) for reply in grid.send_and_receive(questions)]
"""


def start_node(sandbox, release, address, partition, partitions, *flags, name=None, env=None):
    name = name or f"node-{partition}"
    config = f"partition-id={partition} num-partitions={partitions}"
    command = [UMBEL, "node", "--name", name, "--server", address, "--insecure"]
    command += ["--dir", sandbox.path / "node-state", "--node-config", config, *flags]
    return sandbox.start(name, command, release=release, env=env)


def start_executor(sandbox, release, address, *flags):
    command = [UMBEL, "executor", "--server", address, "--insecure", *flags]
    return sandbox.start("executor", command, release=release, cwd=sandbox.dir("executor-cwd"))


def write_app(sandbox, client="", server="", *, config=None, files=None, dependencies=(), tail=""):
    """Return the path of a FAB. The two modules start with the imports and helpers above."""
    defaults = [
        f"{key} = {json.dumps(value, default=str)}\n" for key, value in (config or {}).items()
    ]
    contents = {
        "pyproject.toml": _PROJECT.format(dependencies=list(dependencies))
        + "".join(defaults)
        + tail,
        "written/__init__.py": "",
        "written/client.py": _IMPORTS + _CLIENT + dedent(client),
        "written/server.py": _IMPORTS + _SERVER + dedent(server),
        **(files or {}),
    }
    # flwr checks this list when it installs the app. Its sizes are in bits.
    listed = [
        f"{name},{hashlib.sha256(text.encode()).hexdigest()},{8 * len(text.encode())}"
        for name, text in contents.items()
    ]
    contents[".info/CONTENT"] = "\n".join(listed)
    path = sandbox.dir("written") / f"{hashlib.sha256(repr(contents).encode()).hexdigest()}.fab"
    with zipfile.ZipFile(path, "w") as fab:
        for name, text in contents.items():
            fab.writestr(zipfile.ZipInfo(name), text)
    return path


def write_wheel(folder):
    files = {
        "declared.py": "ANSWER = 42",
        "declared-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: declared\nVersion: 1.0\n",
        "declared-1.0.dist-info/WHEEL": (
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        ),
        "declared-1.0.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(folder / "declared-1.0-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
