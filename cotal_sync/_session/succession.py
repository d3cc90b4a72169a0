"""Moves a running endpoint to freshly minted creds.

A mint draws a new lifecycle, and mostly a new key, so the endpoint gets another id and another
inbox. An engine has one identity for life. So a second session, the *successor*, takes the
endpoint's place, and the first stays connected until its work is done:

1. ``start_successor``: the new session logs in and joins the roster. If it cannot, ``abort``.
2. ``commit``: the endpoint's calls go to the new session.
3. ``drain``: handlers and ``receive`` work through the old inbox, and then turn to the new one.
4. ``retire``: the old session waits for the answers to its open questions, moves any DMs that are
   left to the store, where the new one finds them, and stops.

``SessionManager.adopt`` takes these steps on a helper thread. Their parts on the loop thread are
in ``_engine/succession.py``.
"""

from __future__ import annotations

import contextlib
import copy
import math
from functools import partial
from time import monotonic

from cotal_sync._config.options import STOP_TIMEOUT
from cotal_sync._engine import Handler
from cotal_sync._runtime.threads import Latch
from cotal_sync._session.session import Registrations, Session
from cotal_sync.errors import CotalError, StoreError

# The rest describe the connection and the roster, for which the successor now speaks.
_EVENTS_OF_A_PREDECESSOR = ("warning", "error", "late-reply", "notice", "failed")
#: The most seconds that the old identity stays for its retries and its open questions.
_LONGEST_STAY = 3600.0
_POLL_INTERVAL = 0.25


class Succession:
    """A session and its successor, for the time in which both are connected."""

    def __init__(self, old: Session, new: Session) -> None:
        self.old = old
        self.new = new
        self._engines = old.engine.succession(new.engine)
        self._registrations = new.registrations
        self._has_left_roster = False
        #: The channels that the successor joined at its start.
        self._channels: tuple[str, ...] = ()
        #: Set once the old inbox is empty, and no handler of the old session is running.
        self.drained = Latch()
        new.waits_for = self.drained
        # The successor's connection and its first roster are no news to the application.
        new.registrations = _with_listeners(self._registrations, ())

    def handlers_to_run(self, handlers: tuple[Handler, ...]) -> tuple[Handler, ...]:
        """Those that the successor may have by now.

        Live posts must be queued from its start. DMs and tasks can wait in the broker.
        """
        if self.drained.is_set:
            return handlers
        return tuple(handler for handler in handlers if handler.kind == "channel")

    def start_successor(self) -> None:
        """Connect the new session, as a peer if the old is one. Raises if its creds do not work."""
        old = self.old
        new = self.new
        new.lifecycle.open()
        new.call("logging in", self._engines.check_successor, new.deadline(None))
        self._link_store_rows()
        if not old.lifecycle.peer:
            return
        handlers = self.handlers_to_run(self._registrations.handlers)
        self._channels = old.read(old.engine.joined_channels)
        new.post(new.engine.set_handlers, handlers, self._channels)
        new.lifecycle.start()
        self._has_left_roster = True
        old.call("leaving the roster", self._engines.leave_roster, old.deadline(None))
        new.call("starting", new.engine.start, new.deadline(None))

    def abort(self) -> None:
        """Undo ``start_successor``, and leave the endpoint to the old session."""
        self._unblock_successor()
        # With the same id, its last presence write must not come after the old session's next.
        _stop(self.new)
        if self._has_left_roster:
            with contextlib.suppress(CotalError):
                self.old.call("rejoining", self._engines.rejoin_roster, self.old.deadline(None))

    def commit(self) -> None:
        """Link the two sessions, and give the application's listeners to the new one."""
        self.new.predecessor = self.old
        self.new.registrations = self._registrations
        self.old.successor = self.new
        if self.old.follower and self.new.follower and self.old.features.consume:
            self.old.post(self.old.follower.hand_over, self.new.follower)
        self.old.registrations = _with_listeners(self._registrations, _EVENTS_OF_A_PREDECESSOR)

    def drain(self, *, receives: bool) -> None:
        """Return once what was in the old inbox has been handled, or is in the store."""
        try:
            self._repeat_standing_calls()
            self._repeat_channel_changes()
            drain = partial(self._engines.drain, _POLL_INTERVAL, receives=receives)
            while not self.old.call("draining the old inbox", drain, math.inf):
                pass
        finally:
            self._unblock_successor()
            self.new.post(self._engines.take_over_posts)  # In case the drain never began.
            # A receive() that is waiting on the old session now starts again, on the new one.
            self.old.post(self._engines.end_receives)

    def retire(self) -> None:
        """Stay for the answers to open questions and for DMs that await a retry, and then stop."""
        old = self.old
        leave_at = monotonic() + _LONGEST_STAY
        try:
            while monotonic() < leave_at and not self._engines.has_expired():
                is_busy = old.call("retiring", self._engines.finish_work, math.inf)
                # The session before it reaches the store's turns through this one.
                if not (self._follow_turns() or is_busy or old.predecessor):
                    break
                old.closed.wait(monotonic() + _POLL_INTERVAL)
            old.read(self._engines.report_leftovers)
        finally:
            self.new.predecessor = None
            # A turn that has just looked up this session as its reader may yet call it.
            old.closed.wait(monotonic() + _POLL_INTERVAL)
            _stop(old)

    def _link_store_rows(self) -> None:
        """Record that the new id has the old one's rows, so that its other processes find them."""
        store = self.new.store
        with contextlib.suppress(StoreError):
            if store.exists():
                with store.transaction():
                    pass  # Beginning a transaction records the session's aliases.

    def _repeat_standing_calls(self) -> None:
        for repeat_on in list(self.old.standing_calls.values()):
            try:
                repeat_on(self.new, self.new.deadline(None))
            except CotalError as error:
                self.new.emit("error", error)

    def _repeat_channel_changes(self) -> None:
        """The application may have joined or left some while the successor was starting."""
        new = self.new
        joined = self.old.read(self.old.engine.joined_channels)
        for channel in set(joined) ^ set(self._channels):
            deadline = new.deadline(None)
            try:
                if channel in joined:
                    new.call(
                        "joining", partial(new.engine.join_channel, channel, deadline), deadline
                    )
                else:
                    new.call("leaving", partial(new.engine.leave_channel, channel), deadline)
            except CotalError as error:
                new.emit("error", error)

    def _unblock_successor(self) -> None:
        self.new.waits_for = None
        self.drained.set()

    def _follow_turns(self) -> bool:
        """Whether the replies of any open turn can reach only the old inbox."""
        old = self.old
        if not (old.follower and old.features.consume):
            return False
        try:
            return old.call("reading the inbox", old.follower.expects_replies, old.deadline(None))
        except CotalError:
            return not (old.lifecycle.stop_requested or self.new.lifecycle.stop_requested)


def _with_listeners(registrations: Registrations, events: tuple[str, ...]) -> Registrations:
    """A copy that has the listeners of only these events."""
    narrowed = copy.copy(registrations)
    listeners = registrations.listeners
    narrowed.listeners = {event: listeners[event] for event in events if event in listeners}
    return narrowed


def _stop(session: Session) -> None:
    session.runner.begin_stop(STOP_TIMEOUT)
    session.closed.wait(math.inf)
    session.store.close()
