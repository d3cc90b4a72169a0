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
        self._is_open = False
        #: Whether it is a peer, or was one when it began to stop.
        self.peer = False
        #: Each of these four says that its state has been entered, and is never cleared.
        self.stop_requested = False
        self.draining = False
        self.closing = False
        self._is_stopped = False
        #: Whether the interpreter's exit asked for the stop, and the application never did.
        self.stopped_by_exit = False

    @property
    def state(self) -> State:
        entered = {
            State.IDLE: True,
            State.CALLER: self._is_open,
            State.PEER: self.peer,
            State.STOP_REQUESTED: self.stop_requested,
            State.DRAINING: self.draining,
            State.CLOSING: self.closing,
            State.STOPPED: self._is_stopped,
        }
        return max(state for state, is_entered in entered.items() if is_entered)

    def open(self) -> None:
        self._is_open = True

    def start(self) -> None:
        self.peer = True

    def abort_start(self) -> None:
        self.peer = False

    def request_stop(self, *, exiting: bool = False) -> None:
        self.stopped_by_exit = exiting and not self.stop_requested
        self.stop_requested = True

    def drain(self) -> None:
        self.draining = True

    def close(self) -> None:
        self.closing = True

    def finish(self) -> None:
        self.draining = self.closing = self._is_stopped = True
