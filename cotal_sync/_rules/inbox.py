"""What becomes of a DM that has reached an inbox. ``classify`` lists every outcome.

The broker delivers nothing more, answers included, once 1,000 DMs are unacknowledged. So a DM that
nobody here wants is parked or handed back only while there are few, and then moves to the store.

An endpoint also sends two kinds of DM to itself, which the application never sees. A *barrier*
shows that every earlier DM has arrived (``_engine/succession.py``). A *probe* finds out whether a
sibling reads DMs (``_engine/receiving/unread.py``).
"""

from __future__ import annotations

import enum

from msgspec import Struct

from cotal_sync._rules.asking import ORDINARY, Match, Sibling
from cotal_sync._wire import extensions
from cotal_sync._wire.jsontext import Json

#: Seconds after which an ask counts as slow, so that its process looks for the answer in the store.
SLOW_ASK = 1.0
#: Seconds after which anybody may drop a probe. Its sender has sent a newer one, or has ended.
PROBE_LIFETIME = 300.0
#: Seconds for which siblings are offered a DM whose mark this store does not know.
_UNKNOWN_MARK_WAIT = 120.0
#: Seconds for which siblings are offered a reply in another store's turn, if the inbox is crowded.
_FOREIGN_REPLY_WAIT = 3600.0


class ReplyMatch(enum.Enum):
    """Whether a DM has been matched to a turn in the store, and if not, why not."""

    #: It has been committed to its turn.
    RECORDED = enum.auto()
    NOT_A_REPLY = enum.auto()
    #: The match cannot be decided yet, or the store cannot be used. Try again in a moment.
    TRY_LATER = enum.auto()
    #: It names a conversation of this identity's that is kept in another store.
    FOREIGN = enum.auto()
    #: This store has no turn with its mark, but a process with another store may have.
    UNKNOWN_MARK = enum.auto()


class Action(enum.Enum):
    """What the inbox does with a DM."""

    #: Ask the delivery daemon whether it sent this notice. If it did not, classify again.
    CHECK_NOTICE = enum.auto()
    #: Have the store match it to a turn. Then classify again, with the ``ReplyMatch``.
    RECORD = enum.auto()
    #: Hand it back for a moment, since it cannot be matched to a turn now.
    MATCH_LATER = enum.auto()
    #: Hand it back, since it may be a reply in a turn that a sibling has in another store.
    PASS_TO_OTHER_STORE = enum.auto()
    #: End the open ask that it answers.
    ANSWER = enum.auto()
    #: Acknowledge it unseen, since it has nothing for the application.
    DROP = enum.auto()
    #: Emit it as a ``late-reply`` event.
    EMIT_LATE = enum.auto()
    #: Hand it back, so that the sibling process that asked gets it.
    PASS_TO_SIBLING = enum.auto()
    #: Move it to the store, where that sibling looks once its ask is slow.
    STORE_FOR_SIBLING = enum.auto()
    #: Give it to the DM handler, or to a waiting ``receive``.
    DELIVER = enum.auto()
    #: Keep it in this process until there is a reader.
    PARK = enum.auto()
    #: Hand it back for a reader in another process.
    HAND_BACK = enum.auto()
    #: Move it to the store, where it waits for a reader without blocking the inbox.
    STORE = enum.auto()


class Facts(Struct, gc=False):
    """What the inbox knows about a DM, and about itself, when the DM is classified."""

    #: What the DM answers. None means an open ask of this process.
    match: Match | Sibling | None
    #: Whether a DM handler or a waiting ``receive`` could have it now.
    has_reader: bool
    #: Whether that reader has too much queued, or has older DMs waiting in the store.
    is_behind: bool
    #: Whether it has the form of a notice, and its sender has not been checked.
    is_notice: bool = False
    #: Whether it may be a reply in a turn, and the turns have not been asked.
    may_be_reply: bool = False
    #: Whether it came from this endpoint's own address.
    is_own: bool = False

    # The rest may be left unset for an open ask's answer, or a DM that is simply delivered.

    #: What the store has said of it, once that has been asked.
    reply_match: ReplyMatch | None = None
    is_authenticated: bool = False
    is_stopping: bool = False
    #: False for a DM that came from the store's queue.
    is_from_broker: bool = True
    #: Whether it came from the broker, and the store is working.
    can_store: bool = False
    #: Seconds since the broker stored it.
    age: float = 0
    #: Whether no other process shares the inbox.
    is_private: bool = False
    #: Whether ``receive`` has been called within the last second.
    is_polling: bool = False
    #: Whether it is a late answer on its first delivery, for which the asker may call ``receive``.
    is_follow_up: bool = False
    #: Whether so many DMs are unacknowledged that the inbox may soon be blocked.
    is_crowded: bool = False
    listens_for_late: bool = False
    #: For a sibling's answer: whether that sibling has stopped waiting, and has our store.
    sibling_is_gone: bool = False
    sibling_shares_store: bool = False


def classify(dm: Json, facts: Facts) -> Action:  # noqa: C901 (the whole decision, in one place)
    if facts.is_notice:
        return Action.CHECK_NOTICE
    if facts.is_own and extensions.is_barrier(dm):
        return Action.DROP
    if facts.is_own and extensions.find_part(dm, extensions.PROBE):
        is_answered = facts.has_reader and not facts.is_behind
        return Action.DROP if is_answered or facts.age > PROBE_LIFETIME else Action.HAND_BACK
    if facts.may_be_reply:
        return Action.RECORD

    if reply_match := facts.reply_match:
        # On an open mesh a sibling reads its replies from the stream. Under credentials it can get
        # them only from this inbox.
        is_foreign = reply_match is ReplyMatch.FOREIGN
        if reply_match is ReplyMatch.RECORDED or (is_foreign and not facts.is_authenticated):
            return Action.DROP
        if reply_match is ReplyMatch.TRY_LATER or facts.is_stopping:
            return Action.MATCH_LATER
        if facts.is_authenticated and facts.is_from_broker and _may_be_wanted_elsewhere(facts):
            return Action.PASS_TO_OTHER_STORE

    if facts.match is not ORDINARY:  # It answers an ask.
        if extensions.find_part(dm, extensions.PROGRESS):
            return Action.DROP
        if facts.match is None:
            return Action.ANSWER
        if isinstance(facts.match, Sibling) and facts.is_private:
            return Action.DROP  # The asker has our address, but an inbox and a copy of its own.
        if isinstance(facts.match, Sibling) and not facts.sibling_is_gone:
            is_in_the_way = facts.is_crowded and facts.age > SLOW_ASK
            if is_in_the_way and facts.sibling_shares_store and facts.can_store:
                return Action.STORE_FOR_SIBLING
            return Action.PASS_TO_SIBLING
        if facts.listens_for_late and not facts.has_reader:
            return Action.EMIT_LATE

    if facts.is_behind and facts.can_store:
        return Action.STORE
    if facts.has_reader:
        return Action.DELIVER
    # Parking preserves the order of DMs, but withholds this DM from a sibling that could take it.
    if facts.is_private or facts.is_polling or facts.is_follow_up:
        return Action.PARK
    return Action.STORE if facts.is_crowded and facts.can_store else Action.HAND_BACK


def _may_be_wanted_elsewhere(facts: Facts) -> bool:
    if facts.reply_match is ReplyMatch.FOREIGN:
        return not (facts.is_crowded and facts.age > _FOREIGN_REPLY_WAIT)
    return facts.reply_match is ReplyMatch.UNKNOWN_MARK and facts.age < _UNKNOWN_MARK_WAIT
