"""HTML for notebooks. Every cell passes through ``_cell``, which keeps peers' text as text."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cotal_sync._rules.freshness import PresenceView
from cotal_sync._wire.presence import Presence, ages_at

MAX_ROWS = 200
_MAX_CELL = 500
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {"idle": "#2e9e5b", "working": "#2f7de1", "waiting": "#d9932b", "offline": "#999"}
# Jupyter typesets $...$ in any output that lacks these classes.
_NO_MATH = "tex2jax_ignore mathjax_ignore"


def age(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size:
            return f"{min(seconds // size, 99999):.0f}{unit}"
    return f"{seconds:.0f}s"


def _text(value: object) -> str:
    text = "" if value is None else str(value)
    return html.escape(_CONTROLS.sub("\ufffd", text[:_MAX_CELL])) + "…" * (len(text) > _MAX_CELL)


def _cell(value: object, colour: str | None = None) -> str:
    dot = f'<span style="color:{colour}">●</span> ' if colour else ""
    return f'<td style="text-align:left;white-space:pre-wrap">{dot}{_text(value)}</td>'


def _table(
    title: str, notes: Iterable[str], heads: Iterable[str], rows: Iterable[str], alert: str = ""
) -> str:
    banner = f' <b style="color:#c2410c">{_text(alert)}</b>' if alert else ""
    head = "".join(f'<th style="text-align:left">{_text(name)}</th>' for name in heads)
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return (
        f'<div class="{_NO_MATH}"><div><b>{_text(title)}</b> '
        f'<span style="opacity:.7">{_text(" · ".join(notes))}</span>{banner}</div>'
        f'<table style="opacity:{0.6 if alert else 1}"><thead><tr>{head}</tr></thead>'
        f"<tbody>{body}</tbody></table></div>"
    )


def _count(total: int, noun: str) -> str:
    return f"{total} {noun}{'s' * (total != 1)}" + f", {MAX_ROWS} shown" * (total > MAX_ROWS)


def roster(peers: Sequence[Presence], view: PresenceView, now: float) -> str:
    alert = "" if view.fresh else "unpopulated: the first snapshot has not arrived"
    if view.stale_since is not None:
        alert = (
            f"stale for {age(max(0, now - view.stale_since) / 1000)}: this is the last known state"
        )
    live_first = sorted(peers, key=lambda peer: peer.status == "offline")
    heads = ("name", "role", "status", "for", "activity", "for", "last active", "condition")
    rows = (_peer(peer, now) for peer in live_first[:MAX_ROWS])
    return _table("Roster", [_count(len(peers), "peer")], heads, rows, alert)


def _peer(peer: Presence, now: float) -> str:
    ages = ages_at(peer, now)
    active = ages.active_at is not None and f"{age(ages.active_at)} ago"
    rest = (age(ages.status_since), peer.activity, age(ages.activity_since), active or "")
    return "".join(
        (
            _cell(peer.card.name),
            _cell(peer.card.role),
            _cell(peer.status, _COLOURS[peer.status]),
            *map(_cell, rest),
            _cell(peer.condition and peer.condition.code),
        )
    )


def posts(
    channel: str, records: Sequence[Mapping[str, Any]], notes: Iterable[str], alert: str = ""
) -> str:
    def cells(post: Mapping[str, Any]) -> Iterable[object]:
        when = post["ts"] and post["ts"].strftime("%Y-%m-%d %H:%M:%S")
        return when, post["channel"], post["sender_name"], post["text"]

    rows = ("".join(map(_cell, cells(post))) for post in records[-MAX_ROWS:])
    heads = ("time (UTC)", "channel", "from", "text")
    return _table(f"#{channel}", [_count(len(records), "post"), *notes], heads, rows, alert)


def channels(records: Sequence[Mapping[str, Any]]) -> str:
    keys = ("channel", "messages", "delivery_class", "replay", "description")
    rows = ("".join(_cell(info[key]) for key in keys) for info in records[:MAX_ROWS])
    heads = (key.replace("_", " ") for key in keys)
    return _table("Channels", [_count(len(records), "channel")], heads, rows)


def facts(title: str, pairs: Mapping[str, object]) -> str:
    rows = (_cell(key) + _cell(value) for key, value in pairs.items() if value)
    return _table(title, [], [], rows)
