"""What a roster row says about an agent's work, and so about a wait for its answer."""

from __future__ import annotations

import difflib
import enum
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from cotal_sync._rules.roster import is_live
from cotal_sync._wire import names
from cotal_sync._wire.jsontext import Json, is_number
from cotal_sync._wire.names import quoted
from cotal_sync.types import WaitReason

# The others, such as "approval" and "retrying", describe a turn that is going on.
_FAILURES = frozenset(
    ("rate_limit", "overloaded", "auth", "billing", "budget", "request", "model", "server")
) | {"context", "failed"}
#: Milliseconds within which an idle agent turns to a message that is waiting for it.
_NEXT_TURN_MS = 1000


class IdleSpell(NamedTuple):
    """A time for which an agent was idle. ``until`` is as far as it is known to have lasted."""

    row: Json
    began: float
    until: float
    ongoing: bool = False
    #: False for the rest of a spell, after the agent has cleared the failure that it began with.
    ends_turn: bool = True

    @classmethod
    def found_in(cls, row: Json) -> IdleSpell:
        """The spell that an agent is in, when an idle row is the first that we see of it."""
        # With no stamp on its start, a process that looks only once could never see it last.
        until = row["ts"] if is_number(row.get("statusSince")) else math.inf
        return cls(row, status_since(row), until)

    @property
    def has_lasted(self) -> bool:
        """Whether it was long enough to show that no message was waiting."""
        return self.until - self.began >= _NEXT_TURN_MS

    def follows(self, ts: float) -> bool:
        """Whether it began after something that the agent stamped, even in the same millisecond."""
        return ts < self.began or (ts == self.began and (self.ongoing or ts < self.until))


class AgentView(NamedTuple):
    """One peer, as this process has seen it. Times are the peer's own stamps."""

    row: Json | None = None
    #: Its recent idle spells, oldest first.
    idle_spells: tuple[IdleSpell, ...] = ()
    #: Whether the roster is fresh, so that a row's presence or absence can be believed.
    trusted: bool = False
    #: Since when it has been watched. Presence keeps no history.
    followed_since: float = math.inf
    #: The starts of the statuses just before which the watch may have missed an idle spell.
    gaps: tuple[float, ...] = ()
    #: Those of ``gaps`` at which it went back to work after a moment. A wait for a person is
    #: seldom so brief, so it had most likely ended a turn.
    resumptions: tuple[float, ...] = ()

    @classmethod
    def unwatched(cls, row: Json, *, trusted: bool) -> AgentView:
        """A peer of which only the present row is known."""
        spells = (IdleSpell.found_in(row)._replace(ongoing=True),) if is_idle(row) else ()
        return cls(row, spells, trusted)

    def saw_all(self, since: float, until: float = math.inf) -> bool:
        """Whether ``idle_spells`` has every one between two of the peer's stamps."""
        return self.followed_since <= since and not any(since <= gap <= until for gap in self.gaps)


def is_agent(row: Json | None) -> bool:
    """Whether this peer is a model behind one of Cotal's connectors."""
    meta = row["card"].get("meta") if row else None
    return type(meta) is dict and bool(meta.get("connector"))


class Holders(enum.Enum):
    """Who would take a task for a role. A *worker* is a holder that is no agent."""

    WORKERS = enum.auto()
    AGENTS = enum.auto()
    BOTH = enum.auto()
    #: Nothing is known of any, so whoever comes may be an agent.
    UNKNOWN = enum.auto()


def holders_of(rows: Collection[Json], *, has_unlisted_worker: bool = False) -> Holders:
    """Judge a role by the rows that name it: the live ones, or else those that have left."""
    live = [row for row in rows if is_live(row)]
    if has_unlisted_worker and not live:
        return Holders.WORKERS
    if not rows:
        return Holders.UNKNOWN
    if not any(map(is_agent, live or rows)):
        return Holders.WORKERS
    return Holders.AGENTS if all(map(is_agent, live)) else Holders.BOTH


def is_idle(row: Json) -> bool:
    return bool(row["status"] == "idle")


def status_since(row: Json) -> float:
    """The peer's stamp at which its status began, or else that of the row."""
    return float(row["statusSince" if is_number(row.get("statusSince")) else "ts"])


def failure_in(row: Json) -> Json | None:
    """The condition with which an idle agent's last turn failed."""
    condition: Json | None = row.get("condition")
    return condition if condition and is_idle(row) and condition["code"] in _FAILURES else None


def failure_mark(row: Json) -> str | None:
    """A text that stays the same for as long as a row shows the same failure."""
    condition = failure_in(row)
    return (condition and f"{condition.get('since', row.get('statusSince'))}") or None


class Explanation(NamedTuple):
    """Why no answer has come, as a code and as words."""

    reason: WaitReason
    text: str


_TASK_WAITS = "so the task waits for one"
UNEXPLAINED = Explanation("unknown", "the question is stored, and may still be answered")


def explain_peer(view: AgentView, *, sent_untied: bool) -> Explanation:
    row = view.row
    if sent_untied:
        return Explanation(
            "untied",
            "it sent a DM that was not tied to the question; it should answer with reply(), or "
            "read that DM with receive()",
        )
    if row is None or not view.trusted:
        return UNEXPLAINED
    if row["status"] == "offline":
        return Explanation("offline", "it is offline; the question waits in its inbox")
    if row["status"] == "waiting":
        need = "approval" if row.get("condition", {}).get("code") == "approval" else "input"
        return Explanation("approval", f"it is waiting for a person's {need}")
    if row["status"] == "working":
        return Explanation("working", "it is still working; give the call a longer timeout")
    return UNEXPLAINED


def explain_replaced(successor: str) -> Explanation:
    return Explanation(
        "offline",
        f"it is offline, and its name now belongs to {successor}; ask by name to reach that",
    )


def explain_role(role: str, rows: Iterable[Json]) -> Explanation:
    """``rows`` is the whole of a fresh roster."""
    cards = [row["card"] for row in rows if row["status"] != "offline"]
    if any(card.get("role") == role for card in cards):
        return Explanation(
            "queued", "the task is queued or being worked on, and may still be answered"
        )
    text = f"no live peer holds that role, {_TASK_WAITS}"
    if any(names.fold(card["name"]) == names.fold(role) for card in cards):
        text += f"; {role!r} is a peer's name, so ask it by name"
    elif near := difflib.get_close_matches(role, {card.get("role", "") for card in cards}, 1):
        text += f"; did you mean {quoted(near[0])}?"
    return Explanation("no-holder", text)


def explain_unsent(why: Explanation) -> Explanation:
    """For a question that is still in the store. ``why`` is what would be said had it been sent."""
    if why.reason == "blocked":
        return why
    if why.reason == "no-holder":
        unsent = "and this question was not sent, since an earlier one already waits for a holder"
        return Explanation("no-holder", why.text.replace(_TASK_WAITS, unsent, 1))
    return Explanation("queued", "the question is still queued behind an earlier one, and not sent")
