"""Registers and removes handlers and listeners, and polls for what no handler claims."""

from __future__ import annotations

import contextlib
import inspect
import math
import weakref
from collections.abc import Callable, Generator, Iterator
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import attrs

from cotal_sync._arguments import (
    check_count,
    check_flag,
    check_function,
    check_seconds,
    check_timeout,
)
from cotal_sync._engine import DEFAULT_MAX_HOLD, Handler
from cotal_sync._notebook import shell
from cotal_sync._rules.backoff import retry_delay
from cotal_sync._runtime import process
from cotal_sync._runtime.logs import log
from cotal_sync._session import attempt_log, channels
from cotal_sync._session.invoking import name_of, unwrap
from cotal_sync._session.manager import SessionManager
from cotal_sync.delivery import NOUNS, Delivery
from cotal_sync.errors import CotalTimeoutError, EndpointStoppedError, UsageError
from cotal_sync.types import HandlerKind

F = TypeVar("F")

_MAX_THREADS = 512

#: The notebook cell, if any, that registered each handler.
_origins: weakref.WeakKeyDictionary[Handler, shell.CellRun] = weakref.WeakKeyDictionary()


def add(
    sessions: SessionManager, function: F, kind: HandlerKind, pattern: str, options: dict[str, Any]
) -> F:
    """Register a handler, and return its function."""
    handler = _make_handler(function, kind, pattern, options)
    process.notice_fork()
    sessions.check_can_handle(handler)
    cell = shell.current_cell()
    with sessions.lock:
        replaced = [old for old in sessions.registrations.handlers if _replaces(handler, old, cell)]
        if replaced:
            handler = attrs.evolve(handler, slot=replaced[0].slot)
        _swap(sessions, replaced, [handler])
    if cell:
        _origins[handler] = cell
    if session := sessions.running_peer():
        try:
            if pattern:
                channels.join(sessions, pattern, None)
            elif kind == "turn":
                session.follow_all_turns(sessions.deadline(None))
        except BaseException:
            _swap(sessions, [handler], replaced)
            raise
    log.info("%r has %s as a %s handler", sessions.config.settings.name, handler.name, NOUNS[kind])
    return function


def remove(sessions: SessionManager, function: Callable[..., object]) -> None:
    session = sessions.running()
    registrations = sessions.registrations
    with sessions.lock:
        registrations.listeners = {
            event: tuple(listener for listener in listeners if listener != function)
            for event, listeners in registrations.listeners.items()
        }
        registrations.middleware = tuple(m for m in registrations.middleware if m != function)
        _swap(sessions, [old for old in registrations.handlers if old.function == function], [])
    if session:
        # Once the loop has caught up, it has taken back what was queued for the handler.
        with contextlib.suppress(EndpointStoppedError):
            session.read(lambda: None)


def receive(sessions: SessionManager, timeout: float | None) -> Delivery:
    deadline = monotonic() + _wait_limit(timeout, "timeout")
    return _receive(sessions, deadline, min(deadline, sessions.deadline(None)))


def _receive(sessions: SessionManager, deadline: float, connected_by: float) -> Delivery:
    """After a change of creds, read the old inbox until its session stops, and then the new."""
    while True:
        session = sessions.receiving(connected_by)
        try:
            delivery = session.receive(deadline)
        except EndpointStoppedError:
            if sessions.running() in (None, session) or sessions.lifecycle.stop_requested:
                raise
            continue
        attempt = delivery._attempt
        try:
            refusal = attempt_log.begin_receive(session.store, attempt)
        except BaseException:
            session.post(attempt.dispatcher.take_back, attempt)
            raise
        if refusal is None:
            return delivery
        session.post(attempt.dispatcher.fail, attempt, refusal)


def deliveries(sessions: SessionManager, idle_timeout: float | None) -> Iterator[Delivery]:
    """This is not a generator, so that bad arguments raise at the call and not in the loop."""
    idle_timeout = _wait_limit(idle_timeout, "idle_timeout")
    sessions.check_not_stopped()
    return _Deliveries(partial(_deliveries, sessions, idle_timeout))


class _Deliveries:
    """The iterator of ``deliveries()``.

    A ``for`` loop that raises or breaks does not close an iterator that is still referred to. The
    next ``next()`` would acknowledge that loop's last delivery, so a new loop hands it back first.
    """

    def __init__(self, begin: Callable[[], Generator[Delivery, None, None]]) -> None:
        self._begin = begin
        self._loop = begin()
        self._has_looped = False

    def __iter__(self) -> _Deliveries:
        if self._has_looped and inspect.getgeneratorstate(self._loop) == inspect.GEN_SUSPENDED:
            self._loop.close()
            self._loop = self._begin()
        self._has_looped = True
        return self

    def __next__(self) -> Delivery:
        return next(self._loop)

    def close(self) -> None:
        self._loop.close()


def _deliveries(sessions: SessionManager, idle_timeout: float) -> Generator[Delivery, None, None]:
    with contextlib.suppress(EndpointStoppedError):
        while True:
            connected_by = sessions.deadline(None)
            sessions.connected(connected_by)
            try:
                delivery = _receive(sessions, monotonic() + idle_timeout, connected_by)
            except CotalTimeoutError:
                return
            with delivery:
                yield delivery


def _wait_limit(seconds: float | None, what: str) -> float:
    return math.inf if seconds is None else check_timeout(seconds, what)


def _swap(sessions: SessionManager, removed: list[Handler], added: list[Handler]) -> None:
    with sessions.lock:
        kept = [handler for handler in sessions.registrations.handlers if handler not in removed]
        sessions.registrations.handlers = (*kept, *added)
        sessions.share_handlers()


def _make_handler(
    function: Any, kind: HandlerKind, pattern: str, options: dict[str, Any]
) -> Handler:
    check_function(function, "a handler")
    if options["around"] is not None and not callable(options["around"]):
        raise TypeError("around must be a function that returns a context manager")
    if options["max_attempts"] not in (None, "auto"):
        check_count(options["max_attempts"], "max_attempts")
    max_hold = options["max_hold"]
    return Handler(
        kind=kind,
        function=function,
        name=name_of(function),
        slot=object(),
        pattern=pattern,
        threads=check_count(options["threads"], "threads", most=_MAX_THREADS),
        max_attempts=options["max_attempts"],
        retry_on=_check_retry_on(options["retry_on"]),
        backoff=_check_backoff(options["backoff"]),
        expose_errors=check_flag(options["expose_errors"], "expose_errors"),
        ordered=check_flag(options["ordered"], "ordered"),
        max_hold=DEFAULT_MAX_HOLD if max_hold == "auto" else _wait_limit(max_hold, "max_hold"),
        chose_max_hold=max_hold != "auto",
        replay=check_flag(options.get("replay", False), "replay"),
        around=options["around"],
    )


def _check_retry_on(value: object) -> tuple[type[BaseException], ...]:
    types = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in types):
        raise TypeError("retry_on must be an exception type, or a tuple of them")
    return types


def _check_backoff(value: object) -> Callable[[int], float]:
    if value is None:
        return retry_delay
    if callable(value):
        check_function(value, "backoff")
        return value
    seconds = check_seconds(value, "backoff")
    return lambda _: seconds


def _replaces(new: Handler, old: Handler, cell: shell.CellRun | None) -> bool:
    """Whether ``new`` takes the place of ``old``. It raises if there is no room for both."""
    if (new.kind, new.pattern) != (old.kind, old.pattern):
        return False
    if new.function == old.function or _is_rerun(new, old, cell):
        return True
    if new.kind != "channel":
        noun = NOUNS[new.kind]
        raise UsageError(f"{old.name} is the {noun} handler already; remove it with off() first")
    return False


def _is_rerun(new: Handler, old: Handler, cell: shell.CellRun | None) -> bool:
    """Whether a notebook is registering again what an earlier run of a cell registered."""
    origin = _origins.get(old)
    if cell is None or origin is None or cell.number == origin.number or new.name != old.name:
        return False
    if cell.key == origin.key:
        return True
    # Not every front end identifies the cell. A function with the same name and new code means that
    # the cell was edited and run again.
    code = getattr(unwrap(new.function), "__code__", None)
    old_code = getattr(unwrap(old.function), "__code__", None)
    return code is not old_code and not new.name.endswith("<lambda>")
