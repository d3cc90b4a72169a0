"""Which DM answers which question, when several processes may share one inbox.

Every question's ``contextId`` says who asked, so that a process can recognise a sibling's answer.
In it, ``principal`` is a hash of the address that siblings share, and ``asker`` names one process:

- An ask: ``ask.<principal>.<asker>.<deadline>.<start of the question's id>.<secret>``
- A conversation: ``chat.<principal>.<scope in the store>.<secret>``
"""

from __future__ import annotations

import enum
import hashlib
import re
from typing import Final, Generic, Protocol, TypeVar

from msgspec import Struct

from cotal_sync._rules.receiving import RecentIds
from cotal_sync._wire.jsontext import Json

_CONTEXT = re.compile(r"ask\.(\w{12})\.(\w{12})\.([0-9]{1,15})\.(\w{8})\.\w{32}", re.ASCII)
_CHAT_CONTEXT = re.compile(r"chat\.(\w{12})\.(\w{12})\.\w{32}", re.ASCII)
#: The third group of the UUID in every turn's id.
_TURN_GROUP = "-8c5d-"


def principal_tag(address: str) -> str:
    return hashlib.sha256(address.encode()).hexdigest()[:12]


def chat_context(address: str, scope: str, secret: str) -> str:
    return f"chat.{principal_tag(address)}.{scope}.{secret}"


def chat_scope(envelope: Json, tag: str) -> str | None:
    """The scope of the conversation that a DM names, if it is one of this principal's."""
    context = envelope.get("contextId")
    found = _CHAT_CONTEXT.fullmatch(context) if type(context) is str else None
    return found[2] if found and found[1] == tag else None


def is_question(envelope: Json) -> bool:
    """Whether this message was sent by an ask or a turn, so that somebody waits for its answer."""
    context = envelope.get("contextId")
    if type(context) is not str or not context.startswith(("ask.", "chat.")):
        return False
    if found := _CONTEXT.fullmatch(context):
        return bool(envelope["id"][:8] == found[4])
    # An answer carries the question's context too, but is always a DM with a replyTo.
    return "toService" in envelope or "replyTo" not in envelope


def turn_id_from(digits: str) -> str:
    """Make a turn's id from 32 hex digits: a UUID that ``names_turn`` can tell from others."""
    return f"{digits[:8]}-{digits[8:12]}{_TURN_GROUP}8{digits[17:20]}-{digits[20:32]}"


def names_turn(envelope: Json, tag: str) -> bool:
    """Whether a DM is tied to a question of some turn. This needs no store."""
    if "contextId" in envelope:
        return chat_scope(envelope, tag) is not None
    reply_to = envelope.get("replyTo")
    return type(reply_to) is str and reply_to.startswith(_TURN_GROUP, 13)


class Match(enum.Enum):
    """What a DM is, when it answers none of our open questions."""

    #: Not an answer to anything that this principal asked.
    ORDINARY = enum.auto()
    #: An answer whose ask has ended.
    LATE = enum.auto()


#: This is read for every DM, and before Python 3.12 looking up an enum's member is slow.
ORDINARY: Final = Match.ORDINARY


class Sibling(Struct, frozen=True):
    """The other process on this principal whose ask a DM answers."""

    #: Twelve hex digits, of which the first four are its store's fingerprint.
    asker: str
    #: When its ask ends, in epoch milliseconds by the broker's clock.
    deadline: int

    def is_gone(self, broker_now: float, age: float, deliveries: int) -> bool:
        """Whether the sibling can no longer be waiting for this answer.

        A sibling that waits is also pulling, so it soon gets an answer that we hand back. The
        deadline alone cannot decide. A first ask's deadline is set before the broker's clock is
        known, and may be too early, so the DM must also have gone round a few times. And a peer can
        put any deadline in its message, so a DM that has gone round for long counts as left over.
        """
        if broker_now * 1000 >= self.deadline:
            return age > 1 and deliveries > 5
        return age > 120 and deliveries > 50


def sibling_delay(age: float, deliveries: int) -> float:
    """Seconds before an answer that belongs to a sibling is offered again."""
    # The count stands in for the age if the broker's clock has been set back.
    age = max(age, deliveries / 1000)
    return 0.0 if age < 0.25 else min(5.0, age / 50)


def unread_delay(age: float, others: int) -> float:
    """Seconds before a DM that nobody here reads is offered again.

    ``others`` is how many such DMs are waiting already. The delay grows with it, so that together
    they cost about twenty deliveries a second.
    """
    return min(30.0, max(0.1, age / 10, others / 20))


class OpenQuestion(Protocol):
    """What matching needs to know of an open question."""

    @property
    def id(self) -> str: ...

    @property
    def context_id(self) -> str: ...

    def accepts(self, sender: str) -> bool: ...


Q = TypeVar("Q", bound=OpenQuestion)


class Questions(Generic[Q]):
    """The open asks of one endpoint. ``asker`` is twelve hex digits that no sibling has."""

    def __init__(self, principal: str, asker: str) -> None:
        self._principal = principal_tag(principal)
        self.asker = asker
        self.open: dict[str, Q] = {}
        self._by_id: dict[str, Q] = {}
        self._ended_ids = RecentIds()

    def mint_context(self, question_id: str, deadline_ms: int, secret: str) -> str:
        return f"ask.{self._principal}.{self.asker}.{deadline_ms}.{question_id[:8]}.{secret}"

    def add(self, question: Q) -> None:
        self.open[question.context_id] = question
        self._by_id[question.id] = question

    def end(self, question: Q) -> None:
        if self.open.pop(question.context_id, None) is not None:
            del self._by_id[question.id]
            self._ended_ids.add(question.id)

    def match(self, dm: Json) -> Q | Match | Sibling:
        """The open question that a DM answers, by its ``contextId`` or else its ``replyTo``."""
        context = dm.get("contextId")
        reply_to = dm.get("replyTo")
        if type(context) is str and context:
            question = self.open.get(context)
            if question is None:
                return self._match_context(context, dm["id"])
        elif type(reply_to) is str:
            question = self._by_id.get(reply_to)
            if question is None:
                return Match.LATE if reply_to in self._ended_ids else Match.ORDINARY
        else:
            return Match.ORDINARY
        answers = dm["id"] != question.id and question.accepts(dm["from"]["id"])
        return question if answers else Match.ORDINARY

    def _match_context(self, context: str, message_id: str) -> Match | Sibling:
        found = _CONTEXT.fullmatch(context)
        if not found or found[1] != self._principal or message_id[:8] == found[4]:
            return Match.ORDINARY
        return Match.LATE if found[2] == self.asker else Sibling(found[2], int(found[3]))
