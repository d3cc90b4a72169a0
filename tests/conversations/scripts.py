"""What the tests of agents share."""

import json
import re
import threading

from cotal_sync._wire.messages import read_message
from tests.support import MAX_WAIT, Seen


def texts(replies):
    return [reply.text for reply in replies]


class Paused:
    """A script that says "on it", and answers once it is let go."""

    def __init__(self):
        self.began, self.go = Seen(), threading.Event()

    def __call__(self, turn):
        turn.say("on it")
        self.began(turn)
        self.go.wait(2 * MAX_WAIT)
        return f"answer to: {turn.text}"


class Deferring:
    """A script that says "on it" and goes idle, as an agent does to wait for a colleague."""

    def __init__(self):
        self.requests = Seen()

    def __call__(self, turn):
        turn.say("on it")
        turn.defer()
        self.requests(turn)


class Puppet:
    """A stand-in for an agent whose every DM and status the test writes itself."""

    def __init__(self, mesh, name="claude", **options):
        self.endpoint = mesh.endpoint(name, meta={"connector": "puppet"}, **options)
        self.heard = Seen()
        # A handler is shown no note, so this reads the message as it is on the wire.
        self.endpoint.on_dm(lambda dm: self.heard(_raw(dm)))
        self.endpoint.set_status("idle")
        self.endpoint.start()

    def code(self, number=1):
        """The code that the message with this number asks for."""
        return re.search(r"\[(\w+) done\]", self.heard.wait(number)[number - 1].text)[1]

    def say(self, text=None, **options):
        return self.endpoint.unicast(self.heard.wait()[-1].sender.id, text, **options)


def _raw(delivery):
    return read_message(json.loads(delivery._attempt.inbound.frame[1]))
