"""What a roster row says about an agent's work, and so about a wait for its answer."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping

from msgspec import Struct

from cotal_sync._wire import names
from cotal_sync._wire.jsontext import Json, is_number
from cotal_sync._wire.names import quoted
from cotal_sync._wire.presence import UNCHANGED_SINCE
from cotal_sync.types import WaitReason

# The other conditions, such as "approval" and "retrying", describe work that is going on.
_FAILURES = frozenset(
    ("rate_limit", "overloaded", "auth", "billing", "budget", "request", "model", "server")
) | {"context", "failed"}


def is_agent(row: Json | None) -> bool:
    """Whether this peer is a model behind one of Cotal's connectors."""
    meta = row["card"].get("meta") if row else None
    return type(meta) is dict and bool(meta.get("connector"))


def is_idle(row: Json) -> bool:
    return bool(row["status"] == "idle")


def status_since(row: Json) -> float:
    """The peer's stamp at which its status began, or else that of the row."""
    return float(row["statusSince" if is_number(row.get("statusSince")) else "ts"])


def failure_in(row: Json) -> Json | None:
    """The condition with which an idle agent's last work failed."""
    condition: Json | None = row.get("condition")
    return condition if condition and is_idle(row) and condition["code"] in _FAILURES else None


def failure_key(row: Json) -> str | None:
    """A text that stays the same for as long as a row shows the same failure."""
    condition = failure_in(row)
    return (condition and f"{condition.get('since', row.get('statusSince'))}") or None


class Peers(Struct, frozen=True):
    """The roster at one moment, which any thread may read."""

    rows: Mapping[str, Json]
    #: The moment, in monotonic ms.
    now: float
    #: Whether the roster is fresh enough that a peer's absence can be believed.
    trusted: bool

    def live(self, peer: str | None) -> Json | None:
        row = self.rows.get(peer or "")
        return row if row and row["status"] != "offline" else None

    def is_agent(self, peer: str | None) -> bool:
        return is_agent(self.rows.get(peer or ""))

    def with_role(self, role: str | None) -> list[Json]:
        """The rows that name a role, live or not."""
        return [row for row in self.rows.values() if row["card"].get("role") == role]

    def holders(self, role: str | None) -> list[Json]:
        return [row for row in self.with_role(role) if row["status"] != "offline"]

    def namesake(self, peer: str, name: str) -> str | None:
        """The only live peer with this name and the same owner, as after a restart or a mint."""
        found = [
            other
            for other, row in self.rows.items()
            if self.live(other)
            and names.fold(row["card"]["name"]) == names.fold(name)
            and names.owner_of(other) == names.owner_of(peer)
        ]
        return found[0] if len(found) == 1 else None

    def status_age(self, row: Json) -> float:
        """The seconds for which a peer has had its status, at the least.

        ``ts`` less ``statusSince`` gives that for a new row too, but only as of its last heartbeat.
        """
        seen_for = self.now - float(row.get(UNCHANGED_SINCE, self.now))
        return max(seen_for, float(row["ts"]) - status_since(row)) / 1000


class Explanation(Struct, frozen=True):
    """Why no answer has come, as a code and as words."""

    reason: WaitReason
    text: str


UNEXPLAINED = Explanation("unknown", "the question is stored, and may still be answered")
UNTIED = Explanation(
    "untied",
    "it sent a DM that was not tied to the question; it should answer with reply(), or read that "
    "DM with receive()",
)


def explain_peer(row: Json) -> Explanation:
    """``row`` is from a fresh roster."""
    if row["status"] == "offline":
        return Explanation("offline", "it is offline; the question waits in its inbox")
    if row["status"] == "waiting":
        need = "approval" if row.get("condition", {}).get("code") == "approval" else "input"
        return Explanation("approval", f"it is waiting for a person's {need}")
    if row["status"] == "working":
        return Explanation("working", "it is still working; give the call a longer timeout")
    return UNEXPLAINED


def explain_role(role: str, rows: Iterable[Json]) -> Explanation:
    """``rows`` is the whole of a fresh roster."""
    cards = [row["card"] for row in rows if row["status"] != "offline"]
    if any(card.get("role") == role for card in cards):
        return Explanation(
            "queued", "the task is queued or being worked on, and may still be answered"
        )
    text = "no live peer holds that role, so the task waits for one"
    if any(names.fold(card["name"]) == names.fold(role) for card in cards):
        text += f"; {role!r} is a peer's name, so ask it by name"
    elif near := difflib.get_close_matches(role, {card.get("role", "") for card in cards}, 1):
        text += f"; did you mean {quoted(near[0])}?"
    return Explanation("no-holder", text)


def explain_unsent(why: Explanation) -> Explanation:
    """For a question that is still in the store. ``why`` would explain it once it was sent."""
    if why.reason == "blocked":
        return why
    return Explanation("queued", "the question is still queued, until its peer is free for it")
