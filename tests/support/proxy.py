"""A loopback proxy in front of a broker, which can stall, cut, filter and record the link."""

import contextlib
import socket
import threading
import time
from typing import NamedTuple


class Frame(NamedTuple):
    """One NATS frame: ``connection`` counts from 0, and ``body`` includes any headers."""

    connection: int
    op: str
    subject: str
    line: bytes
    body: bytes


class Proxy:
    """A proxy for one broker, which records the frames that are ``sent`` and ``received``.

    ``to_broker`` and ``to_client`` map a frame to True (pass), False (drop) or other bytes.
    """

    def __init__(self, port):
        self._rate = None
        self._target = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"nats://127.0.0.1:{self.port}"
        self.sent = []
        self.received = []
        self.to_broker = self.to_client = lambda frame: True
        self.connections = 0
        self._refusing = False
        self._closed = False
        self._flowing = {"up": threading.Event(), "down": threading.Event()}
        self._lock = threading.Lock()
        self._sockets = []
        self.resume()
        self._threads = [threading.Thread(target=self._accept, daemon=True)]
        self._threads[0].start()

    def published(self, prefix=""):
        """What clients have published, on subjects that start with ``prefix``."""
        return [f for f in self.sent if f.op.endswith("PUB") and f.subject.startswith(prefix)]

    def stall(self, *directions):
        """Hold frames going ``up`` to the broker, ``down`` to the client, or by default both."""
        for direction in directions or self._flowing:
            self._flowing[direction].clear()

    def cut(self, refuse=False):
        """Drop every connection, with what it held. With ``refuse``, new ones too until resume."""
        with self._lock:
            self._refusing = refuse
            sockets = self._sockets
            self._sockets = []
        for sock in sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def throttle(self, bytes_per_second):
        self._rate = bytes_per_second

    def resume(self):
        self._refusing = False
        for flowing in self._flowing.values():
            flowing.set()

    def close(self):
        self._closed = True
        socket.create_connection(("127.0.0.1", self.port)).close()
        self._threads[0].join()
        self.cut()
        self.resume()
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            with self._lock, contextlib.suppress(OSError):
                if not (self._refusing or self._closed):
                    self._bridge(client, socket.create_connection(("127.0.0.1", self._target)))
                    continue
            client.close()
            if self._closed:
                return

    def _bridge(self, client, broker):
        number = self.connections
        self.connections += 1
        self._sockets += [client, broker]
        for source, sink, direction in ((client, broker, "up"), (broker, client, "down")):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            thread = threading.Thread(
                target=self._pump, args=(number, source, sink, direction), daemon=True
            )
            self._threads.append(thread)
            thread.start()

    def _pump(self, number, source, sink, direction):
        up = direction == "up"
        with contextlib.suppress(OSError), source.makefile("rb") as reader:
            while (line := reader.readline()).endswith(b"\n"):
                words = line.decode("latin-1").split() or [""]
                sized = words[0] in ("PUB", "HPUB", "MSG", "HMSG")
                rest = reader.read(int(words[-1]) + 2) if sized else b""
                frame = Frame(number, words[0], "".join(words[1:2]), line, rest[:-2])
                (self.sent if up else self.received).append(frame)
                verdict = (self.to_broker if up else self.to_client)(frame)
                self._flowing[direction].wait()
                if verdict:
                    sink.sendall(line + rest if verdict is True else verdict)
                if self._rate:
                    time.sleep(len(line + rest) / self._rate)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()
