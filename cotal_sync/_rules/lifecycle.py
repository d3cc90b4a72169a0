"""The state of an endpoint from its first use to its stop.

::

    (idle) ──▶ caller ◀──▶ peer          A failed start leads back from peer.
    any of those ──▶ stop_requested ──▶ draining ──▶ closing

Application threads set the flags up to ``stop_requested``, and the loop thread sets the rest.
A start after a stop makes a new ``Lifecycle``, so only ``peer`` is ever cleared.
"""

from __future__ import annotations

from msgspec import Struct


class Lifecycle(Struct, eq=False):
    """The one record of an endpoint's state, which the threads and the loop share.

    Each state has a flag, and a later state wins over an earlier one in whichever order they are
    set. So no change needs a lock, and a signal handler may request a stop during a start.
    """

    #: It was opened to send, ask and read. A caller has no roster row and runs no handlers.
    caller: bool = False
    #: ``start()`` has been called, and has not failed.
    peer: bool = False
    #: Only running handlers and callbacks may still use it. The loop may not know yet.
    stop_requested: bool = False
    #: It takes no more tasks or posts. A private inbox is still read, as no other process can.
    draining: bool = False
    #: It takes no messages. Handlers finish, sends are flushed, and the connection closes.
    closing: bool = False
    #: Whether the interpreter's exit asked for the stop, and the application never did.
    stopped_by_exit: bool = False

    def request_stop(self, *, exiting: bool = False) -> None:
        self.stopped_by_exit = exiting and not self.stop_requested
        self.stop_requested = True

    def finish(self) -> None:
        """Enter the last state at once, whichever have been entered so far."""
        self.draining = self.closing = True
