"""Two network namespaces, joined by a link that delays every packet.

The delay is vde's wirefilter, which needs nothing of the kernel but tap devices.
"""

import os
import shutil
import sys
from collections.abc import Iterator

from bench import generator
from bench.figure import Figure, at_least
from bench.layout import ROOT, Release
from bench.servers import Umbel
from bench.workspace import MeasurementError, Workspace

# From the range kept for documentation. They exist only inside the namespaces.
_SERVER, _CLIENT = "192.0.2.1", "192.0.2.2"
_ONE_WAY_MS = 50
_MEGABYTES = 256


class Link:
    """`server` and `client` are the prefixes that run a command at either end."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        near, far = (f"umbel-bench-{os.getpid()}-{end}" for end in ("server", "client"))
        for namespace in (near, far):
            self._ip(f"netns add {namespace}")
            workspace.callback(self._ip, f"netns delete {namespace}")
        self.server, self.client = (["ip", "netns", "exec", name] for name in (near, far))

        for tap in ("near", "far"):
            self._ip(f"-n {near} tuntap add {tap} mode tap")
            self._ip(f"-n {near} link set {tap} txqueuelen 20000 up")
        hub = workspace.path / "hub"
        command = [*self.server, "vde_switch", "--hub", "--tap", "near", "--sock", hub]
        workspace.start("hub", command, piped=True).wait_for((hub / "ctl").exists, "its socket")
        command = [*self.server, "wirefilter", "-v", f"{hub}:tap://far", "-d", _ONE_WAY_MS]
        workspace.start("wirefilter", command, piped=True).wait_for(
            lambda: "LOWER_UP" in self._ip(f"-n {near} link show far"), "opening its tap device"
        )
        self._ip(f"-n {near} link set far netns {far}")
        for namespace, tap, address in ((near, "near", _SERVER), (far, "far", _CLIENT)):
            self._ip(f"-n {namespace} address add {address}/24 dev {tap}")
            self._ip(f"-n {namespace} link set {tap} up")

    def _ip(self, words: str) -> str:
        return self._workspace.start("ip", ["ip", *words.split()], piped=True).output()

    def plain_tcp(self) -> generator.Measured:
        script = [sys.executable, ROOT / "bench" / "plain_tcp.py"]
        sink = self._workspace.start("sink", [*self.server, *script, "sink", _SERVER], piped=True)
        assert sink.popen.stdout is not None
        port = sink.popen.stdout.readline().strip()
        command = [*self.client, *script, "send", _SERVER, port, _MEGABYTES]
        return generator.result(self._workspace.start("send", command, piped=True))


def upload(releases: list[Release]) -> Iterator[Figure]:
    """a node's upload at 100 ms round trip (needs root, iproute2, vde-switch, vde-wirefilter)"""
    if missing := [name for name in ("ip", "vde_switch", "wirefilter") if not shutil.which(name)]:
        raise MeasurementError(f"it needs {', '.join(missing)} on PATH")
    with Workspace() as workspace:
        link = Link(workspace)
        plain = link.plain_tcp()
        yield Figure("Round trip of the long link", "", " ms", plain["round_trip_ms"])
        yield Figure("256 MB over it by plain TCP", "", " MB/s", plain["mb_per_second"])
        for release in releases:
            with Workspace() as inner:
                server = Umbel(inner, release, host=_SERVER, prefix=link.server)
                scenario = ("upload", "--megabytes", _MEGABYTES)
                speed = generator.result(generator.start(server, *scenario, prefix=link.client))[
                    "mb_per_second"
                ]
            ratio = speed / plain["mb_per_second"]
            target = at_least(ratio, 0.7, "x")
            yield Figure(
                "A node's upload, against that", release.name, " MB/s", speed, None, ratio, target
            )
