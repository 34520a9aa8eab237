"""A real HAProxy with the example configuration."""

import os
import shutil

from harness import ROOT
from harness.flower import is_listening


class HaProxy:
    """Balances over two replicas. `tls` is the folder in which `umbel init` left a certificate."""

    def __init__(self, sandbox, replicas, tls=None):
        program = shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "haproxy is not installed"
        port = sandbox.reserve_port()
        self.address = f"127.0.0.1:{port}"
        home = sandbox.dir(f"haproxy-{port}")
        bind = f"bind {self.address}"
        if tls:
            shutil.copy(tls / "server.pem", home)
            shutil.copy(tls / "server.key", home / "server.pem.key")
            bind += f" ssl crt {home}/server.pem alpn h2,http/1.1"
        one, two = replicas
        example = (ROOT / "deploy/haproxy.cfg").read_text()
        for theirs, ours in {
            "bind :8000 ssl crt /run/secrets/server.pem alpn h2,http/1.1": bind,
            "umbel-1:8000": one.address,
            "umbel-2:8000": two.address,
        }.items():
            assert theirs in example
            example = example.replace(theirs, ours)
        (home / "haproxy.cfg").write_text(example)
        self.process = sandbox.start("haproxy", [program, "-db", "-f", home / "haproxy.cfg"])
        self.process.wait_for(lambda: is_listening(self.address), "its listener")
