"""A loopback relay that delays every byte, as a long link does, without limiting throughput."""

import contextlib
import queue
import socket
import threading
import time


class SlowLink:
    """A relay to a broker. ``round_trip`` is in seconds, and can be changed at any time.

    Once ``is_cut`` is set, bytes vanish and the connections stay open.
    """

    def __init__(self, port, round_trip):
        self.round_trip = round_trip
        self.is_cut = False
        self._target = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"nats://127.0.0.1:{self._listener.getsockname()[1]}"
        _spawn(self._accept)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    broker = socket.create_connection(("127.0.0.1", self._target))
                except OSError:
                    client.close()
                    continue
                for source, sink in ((client, broker), (broker, client)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    chunks = queue.SimpleQueue()
                    _spawn(self._read, source, chunks)
                    _spawn(self._write, sink, chunks)

    def _read(self, source, chunks):
        with contextlib.suppress(OSError):
            while chunk := source.recv(65536):
                if not self.is_cut:
                    chunks.put((time.monotonic() + self.round_trip / 2, chunk))
        chunks.put(None)

    def _write(self, sink, chunks):
        with contextlib.suppress(OSError), sink:
            for due, chunk in iter(chunks.get, None):
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(chunk)
            sink.shutdown(socket.SHUT_RDWR)


def _spawn(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()
