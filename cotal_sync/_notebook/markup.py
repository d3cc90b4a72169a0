"""Values as people read them: plain text, and HTML tables in which peers' text is escaped."""

from __future__ import annotations

import html
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta, timezone
from typing import Any

from cotal_sync._rules.freshness import PresenceView
from cotal_sync._wire.activity import ToolCall
from cotal_sync._wire.messages import Message
from cotal_sync._wire.parts import ArtifactPart, DataPart, Part, TextPart
from cotal_sync._wire.presence import Card, Presence, ages_at

MAX_ROWS = 200
_MAX_CELL = 500
_MAX_ARGUMENTS = 120
_MAX_TALLIED = 10
_ALERT = "#d9590c"
#: Control characters other than newline and tab, characters that reorder text, and lone surrogates.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {"idle": "#2e9e5b", "working": "#2f7de1", "waiting": "#d9932b", "offline": "#999"}
#: Jupyter typesets $...$ in any output that lacks these classes.
NO_MATH = "tex2jax_ignore mathjax_ignore"
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
# A peer's stamp can be any number. This is the latest that pandas can hold, in epoch milliseconds.
_LATEST = 9.2e12


def to_time(stamp: float | None) -> datetime | None:
    if stamp is None or not 0 <= stamp <= _LATEST:
        return None
    return _EPOCH + timedelta(milliseconds=stamp)


def spell_out(message: Message) -> str:
    """Every part on a line of its own, so that a message with no text does not look empty."""
    return "\n".join(map(_spell_part, message.parts))


def _spell_part(part: Part) -> str:
    if isinstance(part, TextPart):
        return part.text
    if isinstance(part, DataPart):
        return json.dumps(part.data, ensure_ascii=False)
    return f"[artifact {part.name}]" if isinstance(part, ArtifactPart) else f"[{part.kind}]"


def describe_call(call: ToolCall) -> str:
    """A tool's name and the start of its arguments."""
    arguments = call.arguments or ("(too large to show)" if call.is_cut else "")
    cut = "…" if len(arguments) > _MAX_ARGUMENTS else ""
    return f"{call.name} {arguments[:_MAX_ARGUMENTS]}{cut}".strip()


def age(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size:
            return f"{min(seconds // size, 99999):.0f}{unit}"
    return f"{seconds:.0f}s"


def escape(value: object) -> str:
    text = "" if value is None else str(value)
    shown = html.escape(CONTROLS.sub("\ufffd", text[:_MAX_CELL]))
    return shown + "…" if len(text) > _MAX_CELL else shown


def _cell(value: object, *, dot: str = "", aside: str = "", wraps: bool = False) -> str:
    before = f'<span style="color:{dot}">●</span> ' if dot else ""
    after = f" {faint(aside)}" if aside else ""
    wrapping = "white-space:pre-wrap;overflow-wrap:anywhere" if wraps else "white-space:nowrap"
    style = f"text-align:left;vertical-align:top;{wrapping}"
    return f'<td style="{style}">{before}{escape(value)}{after}</td>'


def faint(value: object) -> str:
    return f'<span style="opacity:.6">{escape(value)}</span>'


def warning(text: str) -> str:
    return f'<b style="color:{_ALERT}">{escape(text)}</b>'


def heading(title: str, notes: Iterable[str], alert: str = "") -> str:
    banner = f" {warning(alert)}" if alert else ""
    return f"<div><b>{escape(title)}</b> {faint(' · '.join(notes))}{banner}</div>"


def _table(
    title: str, notes: Iterable[str], heads: Iterable[str], rows: Iterable[str], alert: str = ""
) -> str:
    grid = _grid(heads, rows, dimmed=bool(alert))
    return f'<div class="{NO_MATH}">{heading(title, notes, alert)}{grid}</div>'


def _grid(heads: Iterable[str], rows: Iterable[str], *, dimmed: bool = False) -> str:
    head = "".join(f'<th style="text-align:left">{escape(name)}</th>' for name in heads)
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return (
        f'<table style="margin-left:0;table-layout:auto;opacity:{0.6 if dimmed else 1}">'
        f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    )


def _count(total: int, noun: str) -> str:
    counted = f"1 {noun}" if total == 1 else f"{total} {noun}s"
    return f"{counted}, {MAX_ROWS} shown" if total > MAX_ROWS else counted


def roster(
    peers: Sequence[Presence],
    view: PresenceView,
    now: float,
    notes: Iterable[str] = (),
    alert: str = "",
) -> str:
    live_first = sorted(peers, key=lambda peer: peer.status == "offline")
    shown = live_first[:MAX_ROWS]
    heads = ["name", "role", "status", "activity", "last active", "condition"]
    rows = [_peer(peer, now) for peer in shown]
    if any(peer.card.description or peer.card.skills for peer in shown):
        heads.append("can do")
        rows = [row + _abilities(peer.card) for row, peer in zip(rows, shown, strict=True)]
    notes = [_count(len(peers), "peer"), *notes]
    return _table("Roster", notes, heads, rows, alert or _view_alert(view, now))


def skill_names(card: Card) -> str:
    return ", ".join(skill.name for skill in card.skills)


def _abilities(card: Card) -> str:
    skills = f"skills: {skill_names(card)}" if card.skills else ""
    return _cell(card.description, aside=skills, wraps=True)


def _view_alert(view: PresenceView, now: float) -> str:
    if view.stale_since is not None:
        seconds = max(0, now - view.stale_since) / 1000
        return f"stale for {age(seconds)}: this is the last known state"
    return "" if view.fresh else "unpopulated: the snapshot has not arrived"


def _peer(peer: Presence, now: float) -> str:
    ages = ages_at(peer, now)
    condition = peer.condition
    cells = (
        _cell(peer.card.name),
        _cell(peer.card.role),
        _cell(peer.status, dot=_COLOURS[peer.status], aside=age(ages.status_since)),
        _cell(peer.activity, aside=age(ages.activity_since), wraps=True),
        _cell(None if ages.active_at is None else f"{age(ages.active_at)} ago"),
        _cell(condition and condition.code, aside=age(ages.condition_since)),
    )
    return "".join(cells)


def posts(channel: str, messages: Sequence[Message], notes: Iterable[str], alert: str = "") -> str:
    heads = ("time (UTC)", "channel", "from", "text")
    rows = map(_post, messages[-MAX_ROWS:])
    return _table(f"#{channel}", [_count(len(messages), "post"), *notes], heads, rows, alert)


def _post(post: Message) -> str:
    when = to_time(post.ts)
    cells = (when and when.strftime("%Y-%m-%d %H:%M:%S"), post.channel, post.sender.name)
    return "".join(map(_cell, cells)) + _cell(spell_out(post), wraps=True)


def listing(
    title: str, noun: str, keys: Sequence[str], records: Sequence[Mapping[str, Any]]
) -> str:
    """A table of records, in which the columns of free text wrap."""
    rows = (
        "".join(_cell(row[key], wraps=key in ("description", "arguments")) for key in keys)
        for row in records[:MAX_ROWS]
    )
    heads = (key.replace("_", " ") for key in keys)
    return _table(title, [_count(len(records), noun)], heads, rows)


def facts(title: str, pairs: Mapping[str, object]) -> str:
    rows = (_cell(key) + _cell(value, wraps=True) for key, value in pairs.items() if value)
    return _table(title, [], [], rows)


def batch(
    title: str,
    total: int | None,
    by_peer: Mapping[str, int],
    errors: Mapping[str, int],
    notes: Iterable[str] = (),
    alert: str = "",
) -> str:
    """A batch's bar, its answers by peer, and its failures by error."""
    answered, failed = sum(by_peer.values()), sum(errors.values())
    of_total = "" if total is None else f" of {total:,}"
    notes = [f"{answered:,}{of_total} answered", f"{failed:,} failed", *notes]
    whole = total or answered + failed or 1
    bar = "".join(
        f'<div style="float:left;height:8px;width:{count / whole:.2%};background:{colour}"></div>'
        for count, colour in ((answered, _COLOURS["idle"]), (failed, _ALERT))
    )
    return (
        f'<div class="{NO_MATH}">{heading(title, notes, alert)}'
        f'<div style="max-width:36em;height:8px;margin:.5em 0;overflow:hidden;border-radius:4px;'
        f'background:rgba(128,128,128,.25)">{bar}</div>'
        f"{_tally('answers', 'peer', by_peer)}{_tally('failures', 'error', errors)}</div>"
    )


def _tally(unit: str, noun: str, counts: Mapping[str, int]) -> str:
    largest = Counter(counts).most_common(_MAX_TALLIED)
    rows = [_cell(f"{count:,}") + _cell(name, wraps=True) for name, count in largest]
    if rest := sum(counts.values()) - sum(count for _, count in largest):
        rows.append(_cell(f"{rest:,}") + _cell(f"other {noun}s"))
    return _grid((unit, noun), rows) if rows else ""
