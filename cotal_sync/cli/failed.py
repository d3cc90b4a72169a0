"""The ``failed`` command."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import pkgutil
import sys
from collections.abc import Iterator

from cotal_sync._session.failures import FailedMessage
from cotal_sync._wire.names import quoted
from cotal_sync.cli import output, target
from cotal_sync.endpoint import CotalEndpoint
from cotal_sync.errors import UsageError

_ACTIONS = ("list", "retry", "discard")
FORMS = ("[LINK] [list]", "[LINK] discard (ID... | --all)", "retry --app APP (ID... | --all)")
_HEADS = ("ID", "FAILED AT", "FROM", "TO", "ATTEMPTS", "TEXT", "ERROR")


def failed(args: argparse.Namespace) -> int:
    """List, retry or discard the messages that an identity's handlers have failed on."""
    link, words = target.split_link(args.words, 0)
    action, *ids = words or ["list"]
    _check_request(action, ids, args)
    with _endpoint(link, args) as endpoint:
        target.connect(endpoint)
        listed = endpoint.failed()
        if action == "list":
            _show(listed, endpoint, as_json=args.json)
            return 0
        chosen = listed if args.all else _select(listed, ids)
        results = [_act(action, each, quietly=args.json) for each in chosen]
    if args.json:
        output.show_json({"results": results})
    return int(any(result["outcome"] == "failed" for result in results))


def _check_request(action: str, ids: list[str], args: argparse.Namespace) -> None:
    if action not in _ACTIONS or (action == "list" and (ids or args.all)):
        raise ValueError(f"give {' or '.join(FORMS)}")
    if action != "list" and bool(ids) == args.all:
        raise ValueError(f"{action} takes either some ids or --all")
    if action == "retry" and args.app is None:
        raise ValueError(
            "a retry runs your handler, so name the endpoint that has it: --app MODULE:NAME"
        )


@contextlib.contextmanager
def _endpoint(link: str | None, args: argparse.Namespace) -> Iterator[CotalEndpoint]:
    if args.app is None:
        with target.Target(link, args, only_looks=False).reader() as endpoint:
            yield endpoint
        return
    if link or any(getattr(args, key) is not None for key in target.ENDPOINT_OPTIONS):
        raise ValueError("--app names the mesh, the identity and the store; give none of them")
    # What the application prints must not get into this command's own output.
    with contextlib.redirect_stdout(sys.stderr):
        endpoint = _import_endpoint(args.app)
    endpoint.on("warning", _complain_unless_expected)
    endpoint.on("error", lambda _: None)  # A handler's error is printed with its message.
    try:
        yield endpoint
    finally:
        endpoint.stop()


def _import_endpoint(name: str) -> CotalEndpoint:
    # A console script, unlike `python -m`, does not have the working folder on its path.
    sys.path.insert(0, os.getcwd())
    try:
        endpoint = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import --app {quoted(name)} as MODULE:NAME: {error}") from None
    if not isinstance(endpoint, CotalEndpoint):
        raise ValueError(f"--app {quoted(name)} is no endpoint; it looks like myapp.worker:mesh")
    return endpoint


def _complain_unless_expected(warning: Exception) -> None:
    if getattr(warning, "code", None) != "not-started":
        output.complain(warning)


def _select(failed: list[FailedMessage], ids: list[str]) -> list[FailedMessage]:
    known = {each.message.id for each in failed}
    if unknown := [each for each in ids if each not in known]:
        raise UsageError(f"no failed message has the id {quoted(unknown[0])}; nothing was changed")
    return [each for each in failed if each.message.id in ids]


def _act(action: str, failed: FailedMessage, *, quietly: bool) -> dict[str, str | None]:
    error = None
    if action == "discard":
        failed.discard()
        outcome = "discarded"
    else:
        outcome, error = _retry(failed)
    if not quietly:
        output.show(output.one_line(f"{failed.message.id} {outcome} {error or ''}"))
    return {"id": failed.message.id, "outcome": outcome, "error": error}


def _retry(failed: FailedMessage) -> tuple[str, str | None]:
    """The outcome, and the error if it has failed again."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            outcome = failed._retry(None, math.inf)
    except UsageError as error:  # One message without a handler must not keep the rest waiting.
        return "failed", str(error)
    return outcome, failed.error if outcome == "failed" else None


def _show(failed: list[FailedMessage], endpoint: CotalEndpoint, *, as_json: bool) -> None:
    if as_json:
        output.show_json({"failed": list(map(_as_json, failed))})
    elif failed:
        output.show_table(_HEADS, map(_describe, failed))
    else:
        store = endpoint._sessions.config.store
        is_missing = store.kind == "file" and not os.path.exists(store.address)
        remark = ", which does not exist" if is_missing else ""
        output.show(f"{endpoint.card.name!r} has no failed messages in {store}{remark}")


def _as_json(failed: FailedMessage) -> dict[str, object]:
    keys = ("kind", "handler", "error", "traceback", "attempts", "reason", "failed_at")
    return output.message_json(failed.message) | {key: getattr(failed, key) for key in keys}


def _describe(failed: FailedMessage) -> tuple[object, ...]:
    message = failed.message
    return (
        message.id,
        output.clock_time(failed.failed_at),
        message.context_id if failed.kind == "turn" else output.sender(message),
        {"dm": "inbox", "turn": "on_turn"}.get(failed.kind) or output.destination(message),
        failed.attempts,
        output.summary(message),
        failed.error,
    )
