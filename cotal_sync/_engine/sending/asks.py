"""Quick asks: questions that wait for their answers in memory, and never touch the store.

1. ``Asks.add`` makes an ``Ask``, which takes the caller's place as the outcome of the send.
2. Just before the outbox writes the question, ``Ask.begin`` checks who will get it. If that may be
   an agent, the ask fails with ``NeedsTurn``, and ``_AskCall`` repeats it as a turn.
3. The broker's receipt goes to ``Ask.succeed``. The caller goes on waiting.
4. A DM that is tied to the question arrives, and ``Inbox._answer`` gives it to the caller. If the
   deadline comes first, ``Asks._expire`` gives the caller a ``NoReplyError``.
"""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Hashable
from time import monotonic

from msgspec import Struct

from cotal_sync._engine.context import Context
from cotal_sync._engine.ports import Outcome
from cotal_sync._engine.presence.agents import AgentTracker
from cotal_sync._engine.sending.outbox import SWEEP_STEP, Outgoing
from cotal_sync._nats.scope import Timer
from cotal_sync._rules.agents import Explanation
from cotal_sync._rules.asking import Questions
from cotal_sync._rules.receiving import RecentIds
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.messages import Receipt
from cotal_sync._wire.names import quoted
from cotal_sync.errors import CotalError, NoReplyError


class TakenTask(Struct, frozen=True):
    """A task that was asked without the store, but taken by an agent that had only just joined."""

    question: Json
    agent: str
    reply_seq: int


class NeedsTurn(Exception):
    """The outcome of an ask that involves an agent, and so has to go on as a turn in the store.

    Nothing has been sent, unless an agent has ``taken`` the question. ``vacant`` says that the
    role has no known holder, so the peer that takes the task later may be an agent.
    """

    def __init__(self, taken: TakenTask | None = None, *, vacant: bool = False) -> None:
        self.vacant = vacant
        self.taken = taken


class Ask:
    """One open question. It takes the send's receipt, while its caller waits for the answer."""

    __slots__ = ("id", "context_id", "message", "caller", "receipt", "began", "after_seq", "_asks")

    def __init__(self, asks: Asks, message: Outgoing, context_id: str, after_seq: int) -> None:
        self.id = message.id
        self.context_id = context_id
        self.message = message
        self.caller = message.outcome
        self.receipt: Receipt | None = None
        self.began = monotonic()
        #: The answer will come after this sequence of the DM stream.
        self.after_seq = after_seq
        self._asks = asks

    def accepts(self, sender: str) -> bool:
        """Whether this peer may answer the question."""
        # Any sender can claim a role, but only a holder of the role has seen a task's context id.
        route = self.message.route
        if route.kind == "anycast" or sender == self.message.target:
            return True
        # A peer that has restarted, or whose creds were minted again, answers from its new id.
        if route.by_name:
            return self._asks.agents.has_name(sender, route.target)
        return self._asks.agents.has_replaced(sender, route.target)

    def has_ended(self) -> bool:
        return self.context_id not in self._asks.questions.open

    def begin(self) -> bool:
        """Whether to write the question. The outbox asks once it has the recipient's id."""
        if self.has_ended():
            return False
        # A question that the broker may have stored must not be sent again as a turn.
        if self.message.unsure_since is None and (needs_turn := self._needs_turn()):
            self.fail(needs_turn)
            return False
        wanted = self.caller.begin()
        if not wanted:
            self._asks.end(self)
        return wanted

    def succeed(self, value: Receipt) -> bool:
        """The question is stored. From now on ``Asks``, not the outbox, enforces the deadline."""
        self.receipt = value
        self._asks.deadlines.at(self.message.deadline)
        return True

    def fail(self, error: BaseException) -> bool:
        self._asks.end(self)
        return self.caller.fail(error)

    def _needs_turn(self) -> NeedsTurn | None:
        target = self.message.target
        if self.message.route.kind == "anycast":
            if self._asks.agents.is_vacant(target):
                return NeedsTurn(vacant=True)
            return NeedsTurn() if self._asks.agents.holds_role(target) else None
        return NeedsTurn() if self._asks.agents.is_agent(target) else None


class Asks:
    """An endpoint's open questions and their deadlines.

    ``blocked_reason`` gives what is known to keep answers from arriving, if anything.
    """

    def __init__(
        self,
        ctx: Context,
        agents: AgentTracker,
        on_change: Callable[[], None],
        blocked_reason: Callable[[], str],
    ) -> None:
        self.agents = agents
        self._on_change = on_change
        self._blocked_reason = blocked_reason
        identity = ctx.identity
        if identity.private:
            # The random id outlives stop(), so the next session recognises answers to our asks.
            asker = identity.connection_id[:12]
        else:
            asker = ctx.settings.store_fingerprint + os.urandom(4).hex()
        self.questions: Questions[Ask] = Questions(identity.id, asker)
        self.deadlines = Timer(ctx.scope, self._expire)
        #: When an ask last began or ended.
        self.changed_at = -math.inf
        self._counts = ctx.counts
        self._late_replies = RecentIds()

    @property
    def oldest(self) -> Ask | None:
        return next(iter(self.questions.open.values()), None)

    def add(self, message: Outgoing, context_id: str, after_seq: int) -> None:
        ask = Ask(self, message, context_id, after_seq)
        message.outcome = ask
        message.is_unwanted = ask.has_ended
        self.questions.add(ask)
        self.changed_at = monotonic()
        self._on_change()

    def end(self, ask: Ask) -> None:
        self.questions.end(ask)
        self.changed_at = monotonic()
        self._on_change()

    def count_late_reply(self, key: Hashable) -> None:
        """Count an answer whose ask has ended, once however often it is delivered."""
        if key not in self._late_replies:
            self._late_replies.add(key)
            self._counts["late_replies"] += 1

    def abandon(self, caller: Outcome) -> None:
        for ask in [ask for ask in self.questions.open.values() if ask.caller is caller]:
            self.end(ask)

    def fail_all(self, error: CotalError) -> None:
        for ask in list(self.questions.open.values()):
            ask.fail(copy.copy(error))

    def explain(self, peer: str | None, role: str | None, asked_at: float) -> Explanation:
        if blocked := self._blocked_reason():
            return Explanation("blocked", blocked)
        return self.agents.explain(peer, role, asked_at)

    def _expire(self) -> None:
        now = monotonic()
        # Looking at a role's holders takes a pass over the roster, so each is explained once.
        roles: dict[str, Explanation] = {}
        # The outbox enforces the deadline of a question that has no receipt yet.
        for ask in [ask for ask in self.questions.open.values() if ask.receipt]:
            if ask.message.deadline > now:
                self.deadlines.at(max(ask.message.deadline, now + SWEEP_STEP))
                continue
            route = ask.message.route
            if route.kind == "anycast":
                asked = f"role {route.target!r}"
                why = roles.get(route.target) or self.explain(None, route.target, ask.began)
                roles[route.target] = why
            else:
                asked = quoted(route.target)
                why = self.explain(ask.message.target, None, ask.began)
            text = f"no answer from {asked} in time; {why.text}"
            ask.fail(NoReplyError(text, receipt=ask.receipt, reason=why.reason))
