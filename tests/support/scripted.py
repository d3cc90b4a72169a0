"""A connection whose broker is the test, for frames that a real one sends only rarely."""

import asyncio
import contextlib
import functools

from cotal_sync._nats.client import NatsClient, Server
from cotal_sync._nats.connection import Connection


def on_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


class ScriptedSocket:
    """A stand-in for the socket and transport under ``conn``, with the real client and parser.

    It records what is written, and is fed by the test.
    """

    server = Server("nats://scripted")

    def __init__(self, **info):
        self.info = {"jetstream": True} | info
        self.aborted = False
        self.received = 0
        self.mid_message = False
        self.stuck = 0
        self.writes = []
        self.reported = []
        self.write = self.writes.append
        self.transport = self
        self.client = NatsClient(self)
        self.conn = Connection(self, "_INBOX", self.reported.append)

    def feed(self, data):
        self.received += len(data)
        with contextlib.suppress(StopIteration):  # Parsing never waits, so one step ends it.
            self.client.parser.parse(data).send(None)

    def unsent(self):
        return self.stuck

    def abort(self):
        self.aborted = True

    async def lines(self):
        """The lines written since the last call, each as its words."""
        await asyncio.sleep(0)
        text = b"".join(self.writes).decode()
        self.writes.clear()
        return [line.split(" ") for line in text.splitlines()]

    def send(self, subject, sid, body="", reply="", headers=""):
        route = " ".join(filter(None, (subject, sid, reply)))
        sizes = f"{len(headers)} {len(headers) + len(body)}"
        self.feed(f"HMSG {route} {sizes}\r\n{headers}{body}\r\n".encode())

    def refuse(self, what, subject):
        self.feed(f"-ERR 'Permissions Violation for {what} to \"{subject}\"'\r\n".encode())
