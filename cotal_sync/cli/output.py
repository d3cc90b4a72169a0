"""Everything that the commands print. Peers' text must not be able to drive the terminal."""

from __future__ import annotations

import json
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TextIO

import attrs

from cotal_sync._notebook.markup import CONTROLS, spell_out, to_time
from cotal_sync._wire.credentials import redact
from cotal_sync._wire.jsontext import respell_infinities
from cotal_sync._wire.messages import Message
from cotal_sync.errors import CotalError, RemoteError
from cotal_sync.values import Reply

# The login in a link. A link that was mistaken for a path has only one slash after its scheme,
# and a link may have no scheme at all.
_LINK_LOGIN = re.compile(r"(://?)(?!/?\[token@)\S*@|[^\s'\"/]+@(?=[\w.-]+[:/])")
# Wide enough for a whole id, since a shortened id cannot be pasted into another command.
_WIDEST_CELL = 100
_SUMMARY_WIDTH = 40
# The library's errors name its Python arguments, and these are the command's words for them.
# A phrase comes before any shorter phrase that it contains.
_OPTION_FOR = {
    "use token=, or user= and password=": "put the login in a join link",
    "bearer= and sentinel_creds=": "the COTAL_BEARER_CMD variables",
    "pass an SSLContext as tls=": "name its certificate file in SSL_CERT_FILE",
    "tls=True": "COTAL_TLS=1",
    "`instance`": "--instance",
    "as_agent=True": "--as-agent",
    "servers=": "COTAL_SERVERS",
    "lifecycle_uid=": "COTAL_LIFECYCLE_UID",
    **{f"{name}=": f"--{name}" for name in ("creds", "name", "space", "store", "since", "timeout")},
}
_ARGUMENT = re.compile(rf"(?<![^\s(])({'|'.join(map(re.escape, _OPTION_FOR))})(?=['\s,.;)]|$)")


def clean(text: object) -> str:
    """The text without its control characters, apart from newlines and tabs."""
    return CONTROLS.sub("", str(text))


def one_line(text: object) -> str:
    return " ".join(clean(text).split())


def without_secrets(text: str) -> str:
    return redact(_LINK_LOGIN.sub(r"\1<secret>@", text))


def explain(problem: object) -> str:
    """A problem as one line, which names the command's options in place of the library's.

    Secrets are hidden, since an error may quote a link or a credential that was out of place.
    """
    text = without_secrets(one_line(problem))
    if isinstance(problem, RemoteError):
        return text  # A peer wrote this text, so it does not name our arguments.
    return _ARGUMENT.sub(_as_option, text)


def _as_option(found: re.Match[str]) -> str:
    has_value = found.string.startswith("'", found.end())
    return _OPTION_FOR[found[1]] + (" " if has_value else "")


def indented(text: str) -> str:
    """The text with its later lines indented, so that none can pass for another message."""
    return clean(text).replace("\n", "\n    ")


def show(text: object = "", file: TextIO | None = None, end: str = "\n") -> None:
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    print(clean(text).encode(encoding, "replace").decode(encoding), end=end, file=file, flush=True)


def complain(problem: object) -> None:
    show(f"cotal-sync: {explain(problem)}", sys.stderr)


def report(args: Namespace, value: object, text: str) -> None:
    """Print a command's result: the value with ``--json``, and otherwise the text, if any."""
    if args.json:
        show_json(value)
    elif text:
        show(text)


def show_json(value: object) -> None:
    """One line of printable ASCII. JSON's escapes keep peers' text whole, and harmless."""
    show(respell_infinities(json.dumps(value, default=_as_json)))


def _as_json(value: Message | Reply | CotalError | datetime) -> object:
    if isinstance(value, Message):
        return message_json(value)
    if isinstance(value, Reply):
        return message_json(value.message) | {"is_final": value.is_final}
    if isinstance(value, CotalError):
        return {"code": value.code, "message": str(value)}
    return value.isoformat()


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The rows in columns under their heads. With no rows, it is empty."""
    lines = [[_cell(value) for value in row] for row in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    return text if len(lines) > 1 else ""


def _cell(value: object, width: int = _WIDEST_CELL) -> str:
    text = one_line("-" if value in (None, "") else value)
    return text if len(text) <= width else text[: width - 3] + "..."


def message_json(message: Message) -> dict[str, object]:
    return {
        "id": message.id,
        "ts": to_time(message.ts),
        "from": attrs.asdict(message.sender),
        "channel": message.channel,
        "to": message.to,
        "role": message.to_service,
        "reply_to": message.reply_to,
        "context_id": message.context_id,
        "text": message.text,
        "data": message.data,
    }


def content(message: Message) -> str:
    """Every part, less the markers that this library adds for its own use."""
    shown = tuple(part for part in message.parts if not part.kind.startswith("cotal-sync."))
    return spell_out(attrs.evolve(message, parts=shown))


def sender(message: Message) -> str:
    return one_line(message.sender.name or message.sender.id)


def destination(message: Message) -> str:
    if message.channel:
        return f"#{message.channel}"
    return f"role {message.to_service}" if message.to_service else str(message.to)


def quote(message: Message) -> str:
    return f"{sender(message)}: {indented(content(message))}"


def log_entry(message: Message) -> str:
    when = clock_time(to_time(message.ts))
    head = one_line(f"{when} {sender(message)} -> {destination(message)}:")
    return f"{head} {indented(content(message))}"


def summary(message: Message) -> str:
    return _cell(content(message), _SUMMARY_WIDTH)


def clock_time(when: datetime | None) -> str:
    try:
        return f"{when.astimezone():%Y-%m-%d %H:%M:%S}" if when else "-"
    except (OverflowError, OSError, ValueError):  # A peer's stamp can be at the calendar's end.
        return "-"
