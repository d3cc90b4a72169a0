"""Join links, server URLs and brokers' versions. No error repeats a link, which may be secret."""

from __future__ import annotations

import re
from urllib.parse import SplitResult, parse_qs, unquote, urlsplit

from attrs import field, frozen

from cotal_sync._wire import names
from cotal_sync.errors import BrokerTooOldError

DEFAULT_PORT = 4222
BROKER_FLOOR = (2, 12)
MAX_LINK = 65536
_MAX_HOST = 255

_FORM = "cotal[s]://[token@|user:password@]host[:port]/space[?channel=a,b]"
_HOST = re.compile(r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|[0-9a-f:.]*:[0-9a-f:.]*(?:%\w+)?")


@frozen
class JoinLink:
    """The parts of a join link."""

    server: str
    space: str
    tls: bool
    channels: tuple[str, ...]
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)


def parse_link(link: object) -> JoinLink:
    url = _split(names.check_text(link, "the join link"), "the join link", _FORM)
    if url.scheme not in ("cotal", "cotals"):
        raise ValueError(f"a join link looks like {_FORM}; give a nats:// URL as servers=")
    if "@" in url.path + url.query + url.fragment:
        raise ValueError("the join link has a stray '@'; percent-encode its token or password")
    space = _decode(url.path.lstrip("/").partition("/")[0])
    if not names.trim(space):
        raise ValueError(f"the join link names no space; it looks like {_FORM}")
    query = parse_qs(url.query, keep_blank_values=True)
    listed = query.get("channels", query.get("channel", [""]))[0]
    user = _decode(url.username or "")
    password = _decode(url.password or "")
    return JoinLink(
        server=f"nats://{_address(url, DEFAULT_PORT)}",
        space=names.check_space(space),
        tls=url.scheme == "cotals",
        channels=tuple(map(names.check_pattern, split_list(listed))),
        user=user if password else None,
        password=password or None,
        token=None if password else user or None,
    )


def parse_server(text: str) -> str:
    """A server URL in full, with its scheme and port."""
    whole = text if "://" in text else f"nats://{text.strip()}"
    url = _split(whole, "a server URL", "nats://host[:port]")
    ports = {"nats": DEFAULT_PORT, "tls": DEFAULT_PORT, "ws": 80, "wss": 443}
    if url.scheme not in ports:
        raise ValueError("a server URL starts with nats://, tls://, ws:// or wss://")
    if "@" in text:
        raise ValueError("a server URL may not hold a login; use token=, or user= and password=")
    path = url.path if url.scheme.startswith("ws") else ""
    if url.query or url.fragment or url.path not in (path, "/"):
        raise ValueError("a server URL names only the broker; give the space as space=")
    return f"{url.scheme}://{_address(url, ports[url.scheme])}{path}"


def split_list(text: str) -> list[str]:
    return [entry.strip() for entry in text.split(",") if entry.strip()]


def _split(text: str, what: str, form: str) -> SplitResult:
    if len(text) > MAX_LINK:
        raise ValueError(f"{what} is over the limit of {MAX_LINK} characters")
    try:
        url = urlsplit(names.trim(text))
        host = url.hostname or ""
        valid = url.port != 0 and len(host) <= _MAX_HOST and _HOST.fullmatch(host)
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(f"{what} has no valid host and port; it should look like {form}")
    return url


def _decode(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        raise ValueError("the join link has a %-escape that is not UTF-8; write % as %25") from None


def _address(url: SplitResult, default_port: int) -> str:
    host = url.hostname or ""
    return f"{f'[{host}]' if ':' in host else host}:{url.port or default_port}"


def meets_floor(version: object) -> bool:
    found = re.match(r"v?([0-9]{1,9})\.([0-9]{1,9})\.[0-9]", str(version))
    return found is not None and (int(found[1]), int(found[2])) >= BROKER_FLOOR


def check_broker(server: str, version: object) -> None:
    if not meets_floor(version):
        raise BrokerTooOldError(
            f"the broker at {server} is version {names.quoted(version)}; Cotal needs "
            "nats-server 2.12 or later, so upgrade it"
        )
