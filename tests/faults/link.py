"""A TCP relay on loopback that misbehaves on request."""

import contextlib
import socket
import threading
import time

from harness import wait_until

UP, DOWN = "to the server", "to the node"


class Trap:
    """Springs once, on the first piece of data that `matches`. `action` returns what goes on."""

    def __init__(self, direction, matches, action):
        self.direction = direction
        self.matches = matches
        self.action = action
        self.sprung = False

    def wait(self):
        wait_until(lambda: self.sprung, f"the awaited data on its way {self.direction}")


class Link:
    """The network between one node and the server, which sees the node at the address `source`."""

    def __init__(self, server_port, source):
        self._server = ("127.0.0.1", server_port)
        self._source = source
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._lock = threading.Lock()
        self._sockets = set()
        self._swallowed = set()
        self._traps = []
        self._is_down = False
        self._released = threading.Event()
        self.refusals = 0
        # The bytes that have been passed on.
        self.moved = {UP: 0, DOWN: 0}
        # In each direction of each connection. The kernel's buffers lie in front of this.
        self.bytes_per_second = None
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.release()
        _shut(self._listener)
        self._listener.close()
        self.cut()

    def cut(self):
        """Close the open connections."""
        for end in list(self._sockets):
            _shut(end)

    @contextlib.contextmanager
    def down(self):
        """Close the open connections, and each new one at once."""
        self._is_down = True
        self.cut()
        try:
            yield
        finally:
            self._is_down = False

    def black_hole(self):
        """The open connections stay open and carry nothing more. New ones work."""
        self._swallowed |= self._sockets

    @contextlib.contextmanager
    def partitioned(self):
        """Neither end hears that the open connections are dead, and new ones fail."""
        self._is_down = True
        self.black_hole()
        try:
            yield
        finally:
            self._is_down = False

    def lose(self, direction, marker):
        """Close the connection in place of delivering the next data with `marker` in it."""
        return self._set(Trap(direction, lambda data: marker in data, _break))

    def break_after(self, direction, count):
        """Close the connection that carries the `count`th byte from now."""
        return self._set(Trap(direction, _byte(count), _break))

    def delay(self, direction, marker):
        """Keep back the next data with `marker` in it until `release`."""
        return self._keep_back(direction, lambda data: marker in data)

    def delay_after(self, direction, count):
        """Keep back the `count`th byte from now until `release`."""
        return self._keep_back(direction, _byte(count))

    def _keep_back(self, direction, matches):
        self._released.clear()

        def keep_back(data):
            self._released.wait()
            return data

        return self._set(Trap(direction, matches, keep_back))

    def garble(self, direction, marker):
        """Reverse the next `marker`."""
        return self._set(
            Trap(direction, lambda data: marker in data, lambda d: d.replace(marker, marker[::-1]))
        )

    def release(self):
        self._released.set()

    def _set(self, trap):
        self._traps.append(trap)
        return trap

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                node, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(node,), daemon=True).start()

    def _serve(self, node):
        with node, contextlib.suppress(OSError):
            if self._is_down:
                self.refusals += 1
                return
            with socket.create_connection(self._server, source_address=(self._source, 0)) as server:
                ends = {node, server}
                for end in ends:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets |= ends
                back = threading.Thread(target=self._pump, args=(server, node, DOWN), daemon=True)
                back.start()
                self._pump(node, server, UP)
                back.join()
                self._sockets -= ends
                self._swallowed -= ends

    def _pump(self, source, sink, direction):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if source in self._swallowed:
                    continue
                if trap := self._spring(direction, data):
                    data = trap.action(data)
                sink.sendall(data)
                with self._lock:
                    self.moved[direction] += len(data)
                if self.bytes_per_second:
                    time.sleep(len(data) / self.bytes_per_second)
        # A black hole hides the end of a connection too.
        if source not in self._swallowed:
            _shut(source)
            _shut(sink)

    def _spring(self, direction, data):
        with self._lock:
            for trap in self._traps:
                if not trap.sprung and trap.direction == direction and trap.matches(data):
                    trap.sprung = True
                    return trap
        return None


def _byte(count):
    def is_reached(data):
        nonlocal count
        count -= len(data)
        return count <= 0

    return is_reached


def _break(_data):
    raise ConnectionAbortedError


def _shut(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
