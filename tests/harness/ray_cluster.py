"""A cluster of Ray that runs before Umbel does."""

import shutil
import tempfile
import types


def start_ray(sandbox, release, *, cpus, cwd=None):
    """Returns the variables that lead to it. The test must have a network of its own."""
    # In the usual folder, Ray would leave an address that every later simulation tries to join. The
    # sandbox's path is too long for Ray's sockets.
    folder = tempfile.mkdtemp(prefix="ray-")
    sandbox.closing(types.SimpleNamespace(close=lambda: shutil.rmtree(folder)))
    command = ["ray", "start", "--head", "--block", "--port=6379", f"--num-cpus={cpus}"]
    command += ["--node-ip-address=127.0.0.1", "--include-dashboard=false", "--disable-usage-stats"]
    cluster = sandbox.start("ray", command, release=release, cwd=cwd, env={"RAY_TMPDIR": folder})
    cluster.wait_for_output("Ray runtime started")
    return {"RAY_ADDRESS": "127.0.0.1:6379", "RAY_TMPDIR": folder}
