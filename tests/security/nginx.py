"""A real nginx with the example configuration."""

import os
import shutil

from harness import ROOT
from harness.flower import is_listening

_SURROUNDINGS = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log access.log;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    uwsgi_temp_path temp;
    scgi_temp_path temp;
    include umbel.conf;
}
"""


class Nginx:
    """Forwards from `address` to `server`. Only the example's addresses and paths are changed."""

    def __init__(self, sandbox, server):
        program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "nginx is not installed"
        self.address = f"127.0.0.1:{sandbox.reserve_port()}"
        self._dir = sandbox.dir("nginx")
        example = (ROOT / "deploy/nginx.conf").read_text()
        for theirs, ours in {
            "127.0.0.1:8000": server.address,
            "listen 443": f"listen {self.address}",
            "/etc/umbel": str(server.dir),
        }.items():
            assert theirs in example
            example = example.replace(theirs, ours)
        (self._dir / "umbel.conf").write_text(example)
        (self._dir / "nginx.conf").write_text(_SURROUNDINGS)
        command = [program, "-p", self._dir, "-c", self._dir / "nginx.conf", "-e", "stderr"]
        process = sandbox.start("nginx", command)
        process.wait_for(lambda: is_listening(self.address), "its listener")

    @property
    def access_log(self):
        return (self._dir / "access.log").read_text()
