"""Brings each channel post to the application once, whichever ways it arrives."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Hashable
from time import monotonic

from cotal_sync._mesh.backstop import Backstop
from cotal_sync._mesh.context import Context
from cotal_sync._mesh.leases import Copy
from cotal_sync._mesh.offers import Item, Offer, Receivers, Station, dedupe_key, warn_given_up
from cotal_sync._rules.backoff import retry_delay
from cotal_sync._rules.recent import Recent
from cotal_sync._transport.scope import Alarm, poll
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import covers

#: The bound on each handler's queue, and on the posts that nobody has claimed.
MAX_POSTS = 10_000
MAX_BYTES = 64 * 1024 * 1024
_BACKSTOP_WINDOW = 256
_POSTS_PER_MILESTONE = 1000


class _Encore(Item):
    """A post that was shown as a replay, and is still owed to the handlers that skip replays."""

    __slots__ = ()


class Board:
    def __init__(self, ctx: Context, receivers: Receivers) -> None:
        self._ctx, self._receivers = ctx, receivers
        self.backstop = Backstop(ctx, self.accept, self._backstop_demand)
        self._leases = self.backstop.feed.leases
        self._stations: list[Station] = []
        self._matches: dict[str, list[Station]] = {}
        self._open: dict[Hashable, Item] = {}
        self._handled, self._replayed = Recent(MAX_POSTS), Recent(MAX_POSTS)
        self._handled_count = 0
        #: Called many times over before a handled post is forgotten.
        self.on_milestone: Callable[[], None] = lambda: None
        #: Posts that no handler has claimed, oldest first.
        self.parked: dict[Item, None] = {}
        self._parked_bytes = 0
        self._lent: dict[Item, None] = {}
        self._retries: dict[Offer, Alarm] = {}
        self._stopping = False

    def set_stations(self, stations: list[Station]) -> None:
        self._stations, self._matches = stations, {}
        for offer in [offer for offer in self._retries if offer.station not in (None, *stations)]:
            self._retry(offer)
        for item in [item for item in self.parked if self._stations_for(item)]:
            self._unpark(item)
            self._route(item)
        self.backstop.feed.refresh()

    def accept(
        self, envelope: Json, size: int, copy: Copy | None = None, *, historical: bool = False
    ) -> None:
        key = dedupe_key(envelope)
        if key not in self._open and key not in self._handled:
            item = self._open[key] = Item("channel", envelope, key, size, copy)
            item.historical = historical
            self._route(item)
            return
        if not historical and self._was_replayed(key):
            encore = _Encore("channel", envelope, (key,), size, copy)
            if encore.key in self._open or encore.key in self._handled:
                key = encore.key
            elif self._stations_for(encore):
                self._open[encore.key] = encore
                self._route(encore)
                return
        if key in self._open:
            self._on_repeat(self._open[key], copy, historical=historical)
        elif copy:
            self._leases.ack(copy)

    def knows(self, envelope: Json) -> bool:
        key = dedupe_key(envelope)
        return key in self._open or key in self._handled

    async def make_room(self) -> None:
        """History, unlike live traffic, can wait a little for a handler that is behind."""
        await asyncio.sleep(0)
        await poll(
            lambda: all(len(s.offers) < MAX_POSTS // 2 for s in self._stations), monotonic() + 0.25
        )

    def unpark(self) -> None:
        while self.parked and self._receivers.waiting and self._lend(next(iter(self.parked))):
            self._unpark(next(iter(self.parked)))
        self.backstop.feed.refresh()

    def count_overflow(self, count: int = 1) -> None:
        self._ctx.counts["posts"] += count
        self._ctx.warn_sparingly(
            "posts-dropped",
            f"channel posts come faster than they are handled, and {self._ctx.counts['posts']} "
            "have been dropped so far; use more threads, or a durable channel",
        )

    def ack(self, offer: Offer) -> None:
        if not offer.settled:
            offer.settled = True
            self._end_offer(offer.item)

    def nak(self, offer: Offer, delay: float) -> None:
        """A post is offered again from here: a live copy cannot go back to the broker."""
        if offer.settled:
            return
        offer.settled = True
        if self._stopping:
            self._miss(offer.item)
            return
        again = Offer(offer.item, self, offer.station, offer.failures)
        if again.station:
            again.station.add(again)
        self._retries[again] = Alarm(self._ctx.scope, lambda: self._retry(again))
        self._retries[again].after(delay)

    def working(self, offer: Offer) -> None:
        if offer.item.copy:
            self._leases.renew([offer.item.copy])

    def finished(self, offer: Offer, error: BaseException | None, seconds: float) -> None:
        station = offer.station
        assert station
        station.remove(offer)
        if error is None:
            self.ack(offer)
        else:
            self._ctx.error(error)
            if not offer.settled:
                self._failed(offer, station)
        if self.backstop.bound:
            self.backstop.feed.refresh()

    def take_back(self, offer: Offer) -> None:
        item = offer.item
        if self._stopping:
            self._miss(item)
        elif item.offers > 1:
            item.offers -= 1
        else:
            item.offers = 0
            self._lent.pop(item, None)
            self._route(item)

    def stop(self) -> None:
        """Give back what a successor can have. Queued live posts exist only here, so they stay."""
        self._stopping = True
        self.backstop.feed.stop()
        for offer in list(self._retries):
            self._retry(offer)
        for station in self._stations:
            for offer in station.recall():
                if offer.item.copy:
                    self._miss(offer.item)
                else:
                    station.add(offer)
                    station.submit(offer)

    def close(self, *, exiting: bool) -> None:
        for item in self._open.values():
            running = item.offers and item not in self._lent and not exiting
            if item.copy:
                (self._leases.forget if running else self._leases.nak)(item.copy)

    def _was_replayed(self, key: Hashable) -> bool:
        if item := self._open.get(key):
            return item.historical and item not in self.parked
        return key in self._replayed

    def _on_repeat(self, item: Item, copy: Copy | None, *, historical: bool) -> None:
        if copy:
            if item.copy and item.copy.stamp.seq != copy.stamp.seq:
                self._leases.ack(item.copy)  # Stored twice. Holding the newer copy is enough.
            elif item.copy:
                self._leases.forget(item.copy)
            holds = [station.handler.max_hold for station in self._stations_for(item)]
            item.copy, copy.max_hold = copy, max(holds, default=copy.max_hold)
        if item.historical and not historical and item in self.parked:
            # Nobody saw the replay, so this copy must still reach the handlers that skip replays.
            item.historical = False
            if self._stations_for(item):
                self._unpark(item)
                self._route(item)

    def _stations_for(self, item: Item) -> list[Station]:
        channel = item.envelope["channel"]
        stations = self._matches.get(channel)
        if stations is None:
            if len(self._matches) > 4096:
                self._matches.clear()
            # A function that is registered under two matching patterns still runs once.
            matching = [s for s in self._stations if covers(s.handler.pattern, channel)]
            stations = self._matches[channel] = [
                station
                for n, station in enumerate(matching)
                if all(station.handler.function != s.handler.function for s in matching[:n])
            ]
        if item.historical or type(item) is _Encore:
            return [s for s in stations if s.handler.replay == item.historical]
        return stations

    def _route(self, item: Item) -> None:
        stations = self._stations_for(item)
        if not stations:
            if self.parked or not self._lend(item):
                self._park(item)
            return
        for station in stations:
            if item.copy is None and (
                len(station.offers) >= MAX_POSTS or station.bytes > MAX_BYTES
            ):
                item.complete = False
                self.count_overflow()
            else:
                item.offers += 1
                offer = Offer(item, self, station)
                station.add(offer)
                station.submit(offer)
        if not item.offers:
            self._release(item)

    def _lend(self, item: Item) -> bool:
        if not (self._receivers.waiting and self._receivers.give(Offer(item, self, None))):
            return False
        item.offers = 1
        self._lent[item] = None
        # An application that never acknowledges what it receives must not fill the memory.
        if len(self._lent) > min(MAX_POSTS, 1 + MAX_BYTES // item.size):
            self._release(next(iter(self._lent)))
        return True

    def _park(self, item: Item) -> None:
        self.parked[item] = None
        self._parked_bytes += item.size
        while len(self.parked) > MAX_POSTS or self._parked_bytes > MAX_BYTES:
            oldest = next(iter(self.parked))
            self._unpark(oldest)
            self._release(oldest)
            if not (oldest.copy or oldest.historical):
                self.count_overflow()

    def _unpark(self, item: Item) -> None:
        del self.parked[item]
        self._parked_bytes -= item.size

    def _failed(self, offer: Offer, station: Station) -> None:
        offer.failures += 1
        if station.gives_up(offer.failures):
            warn_given_up(self._ctx, offer.item, offer.failures)
            self.ack(offer)
        else:
            self._ctx.counts["handler_retries"] += 1
            self.nak(offer, retry_delay(offer.failures))

    def _retry(self, offer: Offer) -> None:
        self._retries.pop(offer).cancel()
        station = offer.station
        if station and not (station.removed or self._stopping):
            station.submit(offer)
            return
        if station:
            station.remove(offer)
        self.take_back(offer)

    def _miss(self, item: Item) -> None:
        item.complete = False
        if item.copy is None and not item.historical:
            self._ctx.counts["abandoned"] += 1
        self._end_offer(item)

    def _end_offer(self, item: Item) -> None:
        item.offers -= 1
        if item.offers:
            return
        if item.copy:
            (self._leases.ack if item.complete else self._leases.nak)(item.copy)
        if item.complete:
            self._remember(item)
        self._release(item)

    def _remember(self, item: Item) -> None:
        self._handled.add(item.key)
        if item.historical:
            self._replayed.add(item.key)
        self._handled_count += 1
        if not self._handled_count % _POSTS_PER_MILESTONE:
            self.on_milestone()

    def _release(self, item: Item) -> None:
        """Forget a post. Unless it was handled, a later copy of it counts as new."""
        if self._open.get(item.key) is item:
            del self._open[item.key]
        if self._lent:
            self._lent.pop(item, None)
        if item.copy in self._leases.held:
            self._leases.forget(item.copy)

    def _backstop_demand(self) -> int:
        if self._receivers.polling:
            return _BACKSTOP_WINDOW
        if not self._stations:
            return 0
        # Copies are read even behind a backlog of live posts, before dedupe forgets their ids.
        loads = (len(station.offers) for station in self._stations)
        return _BACKSTOP_WINDOW - min(len(self._leases.held), *loads)
