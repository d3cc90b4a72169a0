"""What happened in a run: the events, and the append-only files that hold them.

Times are ``time.monotonic()``, which the processes of one machine share.
"""

import ast
import os
import sys
from collections import defaultdict
from typing import NamedTuple, get_type_hints

TASK_CALLS = ("anycast", "ask_role", "role_turn")
POST_CALLS = ("live_post", "durable_post")
QUESTION_CALLS = ("ask", "ask_role", "peer_turn", "role_turn", "agent_turn")

_NUMBERS_EACH = 10**8


def first_number(thread):
    """Each calling thread has a range of numbers for its messages."""
    return thread * _NUMBERS_EACH


def thread_of(number):
    return number // _NUMBERS_EACH


class Issued(NamedTuple):
    """A thread made one call for each of ``count`` numbers."""

    first: int
    count: int


class Settled(NamedTuple):
    """A numbered call ended. ``outcome`` is ``ok`` or an error's code."""

    actor: str
    number: int
    call: str
    outcome: str
    #: ``yes`` with a receipt or an answer, ``no`` if the error rules it out, or ``maybe``.
    stored: str
    #: The receipt's stream sequence, or 0.
    seq: int
    deadline: float
    #: The call ended between these two times.
    open_at: float
    at: float


class Answered(NamedTuple):
    """An ask for ``number`` returned the answer to ``answers``."""

    number: int
    answers: int
    asked: str
    by: str


class NotFound(NamedTuple):
    """The call for ``number`` raised ``UnknownPeerError`` for the peer with this address."""

    number: int
    peer: str


class TurnEnded(NamedTuple):
    """A turn is ``done``, ``failed`` or ``guessed``. ``seqs`` are its replies', as they came."""

    number: int
    state: str
    seqs: tuple
    began: float
    at: float


class Withdrawn(NamedTuple):
    """A turn's ``cancel()`` has returned True, so its question must never be handled."""

    number: int


class LargeSent(NamedTuple):
    """A large message is about to be sent."""

    number: int
    checksum: int


class LargeReceived(NamedTuple):
    """A large message has arrived, or the answer that repeats it."""

    number: int
    checksum: int


class PostHandled(NamedTuple):
    """A member's handler had a post. ``session`` is when that member's ``start()`` began."""

    actor: str
    session: float
    number: int
    at: float


class Handled(NamedTuple):
    """A handler is about to return, having done everything else."""

    number: int
    at: float


class LifecycleCall(NamedTuple):
    """A ``start()``, ``stop()`` or ``reconnect()`` ended."""

    actor: str
    call: str
    outcome: str
    began: float
    deadline: float
    at: float


class Starved(NamedTuple):
    """A thread that should have woken at ``began`` did not run until ``at``."""

    actor: str
    began: float
    at: float


class Heartbeat(NamedTuple):
    """A presence row reached the broker, between ``at - delay`` and ``at``."""

    peer: str
    status: str
    at: float
    #: The whole seconds by which its stamp was ahead.
    skew: int = 0
    #: The seconds from its writing until the auditor had it. A frozen node can hold it up.
    delay: float = 0.0


class Rebound(NamedTuple):
    """An actor's presence watch had been silent for a TTL, and was bound again."""

    actor: str
    at: float


class StillOnline(NamedTuple):
    """An actor's roster went on showing a peer that had been cut off for a minute."""

    actor: str
    peer: str


class ReportedOffline(NamedTuple):
    """An actor had an ``offline`` event for a peer."""

    actor: str
    peer: str
    at: float


class Usage(NamedTuple):
    """What a process holds, over what it held before it had an endpoint."""

    actor: str
    #: ``idle`` while still connected after the last message, then ``stopped``.
    phase: str
    threads: int
    descriptors: int
    objects: int
    megabytes: int


class Injected(NamedTuple):
    """A fault lasted from ``began`` to ``at``."""

    kind: str
    target: str
    began: float
    at: float


class Unexpected(NamedTuple):
    """Something that no fault excuses, such as a foreign exception or an endpoint left stuck."""

    actor: str
    what: str


_EVENTS = (
    *(Issued, Settled, Answered, TurnEnded, LargeSent, LargeReceived, PostHandled, Handled),
    *(LifecycleCall, Starved, Heartbeat, Rebound, StillOnline, ReportedOffline),
    *(NotFound, Withdrawn, Usage, Injected, Unexpected),
)
_PARSERS = {str: sys.intern, int: int, float: float, tuple: ast.literal_eval}


class Journal:
    """One process's events. Each is one unbuffered write, so SIGKILL loses none that was noted."""

    def __init__(self, folder, actor):
        path = os.path.join(folder, f"{actor}-{os.getpid()}.events")
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def note(self, event):
        fields = [f"{value:.4f}" if type(value) is float else str(value) for value in event]
        line = "\t".join([type(event).__name__, *fields]).replace("\n", " | ")
        os.write(self._fd, f"{line}\n".encode())

    def close(self):
        os.close(self._fd)


class History:
    """Events by their type: ``history[Handled]`` is a list."""

    def __init__(self, events=()):
        self._events = defaultdict(list)
        for event in events:
            self._events[type(event)].append(event)

    def __getitem__(self, kind):
        return self._events[kind]

    @classmethod
    def read(cls, folder):
        return cls(event for path in sorted(folder.glob("*.events")) for event in _read(path))


def _read(path):
    shapes = {
        kind.__name__: (kind, [_PARSERS[hint] for hint in get_type_hints(kind).values()])
        for kind in _EVENTS
    }
    with path.open(encoding="utf-8", errors="replace", newline="\n") as lines:
        for line in lines:
            if line.endswith("\n"):  # SIGKILL can tear the last one.
                name, _, rest = line[:-1].partition("\t")
                kind, parsers = shapes[name]
                fields = rest.split("\t", len(parsers) - 1)
                yield kind(*[parse(field) for parse, field in zip(parsers, fields, strict=True)])
