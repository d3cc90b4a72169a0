"""What the tests share: waiting, recording, a plain nats-py view of the wire, and a proxy."""

import time

import pytest

#: Every wait for something that should happen. It is only ever spent when a test fails.
MAX_WAIT = 30


def eventually(check, timeout=MAX_WAIT):
    """Return the first true value of ``check()``."""
    deadline = time.monotonic() + timeout
    while not (value := check()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(0.01)
    return value


class Seen(list):
    """A handler or listener that records what it is given."""

    # Endpoints tell handlers apart by equality, so two empty recorders must differ.
    __eq__ = object.__eq__
    __ne__ = object.__ne__
    __hash__ = object.__hash__

    def __call__(self, value):
        self.append(value)

    def wait(self, count=1):
        """Wait until it holds ``count`` values, for as long as they keep coming."""
        while (held := len(self)) < count:
            eventually(lambda held=held: len(self) > held)
        return list(self)

    @property
    def texts(self):
        return [delivery.text for delivery in self]

    @property
    def codes(self):
        return [getattr(error, "code", None) for error in self]

    def wait_for_code(self, code):
        return eventually(lambda: next((e for e in self if getattr(e, "code", 0) == code), None))


def listen(endpoint, event):
    return endpoint.on(event, Seen())


def numbers(count, start=0):
    return [str(n) for n in range(start, start + count)]


def echo(delivery):
    delivery.reply(delivery.text, data=delivery.data)


on_both_meshes = pytest.mark.parametrize("mesh", ["open", "auth"], indirect=True)
