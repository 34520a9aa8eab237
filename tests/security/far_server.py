"""A server that sites reach through an HTTP proxy."""

from harness import UMBEL
from harness.connect_proxy import ConnectProxy
from security.server import SecureServer

PASSWORD = "s3cr@t/%41:#"


class FarServer(SecureServer):
    """Nothing listens at its address `far`, so only a proxy with its `routes` leads to it."""

    def __init__(self, sandbox, release, *flags):
        super().__init__(sandbox, release, *flags)
        self.umbel.call("init", "--host", "127.0.0.2").expect(0)
        self.far = f"127.0.0.2:{self.port}"
        self.routes = {self.far: self.address}

    def proxy(self, **options):
        options = {"credentials": f"site:{PASSWORD}", "routes": self.routes} | options
        return self.sandbox.closing(ConnectProxy(**options))

    def start_far(self, name, *words, env, ca=None, tail=()):
        command = [UMBEL, *words, "--server", self.far, "--root-certificates", ca or self.ca, *tail]
        return self.sandbox.start(name, command, release=self._release, env=env)

    def start_node(self, name, env, *, ca=None, tail=()):
        token = self.sandbox.path / f"{name}.token"
        token.write_text(self.token(name, "--join"))
        words = ["node", "--name", name, "--dir", self.sandbox.dir(name)]
        words += ["--join-token-file", token]
        words += [] if tail else ["--node-config", f"n='{name}'"]
        return self.start_far(name, *words, env=env, ca=ca, tail=tail)

    def doctor(self, env, address=None):
        """The findings by step, and the process."""
        command = [UMBEL, "doctor", address or self.far, "--root-certificates", self.ca]
        command += ["--hold", "10ms", "--timeout", "60", "--format", "json"]
        process = self.sandbox.run("doctor", command, env=env)
        return {found["step"]: found for found in process.json()["findings"]}, process
