"""Stock Flower's programs, set up for TLS."""

from harness import Flwr, supernode_command
from harness.flwr_cli import _CONNECTION


class SecureFlwr(Flwr):
    def __init__(self, sandbox, release, address, ca):
        super().__init__(sandbox, release, address)
        self._settings = f'address = "{address}"\nroot-certificates = "{ca}"\n'
        if release.speaks_http:
            config = sandbox.flwr_home(self._name) / "config.toml"
            config.write_text(f"[superlink.{_CONNECTION}]\n{self._settings}")
        else:
            self._settings += "enable-user-auth = true\n"

    def log_in(self, umbel, *approval, app=None):
        """Older releases keep the credentials in the folder of the `app` that is to be run."""
        project = [] if self._release.speaks_http else [self._project(app)]
        command = ["flwr", "login", *project, _CONNECTION]
        env = {"BROWSER": "true", "PYTHONUNBUFFERED": "1"}
        login = self._sandbox.start(self._name, command, release=self._release, env=env)
        code = login.wait_for_output(r"/login/([\w-]+)\s")[1]
        umbel.call("login", "approve", code, *approval).expect(0)
        assert "Login successful" in login.expect(0).stdout

    def supernode(self, *words):
        return self._call("supernode", *words, _CONNECTION, "--format", "json").json()


def bare_supernode_command(sandbox, release, partition, partitions):
    command = supernode_command(sandbox, release, partition, partitions)
    return [word for word in command if word != "--insecure"]


def start_keyed_supernode(sandbox, release, address, ca, key, partition, partitions):
    command = bare_supernode_command(sandbox, release, partition, partitions)
    command += ["--superlink", address, "--root-certificates", ca]
    command += ["--auth-supernode-private-key", key.private]
    if not release.speaks_http:
        command += ["--auth-supernode-public-key", key.public]
    return sandbox.start(f"node-{partition}", command, release=release)
