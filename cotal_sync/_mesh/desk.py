"""What DMs and role tasks share: checks, dedupe, one handler or ``receive``, and retries."""

from __future__ import annotations

import abc
from collections.abc import Hashable

from cotal_sync._mesh.context import Context
from cotal_sync._mesh.feed import Feed
from cotal_sync._mesh.leases import Copy
from cotal_sync._mesh.offers import Item, Offer, Receivers, Station, dedupe_key, warn_given_up
from cotal_sync._rules.backoff import retry_delay
from cotal_sync._rules.recent import CAPACITY, Recent
from cotal_sync._transport.connection import Connection
from cotal_sync._wire.checks import open_envelope
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.space import Kind
from cotal_sync.errors import BadMessageError


class DurableDesk(abc.ABC):
    kind: Kind

    def __init__(
        self, ctx: Context, receivers: Receivers, stream: str, name: str, linger: float = 0
    ) -> None:
        self._ctx, self._receivers = ctx, receivers
        self.feed = Feed(ctx, stream, name, self, linger)
        self._leases = self.feed.leases
        self.station: Station | None = None
        self._stopping = False
        self._open: dict[Hashable, Item] = {}
        self._handled = Recent()
        self._failures: dict[int, int] = {}

    @abc.abstractmethod
    async def find(self, conn: Connection) -> Json: ...

    @abc.abstractmethod
    def demand(self) -> int: ...

    @abc.abstractmethod
    def _route(self, item: Item) -> None:
        """Decide what becomes of a message that is new to us."""

    @abc.abstractmethod
    def _unclaimed(self, item: Item) -> None:
        """Nobody can handle this message now."""

    def _settled(self, copy: Copy) -> None:  # noqa: B027
        """The broker will not deliver this copy's message again."""

    def on_copy(self, copy: Copy, subject: str, headers: bytes, body: bytes) -> None:
        try:
            envelope = open_envelope(self.kind, subject, headers, body)
        except BadMessageError as error:
            self._leases.term(copy)
            self._settled(copy)
            self._ctx.reject(error)
            return
        key = dedupe_key(envelope)
        if key in self._open and not self._gives_up_on(self._open[key]):
            self._on_repeat(self._open[key], copy)
        elif key in self._handled:
            self._ack_copy(copy)
        elif self._stopping:
            self._leases.nak(copy)
        else:
            item = self._open[key] = Item(self.kind, envelope, key, len(body), copy)
            self._route(item)

    def _gives_up_on(self, item: Item) -> bool:
        """Past ``max_hold``, a new copy is a new attempt: the old one may never end."""
        if item.seen and _copy_of(item).overheld:
            self._leases.forget(_copy_of(item))
            del self._open[item.key]
            return True
        return False

    def _on_repeat(self, item: Item, copy: Copy) -> None:
        held = _copy_of(item)
        if held.stamp.seq != copy.stamp.seq and held in self._leases.held:
            self._ack_copy(copy)  # Stored twice, and we still hold the first.
        else:
            self._leases.forget(held)
            copy.max_hold, item.copy = held.max_hold, copy

    def _surface(self, item: Item) -> None:
        offer = Offer(item, self, self.station)
        if self.station:
            item.offers = 1
            self.station.add(offer)
            self.station.submit(offer)
        elif not self._receivers.give(offer):
            self._unclaimed(item)

    def ack(self, offer: Offer) -> None:
        if not offer.settled:
            offer.settled = True
            self._done(offer.item)

    def nak(self, offer: Offer, delay: float) -> None:
        if not offer.settled:
            offer.settled = True
            self._hand_back(offer.item, delay)

    def working(self, offer: Offer) -> None:
        self._leases.renew([_copy_of(offer.item)])

    def finished(self, offer: Offer, error: BaseException | None, seconds: float) -> None:
        station = offer.station
        assert station
        station.remove(offer)
        station.pace.record(seconds)
        if error is None:
            self.ack(offer)
        else:
            self._ctx.error(error)
            if not offer.settled:
                offer.settled = True
                self._failed(offer.item, station)
        self.feed.refresh()

    def take_back(self, offer: Offer) -> None:
        offer.item.offers = 0
        if self._stopping:
            self._hand_back(offer.item)
        else:
            self._surface(offer.item)

    def stop(self) -> None:
        """Pull no more, and give back what has not been started."""
        self._stopping = True
        self.feed.stop()
        if self.station and self._has_successor():
            for offer in self.station.recall():
                self.take_back(offer)

    def _has_successor(self) -> bool:
        return True

    def close(self, *, exiting: bool) -> None:
        """Give back the rest. A handler that outlives the endpoint keeps its copy for a while."""
        for item in list(self._open.values()):
            if exiting or not item.offers:
                self._hand_back(item)
            else:
                self._leases.forget(_copy_of(item))

    def _failed(self, item: Item, station: Station) -> None:
        copy = _copy_of(item)
        failures = self._failures.pop(copy.stamp.seq, 0) + 1
        if station.gives_up(failures):
            self._leases.term(copy)
            self._done(item)
            warn_given_up(self._ctx, item, failures)
            return
        self._failures[copy.stamp.seq] = failures
        if len(self._failures) > CAPACITY:  # Siblings have dealt with the oldest by now.
            del self._failures[next(iter(self._failures))]
        self._ctx.counts["handler_retries"] += 1
        self._hand_back(item, 0 if self._stopping else retry_delay(failures))

    def _done(self, item: Item) -> None:
        self._open.pop(item.key, None)
        self._handled.add(item.key)
        self._ack_copy(_copy_of(item))

    def _ack_copy(self, copy: Copy) -> None:
        self._leases.ack(copy)
        self._settled(copy)
        if self._failures:
            self._failures.pop(copy.stamp.seq, None)

    def _hand_back(self, item: Item, delay: float = 0) -> None:
        if self._open.get(item.key) is item:
            del self._open[item.key]
        self._leases.nak(_copy_of(item), delay)


def _copy_of(item: Item) -> Copy:
    assert item.copy
    return item.copy
