"""The state of an endpoint from its first use to its stop, and every transition.

::

    IDLE ──open──▶ CALLER ──start──▶ PEER
                      ▲───abort_start──┘
    any of those ──request_stop──▶ STOP_REQUESTED ──drain──▶ DRAINING
                 ──close──▶ CLOSING ──finish──▶ STOPPED

Application threads make the transitions up to ``request_stop``, and the loop thread the rest.
A start after a stop makes a new ``Lifecycle``, so nothing ever leaves ``STOPPED``.
"""

from __future__ import annotations

import enum


class State(enum.IntEnum):
    """A stage of the lifecycle."""

    #: No thread and no socket.
    IDLE = enum.auto()
    #: It sends, asks and reads, but has no roster row and runs no handlers.
    CALLER = enum.auto()
    #: ``start()`` has been called, and has not failed.
    PEER = enum.auto()
    #: Only running handlers and callbacks may still use it. The loop may not know yet.
    STOP_REQUESTED = enum.auto()
    #: It takes no more tasks or posts. A private inbox is still read, as no other process can.
    DRAINING = enum.auto()
    #: It takes no messages. Handlers finish, sends are flushed, and the connection closes.
    CLOSING = enum.auto()
    STOPPED = enum.auto()


class Lifecycle:
    """The one record of an endpoint's state, which the threads and the loop share.

    A later state always wins over an earlier one, in whichever order they are entered. So no
    transition needs a lock, and a signal handler may request a stop in the middle of a start.
    """

    def __init__(self) -> None:
        self._entered = {State.IDLE}
        #: Whether the interpreter's exit asked for the stop, and the application never did.
        self.stopped_by_exit = False

    @property
    def state(self) -> State:
        return max(self._entered)

    @property
    def peer(self) -> bool:
        """Whether it is a peer, or was one when it began to stop."""
        return State.PEER in self._entered

    @property
    def stop_requested(self) -> bool:
        return _STOP_REQUESTED in self._entered

    @property
    def draining(self) -> bool:
        return _DRAINING in self._entered

    @property
    def closing(self) -> bool:
        return _CLOSING in self._entered

    def open(self) -> None:
        self._entered.add(State.CALLER)

    def start(self) -> None:
        self._entered.add(State.PEER)

    def abort_start(self) -> None:
        self._entered.discard(State.PEER)

    def request_stop(self, *, exiting: bool = False) -> None:
        self.stopped_by_exit = exiting and not self.stop_requested
        self._entered.add(State.STOP_REQUESTED)

    def drain(self) -> None:
        self._entered.add(State.DRAINING)

    def close(self) -> None:
        self._entered.add(State.CLOSING)

    def finish(self) -> None:
        self._entered.update((State.DRAINING, State.CLOSING, State.STOPPED))


# These are read for every message, and before Python 3.12 looking up an enum member is slow.
_STOP_REQUESTED = State.STOP_REQUESTED
_DRAINING = State.DRAINING
_CLOSING = State.CLOSING
