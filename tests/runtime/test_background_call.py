import threading
from time import monotonic

import pytest

from cotal_sync._runtime.threads import BackgroundCall
from tests.support import MAX_WAIT


def test_a_background_call_keeps_its_value_or_error_for_whoever_waits_long_enough():
    release = threading.Event()
    slow, failing = (
        BackgroundCall(lambda: release.wait() and threading.get_ident()),
        BackgroundCall(lambda: 1 / 0),
    )
    assert not slow.done.wait(monotonic())
    release.set()
    assert slow.done.wait(monotonic() + MAX_WAIT) and failing.done.wait(monotonic() + MAX_WAIT)
    assert slow.result() != threading.get_ident()
    with pytest.raises(ZeroDivisionError):
        failing.result()
