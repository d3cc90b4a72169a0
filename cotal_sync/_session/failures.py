"""The failed list: setting messages aside, telling their askers, and trying them again."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from functools import partial
from time import monotonic
from typing import Any, Literal, cast

import attrs
from msgspec.structs import replace

from cotal_sync._arguments import check_count, check_function, deadline_after
from cotal_sync._engine import (
    STORE_TIMEOUT,
    DeliveryAttempt,
    Engine,
    Failure,
    Handler,
    InboundMessage,
    RetryFromStore,
    stopped_error,
)
from cotal_sync._rules.retrying import has_asker
from cotal_sync._rules.store_queue import QueueRequest, QueueResponse
from cotal_sync._session import attempt_log, invoking
from cotal_sync._session.session import Session
from cotal_sync._store import failed, queue
from cotal_sync._store.failed import FailedRow
from cotal_sync._store.store import Store, Transaction
from cotal_sync._wire import envelopes, extensions, jsontext, marks
from cotal_sync._wire.messages import Message, read_message
from cotal_sync._wire.names import covers, quoted
from cotal_sync.delivery import NOUNS
from cotal_sync.errors import CotalError, CotalWarning, UsageError
from cotal_sync.types import FailureReason, HandlerKind


class FailedMessage:
    """A message in the failed list, where it stays until ``retry()`` works or ``discard()``."""

    def __init__(self, session: Session, row: FailedRow) -> None:
        self._session = session
        self._row = row

    @property
    def message(self) -> Message:
        """The message as it arrived.

        For a turn it is empty. Its ``id`` is the turn's, and ``context_id`` names the conversation.
        """
        return read_message(marks.hide(self._row.envelope))

    @property
    def kind(self) -> HandlerKind:
        """``dm``, ``channel``, ``anycast``, or ``turn`` for a turn that ``on_turn`` failed on."""
        return cast(HandlerKind, self._row.details["kind"])

    @property
    def handler(self) -> str | None:
        """The qualified name of the handler that failed, or None for a ``receive()``."""
        return cast(str | None, self._row.details["handler"])

    @property
    def error(self) -> str:
        """The last exception's type and text, or the text that was given to ``fail()``."""
        return str(self._row.details["error"])

    @property
    def traceback(self) -> str:
        """Where that exception was raised, then each of its causes and group members, or ``""``."""
        return str(self._row.details["traceback"])

    @property
    def attempts(self) -> int:
        """How many attempts have failed, those of ``retry()`` included."""
        return int(self._row.details["attempts"])

    @property
    def reason(self) -> FailureReason:
        """Why it was set aside."""
        return cast(FailureReason, self._row.details["reason"])

    @property
    def failed_at(self) -> datetime:
        """When it last failed, by the store's clock."""
        return datetime.fromtimestamp(self._row.failed_at, timezone.utc)

    def retry(
        self, handler: Callable[[Any], object] | None = None, timeout: float | None = None
    ) -> bool:
        """Run the handler on the original message once more, and wait for it.

        A reply goes to the original sender. The handler runs on its own threads if the endpoint
        is started, and otherwise on the calling thread.

        Args:
            handler: A function to call in place of the registered handler, on the calling thread.
            timeout: Seconds to wait for the store and for the handler's threads. By default the
                threads are waited for without end.

        Returns:
            True if this call has handled the message, which has left the list. After a failure it
            stays there, with the new ``error`` and one more of ``attempts``. It is also False,
            with nothing run, if the message has left the list or another call is retrying it.

        Raises:
            UsageError: There is no handler for it.
            StoreError: The store cannot be used.
            CotalTimeoutError: The handler did not finish in time. It goes on, and the message
                leaves the list if it is handled.
        """
        return self._retry(handler, deadline_after(timeout, math.inf)) == "handled"

    def discard(self) -> None:
        """Remove it from the list for good. It does nothing if it has gone already.

        Raises:
            StoreError: The store cannot be used.
        """
        self._usable_session().store.write(lambda tx: failed.remove(tx, self._row.key))

    def _retry(
        self, function: Callable[[Any], object] | None, deadline: float
    ) -> Literal["handled", "failed", "skipped"]:
        session = self._usable_session()
        if function is None:
            handler = self._registered_handler()
        else:
            check_function(function, "the handler")
            handler = Handler(self.kind, function, invoking.name_of(function), slot=object())
        # The claim keeps two calls, in any processes, from running the message at once.
        claim = partial(failed.claim, key=self._row.key, token=os.urandom(8).hex())

        def renew(seconds: float) -> None:
            session.store.write(partial(claim, seconds=seconds, is_new=False))

        take = partial(claim, seconds=session.settings.ack_wait, is_new=True)
        row = session.store.write(take, min(deadline, session.deadline(None)))
        if row is None:
            return "skipped"
        self._row = row
        failure = self._run(handler, renew, deadline)
        self._record(failure)
        return "failed" if failure else "handled"

    def _usable_session(self) -> Session:
        self._session.check_process()
        self._session.check_usable()
        return self._session

    def _registered_handler(self) -> Handler:
        found = [each for each in self._session.registrations.handlers if each.kind == self.kind]
        if self.kind == "channel":
            found = self._among_channel_handlers(found)
        if len(found) != 1:
            raise UsageError(
                f"cannot tell which handler is to retry this {NOUNS[self.kind]}, which "
                f"failed in {self.handler or 'receive()'}; register it, or pass it to retry()"
            )
        return found[0]

    def _among_channel_handlers(self, handlers: list[Handler]) -> list[Handler]:
        """The handler that failed on a post. The channel's others must not get the post again."""
        channel = self._row.envelope["channel"]
        matching = [each for each in handlers if covers(each.pattern, channel)]
        by_function = {id(each.function): each for each in reversed(matching)}
        named = [each for each in by_function.values() if each.name == self.handler]
        if len(named) > 1:
            return [each for each in named if each.pattern == self._row.details["pattern"]]
        # A handler that was the only one on its channel may have been renamed when it was fixed.
        return named or (list(by_function.values()) if self._row.details["alone"] else [])

    def _run(
        self, handler: Handler, renew: Callable[[float], None], deadline: float
    ) -> Failure | None:
        session = self._session
        envelope = jsontext.clone(self._row.envelope)
        inbound = InboundMessage(self.kind, envelope, None, 0, None)
        inbound.historical = self._row.details["historical"]
        retry = RetryFromStore(session.base_engine.ctx, inbound, handler, self.attempts + 1)
        session.post(retry.keep_claim, partial(renew, session.settings.ack_wait))
        try:
            # A handler that calls retry() runs it inline: waiting for its own pool could deadlock.
            has_run = not session.workers.in_handler() and session.call(
                "retry()", partial(session.engine.retry_on_pool, retry), deadline
            )
        except BaseException:
            session.post(retry.finish_unattended, self._record)
            raise
        if not has_run:
            try:
                invoking.run_handler(session, retry.attempt, interruptible=True)
            except KeyboardInterrupt:
                session.post(retry.take_back, retry.attempt)
                renew(0)  # This ends the claim.
                raise
            session.call("retry()", retry.wait, math.inf)
        return retry.attempt.failure

    def _record(self, failure: Failure | None) -> None:
        """Store how a retry went, which also ends its claim."""
        row = self._row
        if failure is None:
            self._session.store.write(lambda tx: failed.remove(tx, row.key))
        else:
            details = row.details | _describe(failure, self.attempts + 1)
            now = self._session.store.write(lambda tx: failed.update(tx, row.key, details))
            self._row = replace(row, details=details, failed_at=now)

    def __repr__(self) -> str:
        message_id = quoted(self._row.envelope["id"])
        return f"<FailedMessage {self.kind} {message_id}: {quoted(self.error)}>"


def list_failed(session: Session, limit: int | None) -> list[FailedMessage]:
    if limit is not None:
        check_count(limit, "limit")
    if not isinstance(session.base_engine, Engine):
        raise UsageError("a DM-only reader has no store, and so no failed list")
    if not session.store.exists():
        return []
    rows = session.store.read(lambda tx: failed.oldest(tx, limit))
    return [FailedMessage(session, row) for row in rows]


@attrs.frozen
class EngineStore:
    """What the engine calls, off the loop, to use the store's queues and its failed list."""

    #: A weak reference, since the engine must not keep its session alive.
    _session: Callable[[], Session | None]
    _store: Store

    def exchange(self, request: QueueRequest) -> QueueResponse:
        return queue.exchange(self._store, request, monotonic() + STORE_TIMEOUT)

    def set_aside(self, attempts: Sequence[DeliveryAttempt]) -> None:
        session = self._session()
        if session is None:
            raise stopped_error()
        rows = [_row_of(session, attempt) for attempt in attempts]
        recorded = [attempt_log.key_of(attempt) for attempt in attempts if attempt.recorded]

        def save(tx: Transaction) -> float:
            failed.add(tx, rows)
            failed.forget_attempts(tx, recorded)
            return tx.now

        try:
            now = self._store.write(save, monotonic() + STORE_TIMEOUT)
        finally:
            # Tell the askers even if the store is failing. The handler will not run again, so they
            # would wait in vain.
            for attempt in attempts:
                _tell_asker(session, attempt)
        for row in rows:
            session.emit("failed", FailedMessage(session, replace(row, failed_at=now)))

    def note_hand_backs(self, attempts: Sequence[DeliveryAttempt]) -> None:
        attempt_log.note_hand_backs(self._store, attempts)


def _describe(failure: Failure, attempts: int) -> dict[str, Any]:
    return {"error": failure.error, "traceback": failure.traceback, "attempts": attempts}


def _row_of(session: Session, attempt: DeliveryAttempt) -> FailedRow:
    assert attempt.failure
    inbound = attempt.inbound
    envelope = inbound.envelope
    if inbound.frame and inbound.kind != "turn":
        envelope = envelopes.open_envelope(inbound.kind, inbound.frame[0], b"", inbound.frame[1])
    handler = attempt.pool.handler if attempt.pool else None
    details = _describe(attempt.failure, attempt.number) | {
        "kind": inbound.kind,
        "reason": attempt.reason,
        "handler": handler and handler.name,
        "historical": inbound.historical,
    }
    if inbound.kind == "turn":
        return FailedRow(failed.turn_key(envelope["id"]), envelope, details)
    place = 0
    if inbound.kind == "channel":
        handlers = session.registrations.handlers
        matching = [h for h in handlers if h.pattern and covers(h.pattern, envelope["channel"])]
        details |= {"pattern": handler and handler.pattern, "alone": len(matching) <= 1}
        place = matching.index(handler) if handler in matching else 0
    # Two messages with no id can be identical, and must still get separate rows.
    identity = envelope["id"] or os.urandom(16).hex()
    facts = inbound.kind, envelope["from"]["id"], identity, envelope.get("ts")
    key = hashlib.sha256(ascii((facts, details["handler"], place)).encode()).hexdigest()
    return FailedRow(key, envelope, details)


def _tell_asker(session: Session, attempt: DeliveryAttempt) -> None:
    envelope = attempt.inbound.envelope
    if attempt.answered or not has_asker(envelope):
        return
    assert attempt.failure
    attempt.answered = True
    marker = [extensions.error_part(attempt.failure.exception_type)]
    content = envelopes.write_content(
        attempt.failure.public_text, None, marker, envelope["id"] or None, envelope["contextId"]
    )
    emit = session.emit  # The future must not keep the session alive.

    def warn(error: BaseException | None) -> None:
        if error:
            message_id = envelope["id"]
            text = f"the asker of message {quoted(message_id)} may not hear that it failed: {error}"
            emit("warning", CotalWarning(text, code="asker-not-told", message_id=message_id))

    try:
        route = envelopes.route_to("dm", envelope["from"]["id"])
        sent = session.send_later(route, content, (), session.deadline(None))
    except (CotalError, ValueError) as error:
        warn(error)
    else:
        sent.add_done_callback(lambda done: warn(done.exception()))
