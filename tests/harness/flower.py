"""Stock Flower's long-running programs."""

import socket


def supernode_command(sandbox, release, partition, partitions):
    """All but the SuperLink's address, which `umbel node` supplies."""
    port = sandbox.reserve_port()
    if release.minor >= 35:
        listener = ["--host", "127.0.0.1", "--port", port]
    else:
        listener = ["--clientappio-api-address", f"127.0.0.1:{port}"]
    config = f"partition-id={partition} num-partitions={partitions}"
    return ["flower-supernode", "--insecure", *listener, "--node-config", config]


def start_supernode(sandbox, release, address, partition, partitions, env=None, name="node"):
    command = [*supernode_command(sandbox, release, partition, partitions), "--superlink", address]
    return sandbox.start(f"{name}-{partition}", command, release=release, env=env)


def start_superexec(sandbox, release, address):
    """The program that claims runs from a server with --isolation process."""
    flags = ["--runtime-api-address" if release.minor >= 36 else "--appio-api-address", address]
    if release.minor <= 37:
        flags += ["--plugin-type", "serverapp"]
    return sandbox.start("superexec", ["flower-superexec", "--insecure", *flags], release=release)


def is_listening(address):
    host, port = address.rsplit(":", 1)
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


class StockSuperLink:
    """The server that Umbel replaces, or `program` on its command line, ready for calls."""

    def __init__(self, sandbox, release, *flags, program="flower-superlink"):
        if release.speaks_http:
            port = sandbox.reserve_port()
            self.fleet = self.control = self.runtime = f"127.0.0.1:{port}"
            flags += ("--host", "127.0.0.1", "--port", port)
            flags += ("--disable-runtime-dependency-installation",)
        else:
            self.fleet, self.control, self.runtime = (
                f"127.0.0.1:{sandbox.reserve_port()}" for _ in range(3)
            )
            flags += ("--fleet-api-address", self.fleet, "--control-api-address", self.control)
            flags += ("--serverappio-api-address", self.runtime)
        command = [program, "--insecure", *flags]
        self.process = sandbox.start("superlink", command, release=release)
        self.addresses = {self.fleet, self.control, self.runtime}
        self.process.wait_for(lambda: all(map(is_listening, self.addresses)), "its listeners")
