"""How a connector addresses its agent's DMs, and ties them to the messages that they answer."""

from __future__ import annotations

import threading
from typing import Any

from cotal_sync._wire import names
from cotal_sync._wire.messages import Message, Receipt
from cotal_sync._wire.names import quoted
from cotal_sync.endpoint import CotalEndpoint
from cotal_sync.errors import AmbiguousPeerError, UnknownPeerError, UsageError


class AgentMessaging:
    """The DMs of one stand-in agent. An old connector remembers no message and no sender."""

    def __init__(self, endpoint: CotalEndpoint, *, old_connector: bool) -> None:
        self._endpoint = endpoint
        self._old_connector = old_connector
        #: By message id, oldest first.
        self._unanswered: dict[str, Message] = {}
        #: The name that each sender last used, by its id.
        self._senders: dict[str, str] = {}
        self._sending = threading.Lock()

    def note_arrival(self, message: Message) -> None:
        if not self._old_connector:
            self._senders[message.sender.id] = message.sender.name
            if message.id:
                self._unanswered[message.id] = message

    def unanswered(self, sender_id: str | None = None) -> list[Message]:
        messages = self._unanswered.copy().values()
        return [message for message in messages if sender_id in (None, message.sender.id)]

    def send(
        self,
        to: str,
        text: str | None,
        data: Any,
        reply_to: str | None,
        fallback: str | None = None,
    ) -> Receipt:
        """Send a DM. If it is unclear which message it answers, it answers ``fallback``."""
        peer_id = self._resolve(names.check_text(to, "to"))
        with self._sending:
            answered = self._answered_by(peer_id, reply_to, fallback)
            if answered is None:
                return self._endpoint.unicast(peer_id, text, data=data)
            context_id = answered.context_id or None
            receipt = self._endpoint.unicast(
                peer_id, text, data=data, reply_to=answered.id, context_id=context_id
            )
            del self._unanswered[answered.id]
            return receipt

    def _answered_by(
        self, peer_id: str, reply_to: str | None, fallback: str | None
    ) -> Message | None:
        """The message whose id and context id a DM to this peer carries."""
        if self._old_connector:
            return None
        waiting = self.unanswered(peer_id)
        if reply_to:
            for message in waiting:
                if message.id == reply_to:
                    return message
            raise UsageError(
                f"message {quoted(reply_to)} is not waiting for an answer: an agent can tie only "
                "one DM to each message, so use say()"
            )
        if len({message.context_id for message in waiting}) > 1:
            if fallback:
                return next((message for message in waiting if message.id == fallback), waiting[0])
            raise UsageError(
                f"{len(waiting)} messages from this peer are waiting, with different context ids, "
                "so the DM must name the one that it answers: give reply_to"
            )
        return waiting[0] if waiting else None

    def _resolve(self, to: str) -> str:
        senders = self._senders.copy()
        if to in senders:
            return to
        rows = [row for row in self._endpoint.roster() if row.card.id != self._endpoint.id]
        listed = {row.card.id for row in rows}
        if to in listed:
            return to
        name = names.fold(names.trim(to))
        named = [row for row in rows if names.fold(row.card.name) == name]
        named = [row for row in named if row.status != "offline"] or named
        matches = [row.card.id for row in named]
        matches += [
            sender_id
            for sender_id, used in senders.items()
            if sender_id not in listed and names.fold(used) == name
        ]
        if not matches:
            raise UnknownPeerError(f"the agent knows no peer {quoted(to)}", name=to)
        if len(matches) > 1:
            raise AmbiguousPeerError(
                f"the agent knows {len(matches)} peers called {quoted(to)}; address one by its id",
                name=to,
                candidates=tuple(named),
            )
        return matches[0]
