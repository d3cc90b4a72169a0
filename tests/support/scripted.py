"""A connection whose broker is the test, for frames that a real one sends only rarely."""

import asyncio
import functools

from cotal_sync._nats.client import Server
from cotal_sync._nats.connection import Connection


def on_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


class ScriptedSocket:
    """The socket under ``conn``, which records what is written and is fed by the test."""

    server = Server("nats://scripted")

    def __init__(self, **info):
        self.info = {"jetstream": True} | info
        self.aborted = False
        self.incomplete = 0
        self.stuck = 0
        self.writes = []
        self.reported = []
        self.write = self.writes.append
        self.conn = Connection(self, "_INBOX", self.reported.append)

    def attach(self, on_bytes, on_lost):
        self.feed = on_bytes
        self.lose = on_lost

    def announced(self, address):
        return Server(f"nats://{address}")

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
