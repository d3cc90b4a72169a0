"""How a thread waits for another: interruptibly, and without losing a result to a timeout."""

from __future__ import annotations

from time import monotonic
from typing import Generic, TypeVar

from cotal_sync._threads.native import new_gate

T = TypeVar("T")

# A signal that lands on another thread does not interrupt a lock, so waits are sliced.
_SLICE = 0.25


class Waiter(Generic[T]):
    """One result, for the thread that made this. Settling reports whether it was taken."""

    __slots__ = ("_gate", "_ticket", "_value", "_error")

    _value: T

    def __init__(self) -> None:
        self._gate = new_gate()
        # Whoever pops the ticket decides the outcome. A pop is atomic, and cheaper than a lock.
        self._ticket = [True]
        self._error: BaseException | None = None

    def begin(self) -> bool:
        """Whether the result is still wanted."""
        return bool(self._ticket)

    def succeed(self, value: T) -> bool:
        if not self.withdraw():
            return False
        self._value = value
        self._gate.release()
        return True

    def fail(self, error: BaseException) -> bool:
        if not self.withdraw():
            return False
        self._error = error
        self._gate.release()
        return True

    def withdraw(self) -> bool:
        """Refuse any later result. False if there is one already."""
        try:
            return self._ticket.pop()
        except IndexError:
            return False

    def wait(self, deadline: float, grace: float = 0) -> bool:
        """Wait until settled. On False, or on Ctrl-C, the waiter has been withdrawn.

        ``grace`` runs from when the deadline is seen to have passed, however late that is.
        """
        try:
            while not self._gate.acquire(True, max(0.001, min(_SLICE, deadline - monotonic()))):
                if monotonic() < deadline:
                    continue
                if grace:
                    deadline, grace = monotonic() + grace, 0
                elif self.withdraw():
                    return False
        except BaseException:
            self.withdraw()
            raise
        return True

    def peek(self) -> T | None:
        return getattr(self, "_value", None)

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._value


class Latch:
    """Set once, from any thread, and awaited by any number."""

    def __init__(self) -> None:
        self.is_set = False
        self._waiters: set[Waiter[None]] = set()

    def set(self) -> None:
        self.is_set = True
        for waiter in self._waiters.copy():
            waiter.succeed(None)

    def wait(self, deadline: float) -> bool:
        waiter: Waiter[None] = Waiter()
        self._waiters.add(waiter)
        try:
            return self.is_set or waiter.wait(deadline)
        finally:
            self._waiters.discard(waiter)
