"""The loop's selector serves readers, writers and timers alike."""

import contextlib
import os
import resource
import socket

import pytest

from cotal_sync._runtime.eventloop import EventLoop
from tests.support import MAX_WAIT


@pytest.fixture
def loop():
    with contextlib.closing(EventLoop()) as loop:
        loop.call_later(MAX_WAIT, loop.stop)
        yield loop


def test_a_busy_reader_holds_up_no_timer_callback_or_writer(loop, cleanup):
    ran = []

    def write():
        ran.append("writer")
        loop.remove_writer(busy)
        loop.call_soon(ran.append, "callback")
        loop.call_later(0.01, loop.stop)

    busy, far = map(cleanup.enter_context, socket.socketpair())
    far.send(b"!")
    loop.add_reader(busy, lambda: None)
    loop.call_later(0.01, loop.add_writer, busy, write)
    loop.run_forever()
    assert ran == ["writer", "callback"]


def test_a_hang_up_wakes_the_reader_of_a_descriptor_too_high_for_select(loop, cleanup):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    near, far = map(cleanup.enter_context, socket.socketpair())
    high = os.dup2(near.fileno(), 2000)
    cleanup.callback(os.close, high)
    read = []
    loop.add_reader(high, lambda: (read.append(os.read(high, 1)), loop.stop()))
    far.close()
    loop.run_forever()
    assert read == [b""]
