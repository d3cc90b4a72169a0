"""The ``conversations`` command."""

from __future__ import annotations

import argparse
from datetime import datetime, timezone
from functools import partial
from typing import NamedTuple

from cotal_sync._arguments import check_count
from cotal_sync._store import turns
from cotal_sync._store.store import Transaction
from cotal_sync._store.turn_record import TurnRecord
from cotal_sync._store.turns import ConversationKey
from cotal_sync._turns import outcomes, passes
from cotal_sync._turns.messages import question_body
from cotal_sync._wire import jsontext, names
from cotal_sync._wire.messages import Message, read_message
from cotal_sync._wire.progress import split_reports
from cotal_sync.cli import output, target
from cotal_sync.errors import CotalError, UsageError

LIMIT = 50
_HEADS = ("ID", "WITH", "STATE", "TURNS", "UPDATED", "QUESTION")


class _Turn(NamedTuple):
    """A turn as the store has it. Unlike a ``Turn``, reading this fetches and sends nothing."""

    record: TurnRecord
    question: Message
    #: Each reply, and whether it is the turn's result.
    replies: list[tuple[Message, bool]]
    error: CotalError | None


class _Conversation(NamedTuple):
    key: ConversationKey
    length: int
    updated_at: float
    #: The turn that is under way, or else the last.
    current: _Turn
    #: Every turn, for a transcript. A list of conversations leaves this empty.
    transcript: list[_Turn]


def conversations(args: argparse.Namespace) -> None:
    """List an identity's conversations in the store, or print the transcript of one."""
    link, words = target.split_link(args.words, 1)
    if len(words) > 1 or (words and (args.state or args.limit is not None)):
        raise ValueError("give one ID for a transcript, or else --state and --limit for a list")
    wanted = words[0] if words else None
    limit = LIMIT if args.limit is None else check_count(args.limit, "--limit")
    with target.Target(link, args, only_looks=True).reader() as endpoint:
        store = target.connect(endpoint).store
        load = partial(_load, space=endpoint.space, wanted=wanted, state=args.state, limit=limit)
        found = store.read(load) if store.exists() else []
    if not found:
        which = f"conversation {names.quoted(wanted)}" if wanted else "conversations"
        which = f"{args.state} {which}" if args.state else which
        absence = f"{endpoint.card.name!r} has no {which} in {store.location}"
        if wanted is not None:
            raise UsageError(f"{absence}; check --name, --creds and --store")
    if args.json:
        output.show_json({"conversations": list(map(_as_json, found))})
    elif not found:
        output.show(absence)
    elif wanted is None:
        output.show_table(_HEADS, map(_table_row, found))
    else:
        for conversation in found:
            _show_transcript(conversation)


def _load(
    tx: Transaction, space: str, wanted: str | None, state: str | None, limit: int
) -> list[_Conversation]:
    """Conversations with different peers or roles can have one id, so ``wanted`` may be several."""
    rows = turns.conversations(tx, state, limit, wanted)
    # A turn's id is printable ASCII. A database may refuse to compare other text.
    may_be_turn_id = wanted and not rows and wanted.isascii() and wanted.isprintable()
    if may_be_turn_id and (turn := turns.get(tx, str(wanted))):
        rows = [(turns.key_of(tx, turn.context_id), turn.context_id)]
    found = []
    for key, context_id in rows:
        if records := turns.of_conversation(tx, context_id, None, None):
            updated_at = max(record.changed_at for record in records)
            under_way = (each for each in records if not (each.finished or each.phase == "paused"))
            current = _load_turn(tx, space, next(under_way, records[-1]))
            transcript = [_load_turn(tx, space, record) for record in records] if wanted else []
            found.append(_Conversation(key, len(records), updated_at, current, transcript))
    return found


def _load_turn(tx: Transaction, space: str, record: TurnRecord) -> _Turn:
    question = jsontext.load(question_body(record, space, turns.content_of(tx, record.id)))
    replies = [
        (read_message(envelope), seq == record.result_seq)
        for seq, stored in turns.replies_of(tx, record.id)
        for envelope in split_reports(stored)
    ]
    error = outcomes.error_of(passes.news_of(tx, record), None)
    return _Turn(record, read_message(question), replies, error)


def _table_row(conversation: _Conversation) -> tuple[object, ...]:
    current = conversation.current
    return (
        conversation.key.name or current.record.id,
        conversation.key.target,
        current.record.state,
        conversation.length,
        output.clock_time(_to_time(conversation.updated_at)),
        output.summary(current.question),
    )


def _show_transcript(conversation: _Conversation) -> None:
    name, partner = conversation.key
    output.show(output.one_line(f"Conversation {name or '(no id)'} with {partner}"))
    for number, (record, question, replies, error) in enumerate(conversation.transcript, 1):
        peer = _peer_of(record)
        facts = {
            "peer": peer and (peer["name"] or peer["id"]),
            "attempts": record.attempts,
            "created": output.clock_time(_to_time(record.created_at)),
            "ended": record.ended_at and output.clock_time(_to_time(record.ended_at)),
        }
        output.show(f"\nTurn {number}, {record.id}: {record.state}")
        listed = (f"{fact} {value}" for fact, value in facts.items() if value is not None)
        output.show("  " + output.one_line(", ".join(listed)))
        labelled = [("result" if is_final else "reply", reply) for reply, is_final in replies]
        for label, message in [("question", question), *labelled]:
            said = output.indented(output.content(message))
            output.show(f"  {label} from {output.sender(message)}: {said}")
        if error:
            output.show(f"  error: {output.explain(error)}")


def _as_json(conversation: _Conversation) -> dict[str, object]:
    current = conversation.current
    kind, _, name = conversation.key.target.partition(" ")
    described: dict[str, object] = {
        "id": conversation.key.name,
        "to": name if kind == "peer" else None,
        "role": name if kind == "role" else None,
        "state": current.record.state,
        "turn_count": conversation.length,
        "updated_at": _to_time(conversation.updated_at),
    }
    return described | {"turns": list(map(_turn_as_json, conversation.transcript or [current]))}


def _turn_as_json(turn: _Turn) -> dict[str, object]:
    record, question, replies, error = turn
    return {
        "id": record.id,
        "state": record.state,
        "peer": _peer_of(record),
        "attempts": record.attempts,
        "created_at": _to_time(record.created_at),
        "ended_at": _to_time(record.ended_at),
        "error": error and {"code": error.code, "message": str(error)},
        "question": output.message_json(question),
        "replies": [output.message_json(reply) | {"is_final": final} for reply, final in replies],
    }


def _peer_of(record: TurnRecord) -> dict[str, str | None] | None:
    """Who has the question, or had it last. A role's queued question may yet go to any holder."""
    if record.peer is None or (record.role and record.is_unsent):
        return None
    return {"id": record.peer, "name": record.peer_name}


def _to_time(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, timezone.utc)
