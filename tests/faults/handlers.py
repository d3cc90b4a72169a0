"""What the peers do with the numbered messages that reach them."""

import contextlib
import random
import threading
import time
import zlib
from collections import deque

from cotal_sync import EndpointStoppedError
from tests.faults.history import Handled, LargeReceived, PostHandled

#: Seconds. An agent that has said nothing gets its next question after one.
_LONGEST_DEFERRAL = 2.0


class RefusedOnPurpose(Exception):
    """A handler's planned failure."""


def checksum(padding):
    return zlib.crc32(padding.encode())


def note_if_large(journal, number, data):
    if "padding" in data:
        journal.note(LargeReceived(number, checksum(data["padding"])))


def _replies_to(question):
    """The data of each reply that a question asks for. A large question has a large answer."""
    number = question["number"]
    replies = [{"answers": number, "last": False} for _ in range(question["replies"])]
    if replies:
        replies[-1]["last"] = True
        if "padding" in question:
            replies[-1]["padding"] = question["padding"]
    return replies


class Worker:
    """A peer's handlers. ``session`` is when its endpoint's latest ``start()`` began."""

    def __init__(self, journal, actor):
        self._journal = journal
        self._actor = actor
        self.session = 0.0
        self.recent_posts = deque(maxlen=1000)

    def handle(self, delivery):
        data = delivery.data
        number = data["number"]
        # If a failed attempt were acknowledged, its message would never be noted as handled.
        if number % 499 == 0 and delivery.delivery_count == 1:
            raise RefusedOnPurpose
        note_if_large(self._journal, number, data)
        for reply in _replies_to(data):
            send = delivery.reply if reply["last"] else delivery.progress
            send(data=reply)
        self._journal.note(Handled(number, time.monotonic()))

    def handle_post(self, post):
        number = post.data["number"]
        note_if_large(self._journal, number, post.data)
        self._journal.note(PostHandled(self._actor, self.session, number, time.monotonic()))
        self.recent_posts.append(number)


def is_deferred(number):
    """Whether the agent goes idle on this question, and answers it later."""
    return number % 3 == 0


def agent_script(journal):
    """A connector ties each DM to the oldest unanswered question, which is often another one."""

    def finish(turn, answer):
        with contextlib.suppress(EndpointStoppedError):  # The run is over.
            turn.finish(data=answer)

    def take_turn(turn):
        number = turn.data["number"]
        note_if_large(journal, number, turn.data)
        *progress, answer = _replies_to(turn.data)
        for report in progress:
            turn.say(data=report)
        if is_deferred(number):
            turn.defer()
            threading.Timer(random.uniform(0, _LONGEST_DEFERRAL), finish, [turn, answer]).start()
        else:
            finish(turn, answer)
        journal.note(Handled(number, time.monotonic()))

    return take_turn
