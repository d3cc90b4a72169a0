"""The commands that work on an identity's rows in the store: ``conversations`` and ``failed``."""

from __future__ import annotations

import contextlib
import math
import os
import pkgutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from datetime import datetime, timezone
from functools import partial

from cotal_sync._arguments import check_count
from cotal_sync._session.failures import FailedMessage
from cotal_sync._store import turns
from cotal_sync._store.store import Transaction
from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._turns import messages
from cotal_sync._turns.messages import question_body
from cotal_sync._wire import jsontext
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.messages import read_message
from cotal_sync._wire.names import quoted
from cotal_sync._wire.progress import split_reports
from cotal_sync.cli import output, target
from cotal_sync.endpoint import CotalEndpoint
from cotal_sync.errors import UsageError
from cotal_sync.values import Reply

MOST_CONVERSATIONS = 50


def conversations(args: Namespace) -> None:
    """List an identity's conversations in the store, or print the transcript of one."""
    words = target.take_link(args, 1)
    if len(words) > 1 or (words and (args.state or args.limit is not None)):
        raise ValueError("give one ID for a transcript, or else --state and --limit for a list")
    wanted = words[0] if words else None
    limit = MOST_CONVERSATIONS if args.limit is None else check_count(args.limit, "--limit")
    with target.reader(args) as endpoint:
        store = target.connect(endpoint).store
        load = partial(_load, space=endpoint.space, wanted=wanted, state=args.state, limit=limit)
        found = store.read(load) if store.exists() else []
    absent = f"{endpoint.card.name!r} has no"
    if wanted is None:
        heads = ("ID", "WITH", "STATE", "TURNS", "UPDATED", "QUESTION")
        which = f"{args.state} conversations" if args.state else "conversations"
        table = output.table(heads, map(_table_row, found))
        text = table or f"{absent} {which} in {store.location}"
    elif found:
        text = "\n".join(line for conversation in found for line in _transcript(conversation))
    else:
        raise UsageError(
            f"{absent} conversation {quoted(wanted)} in {store.location}; "
            "check --name, --creds and --store"
        )
    output.report(args, {"conversations": found}, text)


def _load(
    tx: Transaction, space: str, wanted: str | None, state: str | None, limit: int
) -> list[Json]:
    """Conversations with different peers or roles can have one id, so ``wanted`` may be several.

    A ``wanted`` conversation has every turn. Any other has the turn under way, or else the last.
    """
    rows = turns.conversations(tx, state, limit, wanted)
    # A turn's id is printable ASCII. A database may refuse to compare other text.
    may_be_turn_id = wanted and not rows and wanted.isascii() and wanted.isprintable()
    if may_be_turn_id and (turn := turns.get(tx, str(wanted))):
        rows = [(turns.key_of(tx, turn.context_id), turn.context_id)]
    found = []
    for key, context_id in rows:
        if records := turns.of_conversation(tx, context_id, None, None):
            under_way = (each for each in records if not (each.finished or each.phase == "paused"))
            current = next(under_way, records[-1])
            shown = records if wanted else [current]
            kind, _, name = key.target.partition(" ")
            conversation = {
                "id": key.name,
                "to": name if kind == "peer" else None,
                "role": name if kind == "role" else None,
                "state": current.state,
                "turn_count": len(records),
                "updated_at": _to_time(max(record.changed_at for record in records)),
                "turns": [_load_turn(tx, space, record) for record in shown],
            }
            found.append(conversation)
    return found


def _load_turn(tx: Transaction, space: str, record: TurnRecord) -> Json:
    """A turn as the store has it. Unlike reading a ``Turn``, this fetches and sends nothing."""
    question = question_body(record, space, turns.content_of(tx, record.id))
    return {
        "id": record.id,
        "state": record.state,
        "peer": {"id": record.peer, "name": record.peer_name} if record.holder else None,
        "attempts": record.attempts,
        "created_at": _to_time(record.created_at),
        "ended_at": _to_time(record.ended_at),
        "error": messages.error_of(record, turns.result_of(tx, record)),
        "question": read_message(jsontext.load(question)),
        "replies": [
            Reply(seq, read_message(envelope), is_final=seq == record.result_seq)
            for seq, stored in turns.replies_of(tx, record.id)
            for envelope in split_reports(stored)
        ],
    }


def _to_time(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, timezone.utc)


def _partner(conversation: Json) -> str:
    return f"role {conversation['role']}" if conversation["role"] else f"peer {conversation['to']}"


def _table_row(conversation: Json) -> tuple[object, ...]:
    (turn,) = conversation["turns"]
    return (
        conversation["id"] or turn["id"],
        _partner(conversation),
        conversation["state"],
        conversation["turn_count"],
        output.clock_time(conversation["updated_at"]),
        output.summary(turn["question"]),
    )


def _transcript(conversation: Json) -> Iterator[str]:
    name = conversation["id"] or "(no id)"
    yield output.one_line(f"Conversation {name} with {_partner(conversation)}")
    for number, turn in enumerate(conversation["turns"], 1):
        facts = {
            "peer": turn["peer"] and (turn["peer"]["name"] or turn["peer"]["id"]),
            "attempts": turn["attempts"],
            "created": output.clock_time(turn["created_at"]),
            "ended": turn["ended_at"] and output.clock_time(turn["ended_at"]),
        }
        listed = (f"{fact} {value}" for fact, value in facts.items() if value is not None)
        yield f"\nTurn {number}, {turn['id']}: {turn['state']}"
        yield "  " + output.one_line(", ".join(listed))
        yield f"  question from {output.quote(turn['question'])}"
        for reply in turn["replies"]:
            yield f"  {'result' if reply.is_final else 'reply'} from {output.quote(reply.message)}"
        if turn["error"]:
            yield f"  error: {output.explain(turn['error'])}"


def failed(args: Namespace) -> int:
    """List, retry or discard the messages that an identity's handlers have failed on."""
    action, *ids = target.take_link(args, 0) or ["list"]
    if action not in ("list", "retry", "discard") or (action == "list" and (ids or args.all)):
        raise ValueError(f"give {' or '.join(args.forms)}")
    if action != "list" and bool(ids) == args.all:
        raise ValueError(f"{action} takes either some ids or --all")
    if action == "retry" and args.app is None:
        raise ValueError(
            "a retry runs your handler, so name the endpoint that has it: --app MODULE:NAME"
        )
    opening = target.reader(args, only_looks=False) if args.app is None else _application(args)
    with opening as endpoint:
        store = target.connect(endpoint).store
        listed = endpoint.failed()
        if action != "list":
            return _act_on_each(args, action, listed if args.all else _select(listed, ids))
    heads = ("ID", "FAILED AT", "FROM", "TO", "ATTEMPTS", "TEXT", "ERROR")
    is_missing = store.location.kind == "file" and not store.exists()
    remark = ", which does not exist" if is_missing else ""
    absence = f"{endpoint.card.name!r} has no failed messages in {store.location}{remark}"
    table = output.table(heads, map(_failed_row, listed))
    output.report(args, {"failed": list(map(_failed_json, listed))}, table or absence)
    return 0


@contextlib.contextmanager
def _application(args: Namespace) -> Iterator[CotalEndpoint]:
    """The endpoint that ``--app`` names."""
    if args.link or target.endpoint_options(args):
        raise ValueError("--app names the mesh, the identity and the store; give none of them")
    name = quoted(args.app)
    # A console script, unlike `python -m`, does not have the working folder on its path.
    sys.path.insert(0, os.getcwd())
    try:
        # What the application prints must not get into this command's own output.
        with contextlib.redirect_stdout(sys.stderr):
            endpoint = pkgutil.resolve_name(args.app)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import --app {name} as MODULE:NAME: {error}") from None
    if not isinstance(endpoint, CotalEndpoint):
        raise ValueError(f"--app {name} is no endpoint; it looks like myapp.worker:mesh")
    endpoint.on("warning", _complain_unless_expected)
    endpoint.on("error", lambda _: None)  # A handler's error is printed with its message.
    try:
        yield endpoint
    finally:
        endpoint.stop()


def _complain_unless_expected(warning: Exception) -> None:
    if getattr(warning, "code", None) != "not-started":
        output.complain(warning)


def _select(listed: list[FailedMessage], ids: list[str]) -> list[FailedMessage]:
    known = {each.message.id for each in listed}
    if unknown := [each for each in ids if each not in known]:
        raise UsageError(f"no failed message has the id {quoted(unknown[0])}; nothing was changed")
    return [each for each in listed if each.message.id in ids]


def _act_on_each(args: Namespace, action: str, chosen: list[FailedMessage]) -> int:
    results = []
    for each in chosen:
        outcome, error = _act(action, each)
        results.append({"id": each.message.id, "outcome": outcome, "error": error})
        if not args.json:
            output.show(output.one_line(f"{each.message.id} {outcome} {error or ''}"))
    output.report(args, {"results": results}, "")
    return int(any(result["outcome"] == "failed" for result in results))


def _act(action: str, failed: FailedMessage) -> tuple[str, str | None]:
    """Retry or discard a message. Returns the outcome, and the error if it has failed again."""
    if action == "discard":
        failed.discard()
        return "discarded", None
    try:
        with contextlib.redirect_stdout(sys.stderr):
            outcome = failed._retry(None, math.inf)
    except UsageError as error:  # One message without a handler must not keep the rest waiting.
        return "failed", str(error)
    return outcome, failed.error if outcome == "failed" else None


def _failed_json(failed: FailedMessage) -> dict[str, object]:
    keys = ("kind", "handler", "error", "traceback", "attempts", "reason", "failed_at")
    return output.message_json(failed.message) | {key: getattr(failed, key) for key in keys}


def _failed_row(failed: FailedMessage) -> tuple[object, ...]:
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
