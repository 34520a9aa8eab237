"""An HTTP proxy that knows only CONNECT, like the one that is a site's way out.

It needs nothing but Python, so it also runs as a script, as in a network namespace:

    python connect_proxy.py --host 10.0.0.1 --port 3128 --credentials site:secret

The script prints its address, and then the target and the status of each request.
"""

from __future__ import annotations

import argparse
import base64
import contextlib
import socket
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from urllib.parse import quote


class ConnectProxy:
    """Serves from its own threads until it is closed.

    `credentials` is the USER:PASSWORD that it demands. `routes` maps each HOST:PORT that it allows
    to the HOST:PORT that it then dials; without it, every target is dialled as it is.
    """

    def __init__(
        self,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        credentials: str | None = None,
        routes: Mapping[str, str] | None = None,
        on_request: Callable[[str, int], None] = lambda _target, _status: None,
    ) -> None:
        self._listener = socket.create_server((host, port))
        self.address = f"{host}:{self._listener.getsockname()[1]}"
        # The target and the status of each request so far.
        self.requests: list[tuple[str, int]] = []
        self._credentials = credentials
        self._routes = routes
        self._on_request = on_request
        self._open: set[socket.socket] = set()
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()

    @property
    def url(self) -> str:
        """The value for https_proxy, with the credentials."""
        login = f"{quote(self._credentials, safe=':')}@" if self._credentials else ""
        return f"http://{login}{self.address}"

    def cut(self) -> None:
        """End every open tunnel."""
        for stream in self._open.copy():
            _shut(stream, socket.SHUT_RDWR)

    def close(self) -> None:
        _shut(self._listener, socket.SHUT_RDWR)
        self._accepting.join()
        self._listener.close()
        self.cut()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near: socket.socket) -> None:
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError, ValueError):
            self._own(near, stack)
            method, target, headers = _read_request(near)
            status = self._judge(method, target, headers)
            if status == HTTPStatus.OK:
                host, _, port = (self._routes or {}).get(target, target).rpartition(":")
                try:
                    far = socket.create_connection((host.strip("[]"), int(port)))
                except OSError:
                    status = HTTPStatus.BAD_GATEWAY
            self.requests.append((target, status.value))
            self._on_request(target, status.value)
            near.sendall(f"HTTP/1.1 {status.value} {status.phrase}\r\n\r\n".encode())
            if status == HTTPStatus.OK:
                self._own(far, stack)
                back = threading.Thread(target=_pump, args=(far, near), daemon=True)
                back.start()
                _pump(near, far)
                back.join()

    def _own(self, stream: socket.socket, stack: contextlib.ExitStack) -> None:
        stack.enter_context(stream)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._open.add(stream)
        stack.callback(self._open.discard, stream)

    def _judge(self, method: str, target: str, headers: dict[str, str]) -> HTTPStatus:
        if method != "CONNECT":
            return HTTPStatus.METHOD_NOT_ALLOWED
        if self._credentials:
            wanted = f"Basic {base64.b64encode(self._credentials.encode()).decode()}"
            if headers.get("proxy-authorization") != wanted:
                return HTTPStatus.PROXY_AUTHENTICATION_REQUIRED
        if self._routes is not None and target not in self._routes:
            return HTTPStatus.FORBIDDEN
        return HTTPStatus.OK


def _read_request(stream: socket.socket) -> tuple[str, str, dict[str, str]]:
    """Reads byte by byte, so that what follows the head is left for the tunnel."""
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := stream.recv(1)):
        head += byte
    first, *lines = head.decode("latin-1").split("\r\n")
    method, target, _ = first.split()
    fields = (line.partition(":") for line in lines)
    return method, target, {name.lower(): value.strip() for name, _, value in fields}


def _pump(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    _shut(sink, socket.SHUT_WR)


def _shut(stream: socket.socket, how: int) -> None:
    with contextlib.suppress(OSError):
        stream.shutdown(how)


def main() -> None:
    parser = argparse.ArgumentParser(description="An HTTP proxy that knows only CONNECT.")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--credentials", metavar="USER:PASSWORD")
    parser.add_argument(
        "--route",
        action="append",
        metavar="HOST:PORT[=HOST:PORT]",
        help="allow only such targets, and dial the second address for the first; may be repeated",
    )
    args = parser.parse_args()
    pairs = [route.split("=") for route in args.route or ()]
    proxy = ConnectProxy(
        host=args.host,
        port=args.port,
        credentials=args.credentials,
        routes={pair[0]: pair[-1] for pair in pairs} or None,
        on_request=lambda target, status: print(f"{target} {status}\n", end="", flush=True),
    )
    print(f"listening on {proxy.address}", flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    main()
