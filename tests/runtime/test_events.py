import sys
import threading
from time import monotonic

import pytest

from cotal_sync import CotalWarning
from cotal_sync._runtime.events import EventDispatcher
from cotal_sync._runtime.threads import ThreadBackend
from tests.support import MAX_WAIT, Seen


def dispatch(**listeners):
    return EventDispatcher(
        lambda event: listeners.get(event, ()), lambda _, value: value, ThreadBackend()
    )


def drain(dispatcher):
    dispatcher.executor.close()
    dispatcher.executor.join(monotonic() + MAX_WAIT)


def test_listeners_get_the_presented_value_in_order_off_the_emitting_thread():
    seen = Seen()
    listeners = (lambda value: seen(("a", *value)), lambda value: seen(("b", *value)))
    dispatcher = EventDispatcher(
        lambda _: listeners, lambda _, n: (n, threading.current_thread().name), ThreadBackend()
    )
    for number in range(2):
        dispatcher.emit("tick", number)
    drain(dispatcher)
    assert list(seen) == [(who, n, "cotal-events") for n in range(2) for who in "ab"]


def test_an_event_that_nobody_wants_is_never_presented():
    dispatcher = EventDispatcher(lambda _: (), lambda *_: pytest.fail("presented"), ThreadBackend())
    dispatcher.emit("tick", 1)
    dispatcher.executor.close()
    assert dispatcher.executor.finished


def test_unheard_warnings_are_logged_and_only_foreign_errors_get_a_traceback(caplog):
    dispatcher = dispatch()
    dispatcher.emit("warning", CotalWarning("careful"))
    dispatcher.emit("error", KeyError("k"))
    drain(dispatcher)
    logged = [(r.levelname, r.getMessage(), bool(r.exc_info)) for r in caplog.records]
    assert logged == [("WARNING", "careful", False), ("ERROR", "KeyError('k')", True)]


def test_a_failing_listener_becomes_an_error_and_a_failing_error_listener_a_log_line(caplog):
    ticks, errors = Seen(), Seen()
    dispatcher = dispatch(tick=(sys.exit, ticks), error=(lambda _: 1 / 0, errors))
    dispatcher.emit("tick", 1)
    drain(dispatcher)
    assert list(ticks) == [1] and [type(error) for error in errors] == [SystemExit]
    assert caplog.messages == ["an error listener failed"]


def test_overflow_is_counted_and_logged_once(caplog):
    seen, release = Seen(), threading.Event()
    dispatcher = dispatch(tick=(seen, lambda _: release.wait()))
    dispatcher.emit("tick", 0)
    seen.wait()
    for number in range(1, 50_007):
        dispatcher.emit("tick", number)
    release.set()
    drain(dispatcher)
    assert (list(seen), dispatcher.dropped) == (list(range(50_001)), 6)
    assert caplog.messages == ["a slow listener cost 6 events"]


def test_muting_silences_even_what_is_queued(caplog):
    seen, release = Seen(), threading.Event()
    dispatcher = dispatch(tick=(seen, lambda _: release.wait()))
    dispatcher.emit("tick", 0)
    dispatcher.emit("error", KeyError())
    seen.wait()
    dispatcher.muted = True
    dispatcher.emit("tick", 1)
    release.set()
    drain(dispatcher)
    assert (list(seen), caplog.messages) == ([0], [])
