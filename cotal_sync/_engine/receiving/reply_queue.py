"""The DMs that may be replies in a turn. They wait here until the store has been asked."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct

from cotal_sync._engine.presence.agents import AgentTracker
from cotal_sync._rules import asking
from cotal_sync._rules.inbox import ReplyMatch
from cotal_sync._wire.jsontext import Json


class Dm(Struct, frozen=True):
    """A DM, its sequence in the DM stream, and how often the inbox has delivered it."""

    seq: int
    envelope: Json
    deliveries: int = 1

    @property
    def sender(self) -> str:
        return str(self.envelope["from"]["id"])


class ReplyQueue:
    """The inbox's DMs that wait to be matched, in order. The follower of turns empties it."""

    def __init__(self, agents: AgentTracker, chat_tag: str) -> None:
        self._agents = agents
        self.chat_tag = chat_tag
        self.waiting: list[tuple[Dm, Callable[[ReplyMatch], None]]] = []
        self.on_added: Callable[[], None] = lambda: None
        #: The agents that have a question of ours, whether or not the roster still shows them.
        self.agents_asked: frozenset[str] = frozenset()
        self._senders: set[str] = set()

    def may_be_reply(self, envelope: Json) -> bool:
        """Whether a DM that has no mark, and answers no ask, may be a reply all the same."""
        sender = envelope["from"]["id"]
        return (
            sender in self._senders  # It must not overtake its sender's earlier DMs.
            or sender in self.agents_asked
            or self._agents.is_agent(sender)
            or asking.names_turn(envelope, self.chat_tag)
        )

    def add(self, dm: Dm, on_matched: Callable[[ReplyMatch], None]) -> None:
        self.waiting.append((dm, on_matched))
        self._senders.add(dm.sender)
        self.on_added()

    def settle(self, outcomes: list[ReplyMatch]) -> None:
        """Take the first DMs off the queue, one for each outcome."""
        batch = self.waiting[: len(outcomes)]
        del self.waiting[: len(outcomes)]
        self._senders = {dm.sender for dm, _ in self.waiting}
        for (_, on_matched), outcome in zip(batch, outcomes, strict=True):
            on_matched(outcome)
