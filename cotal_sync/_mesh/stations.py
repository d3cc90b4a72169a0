"""Keeps one station for each registered handler."""

from __future__ import annotations

from collections.abc import Iterable
from time import monotonic

from cotal_sync._mesh.context import Context
from cotal_sync._mesh.offers import Station
from cotal_sync._mesh.ports import Handler
from cotal_sync._wire.space import Kind


class Stations:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._by_slot: dict[tuple[str, ...], Station] = {}
        #: Also those whose handler was removed while it was still running.
        self.all: list[Station] = []

    def of_kind(self, kind: Kind) -> list[Station]:
        return [station for slot, station in self._by_slot.items() if slot[0] == kind]

    def update(self, handlers: Iterable[Handler]) -> list[Station]:
        """Returns the stations that have lost their handler. A replaced one keeps its queue."""
        previous, self._by_slot = self._by_slot, {}
        self.all = [station for station in self.all if station.offers or not station.removed]
        for handler in handlers:
            station = previous.pop(handler.slot, None)
            if station is None:
                station = Station(handler, self._ctx.host.handler_queue(handler.threads))
                self.all.append(station)
            station.handler, station.queue.threads = handler, handler.threads
            self._by_slot[handler.slot] = station
        for station in previous.values():
            station.removed = True
            station.queue.close()
        return list(previous.values())

    @property
    def load(self) -> int:
        return sum(len(station.offers) for station in self.all)

    @property
    def oldest_age(self) -> float:
        now = monotonic()
        return max((now - next(iter(s.offers)).since for s in self.all if s.offers), default=0.0)
