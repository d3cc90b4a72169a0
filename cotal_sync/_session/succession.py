"""Moves a running endpoint to freshly minted creds.

A mint draws a new lifecycle, and mostly a new key, so the endpoint gets another id and another
inbox. A session has one identity for life. So a second session, the *successor*, takes the
endpoint's place, and the first stays connected until its work is done.

For example, a desk has two DMs waiting and one ask open when its creds file is replaced. The
successor logs in, and new calls go to it. The handler gets the two DMs from the old inbox, and only
then moves to the new one. The old session stays until the ask's answer has come, and then stops.

``adopt`` has the steps in order. The engine's ``HandOver`` does their work on the loop.
"""

from __future__ import annotations

import contextlib
import math
from functools import partial
from time import monotonic

from cotal_sync._config.options import STOP_TIMEOUT
from cotal_sync._engine import HandOver, stopped_error
from cotal_sync._runtime.threads import Latch
from cotal_sync._session.manager import SessionManager
from cotal_sync._session.session import Session
from cotal_sync._wire.credentials import Credential
from cotal_sync.errors import CotalError, StoreError

#: The most seconds that the old identity stays for its retries and its open questions.
_LONGEST_STAY = 3600.0
_STAY_INTERVAL = 0.25
#: Seconds for a call that has just chosen the old session to reach it.
_LAST_CALLS = 0.25


def adopt(sessions: SessionManager, old: Session, credential: Credential) -> None:
    """Replace the endpoint's session. Returns once that session has ended."""
    if earlier_change := old.waits_for:
        earlier_change.wait(math.inf)
    if old.lifecycle.stop_requested:
        raise stopped_error()
    new = sessions.make_successor(old, credential)
    drained = new.waits_for = Latch()
    hand_over = HandOver(old.engine, new.engine)

    # 1. Start the successor. If it cannot start, the old session goes on as before.
    try:
        old.call("logging in", hand_over.check_creds, old.deadline(None))
        with contextlib.suppress(StoreError):
            new.check_store(new.deadline(None))  # This gives the new id the old one's rows.
        start = partial(hand_over.start_successor, new.handlers())
        old.call("starting", start, old.deadline(None))
        sessions.switch_to_successor(old, new)
    except BaseException:
        drained.set()
        # Stop before rejoining: the stop marks a roster row offline that both sessions may share.
        _stop(new)
        with contextlib.suppress(CotalError):
            old.call("rejoining", hand_over.undo, old.deadline(None))
        raise

    try:
        # 2. Work through the old inbox, so that older DMs are handled before newer ones.
        try:
            new.emit("creds-adopted", dict(credential.claims))
            _repeat_standing_calls(old, new)
            old.call("changing creds", partial(hand_over.drain, sessions.has_received), math.inf)
        finally:
            new.waits_for = None
            drained.set()
            sessions.share_handlers()
        # A receive() that is waiting on the old session now starts again, on the new one.
        old.post(old.engine.receives.fail_all, stopped_error())

        # 3. Stay for the answers to open questions, and for DMs that await a retry.
        leave_at = monotonic() + _LONGEST_STAY
        while monotonic() < leave_at and not hand_over.has_expired():
            is_busy = old.call("changing creds", hand_over.is_busy, math.inf)
            # A still older session reaches the store's turns through this one.
            is_oldest = sessions.replaced[0] is old
            if not (_expects_replies(old) or is_busy) and is_oldest:
                break
            old.closed.wait(monotonic() + _STAY_INTERVAL)
        old.post(hand_over.warn_of_leftovers)
    finally:
        old.closed.wait(monotonic() + _LAST_CALLS)
        _stop(old)
        with sessions.lock:
            sessions.replaced = tuple(each for each in sessions.replaced if each is not old)


def _repeat_standing_calls(old: Session, new: Session) -> None:
    for repeat_on in list(old.standing_calls.values()):
        try:
            repeat_on(new, new.deadline(None))
        except CotalError as error:
            new.emit("error", error)


def _expects_replies(old: Session) -> bool:
    """Whether an open turn's replies may still reach only the old inbox."""
    if not (old.follower and old.features.consume):
        return False
    try:
        return old.call("reading the inbox", old.follower.expects_replies, old.deadline(None))
    except CotalError:
        return not old.lifecycle.stop_requested


def _stop(session: Session) -> None:
    session.runner.begin_stop(STOP_TIMEOUT)
    session.closed.wait(math.inf)
    session.store.close()
