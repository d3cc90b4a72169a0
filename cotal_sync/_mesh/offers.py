"""Messages on their way to the application, and the two ways there: handlers and ``receive``."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Hashable
from time import monotonic
from typing import Any, Protocol

from cotal_sync._mesh.context import Context
from cotal_sync._mesh.leases import Copy
from cotal_sync._mesh.ports import Handler, Outcome, WorkQueue
from cotal_sync._rules.pace import Pace
from cotal_sync._transport.scope import Alarm
from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.space import Kind
from cotal_sync.errors import CotalError, CotalTimeoutError

# For this long after a receive() call, the application counts as one that polls.
_POLLING = 1.0
_LONGEST_KEY = 256


def dedupe_key(envelope: Json) -> Hashable:
    """It holds the sender, so that no peer can shadow another. An empty id is no key."""
    if not envelope["id"]:
        return object()
    key = f"{envelope['from']['id']} {envelope['id']}"
    # Thousands of keys are remembered, and a peer chooses how long its ids are.
    return key if len(key) <= _LONGEST_KEY else hashlib.sha256(jsontext.dump(key)).digest()


class Item:
    """One message, however many copies of it have arrived."""

    __slots__ = (
        *("kind", "envelope", "key", "size", "copy"),
        *("historical", "offers", "complete", "seen"),
    )

    def __init__(
        self, kind: Kind, envelope: Json, key: Hashable, size: int, copy: Copy | None
    ) -> None:
        self.kind, self.envelope, self.key, self.size, self.copy = kind, envelope, key, size, copy
        self.historical = False
        #: Offers of it that have not ended.
        self.offers = 0
        #: False once somebody who should have had it has missed it.
        self.complete = True
        #: Whether the application has had it in its hands.
        self.seen = False


class Desk(Protocol):
    """Where an offer is settled. Only the first verdict on an offer counts."""

    def ack(self, offer: Offer) -> None: ...

    def nak(self, offer: Offer, delay: float) -> None: ...

    def working(self, offer: Offer) -> None: ...

    def finished(self, offer: Offer, error: BaseException | None, seconds: float) -> None:
        """The handler has returned or raised."""

    def take_back(self, offer: Offer) -> None:
        """The offer never reached the application."""


class Offer:
    """One handing of an item to one handler, or to one ``receive`` call."""

    __slots__ = ("item", "desk", "station", "since", "failures", "settled")

    def __init__(self, item: Item, desk: Desk, station: Station | None, failures: int = 0) -> None:
        self.item, self.desk, self.station, self.failures = item, desk, station, failures
        self.since = monotonic()
        self.settled = False


class Station:
    """A handler, its threads, and the offers that are queued for it or running."""

    def __init__(self, handler: Handler, queue: WorkQueue[Offer]) -> None:
        self.handler, self.queue = handler, queue
        self.offers: dict[Offer, None] = {}
        self.bytes = 0
        self.pace = Pace()
        self.removed = False

    def add(self, offer: Offer) -> None:
        self.offers[offer] = None
        self.bytes += offer.item.size

    def submit(self, offer: Offer) -> None:
        item = offer.item
        if item.copy:
            item.copy.max_hold = self.handler.max_hold
        ordered = self.queue.threads > 1 and item.kind != "anycast"
        self.queue.submit(offer, item.envelope["from"]["id"] if ordered else None)

    def remove(self, offer: Offer) -> None:
        del self.offers[offer]
        self.bytes -= offer.item.size

    def recall(self) -> list[Offer]:
        """Take back the offers that have not started, oldest first."""
        queued = set(self.queue.recall())
        offers = [offer for offer in self.offers if offer in queued]
        for offer in offers:
            self.remove(offer)
        return offers

    def gives_up(self, failures: int) -> bool:
        return self.handler.max_attempts is not None and failures >= self.handler.max_attempts


def warn_given_up(ctx: Context, item: Item, failures: int) -> None:
    ctx.counts["given_up"] += 1
    ctx.warn(
        "max-attempts",
        f"dropped message {item.envelope['id'][:64]!r} after {failures} failed attempt(s)",
        message_id=item.envelope["id"],
    )


class Receivers:
    """The ``receive`` calls that are waiting, oldest first."""

    def __init__(self, ctx: Context, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self.waiting: dict[Outcome, float] = {}
        self._last_call = -_POLLING
        self._deadlines = Alarm(ctx.scope, self._expire)
        self._idle = Alarm(ctx.scope, self._check_idle)

    @property
    def polling(self) -> bool:
        return bool(self.waiting) or monotonic() - self._last_call < _POLLING

    def add(self, outcome: Outcome, deadline: float) -> None:
        self.waiting[outcome] = deadline
        self._deadlines.at(deadline)

    def give(self, offer: Offer) -> bool:
        while self.waiting:
            outcome = next(iter(self.waiting))
            self.remove(outcome)
            if outcome.succeed(offer):
                return True
        return False

    def remove(self, outcome: Any) -> None:
        if self.waiting.pop(outcome, None) is not None:
            self._last_call = monotonic()
            self._idle.after(_POLLING)
            self._on_change()

    def fail_all(self, error: CotalError) -> None:
        for outcome in list(self.waiting):
            self.remove(outcome)
            outcome.fail(copy.copy(error))

    def _expire(self) -> None:
        now = monotonic()
        for outcome, deadline in list(self.waiting.items()):
            if deadline <= now:
                self.remove(outcome)
                outcome.fail(CotalTimeoutError("no message arrived in time"))
            else:
                self._deadlines.at(deadline)

    def _check_idle(self) -> None:
        if not self.polling:
            self._on_change()
        elif not self.waiting:
            self._idle.at(self._last_call + _POLLING)
