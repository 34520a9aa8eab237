"""One TCP connection with the system's defaults: `sink HOST`, or `send HOST PORT MEGABYTES`."""

import json
import socket
import sys
import time

_PATIENCE = 120


def sink(host: str) -> None:
    with socket.create_server((host, 0)) as listener:
        listener.settimeout(_PATIENCE)
        print(listener.getsockname()[1], flush=True)
        connection, _ = listener.accept()
    with connection:
        connection.sendall(connection.recv(1))
        buffer = bytearray(1 << 20)
        while connection.recv_into(buffer):
            pass


def send(host: str, port: int, megabytes: int) -> None:
    megabyte = bytes(1_000_000)
    with socket.create_connection((host, port), timeout=_PATIENCE) as connection:
        pinged = time.monotonic()
        connection.sendall(b"?")
        connection.recv(1)
        started = time.monotonic()
        for _ in range(megabytes):
            connection.sendall(megabyte)
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)
        speed = megabytes / (time.monotonic() - started)
    print(json.dumps({"round_trip_ms": 1e3 * (started - pinged), "mb_per_second": speed}))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["sink", host]:
            sink(host)
        case ["send", host, port, megabytes]:
            send(host, int(port), int(megabytes))
        case _:
            sys.exit(__doc__)
