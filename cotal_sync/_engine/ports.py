"""What loop code and threaded code share, without either knowing how the other works."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol, TypeVar

from attrs import frozen

from cotal_sync._rules.backoff import retry_delay
from cotal_sync._rules.store_queue import QueueRequest, QueueResponse
from cotal_sync.errors import EndpointStoppedError
from cotal_sync.types import FailureReason, HandlerKind

T = TypeVar("T")

DEFAULT_MAX_HOLD = 3600.0
#: The longest that receiving waits for the store, before it goes on with the broker alone.
STORE_TIMEOUT = 2.0
#: The bounds on each queue of messages that are waiting for the application.
MAX_QUEUED = 10_000
MAX_QUEUED_BYTES = 64 * 1024 * 1024


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def stopped_error() -> EndpointStoppedError:
    return EndpointStoppedError("the endpoint has been stopped; call start() to use it again")


class Outcome(Protocol):
    """Where one call's result goes. Each method returns False if nobody wants it any more."""

    def begin(self) -> bool:
        """Called just before each write of a message. On False the message is dropped unsent."""

    def succeed(self, value: Any) -> bool: ...

    def fail(self, error: BaseException) -> bool: ...


@frozen(eq=False)
class Handler:
    """A user's function, and how it is to be run."""

    kind: HandlerKind
    function: Callable[[Any], object]
    name: str
    #: A handler takes over the queue and the threads of the one that had this slot before.
    slot: Hashable
    pattern: str = ""
    threads: int = 1
    max_attempts: int | Literal["auto"] | None = "auto"
    retry_on: tuple[type[BaseException], ...] = (BaseException,)
    #: Gives the seconds to wait after the failure of the attempt with this number.
    backoff: Callable[[int], float] = retry_delay
    expose_errors: bool = False
    ordered: bool = True
    max_hold: float = DEFAULT_MAX_HOLD
    #: Whether the user gave ``max_hold``, and so has said how long a call may rightly take.
    chose_max_hold: bool = False
    replay: bool = False
    around: Callable[[], AbstractContextManager[Any]] | None = None


@frozen
class Failure:
    """How an attempt failed, as plain values, since even ``str(error)`` runs a user's code."""

    #: The description that is kept in the failed list.
    error: str
    #: The description that is sent to the asker, so it must reveal nothing private.
    public_text: str
    exception_type: str | None = None
    traceback: str = ""
    #: Why another attempt would be pointless, if it would.
    final: FailureReason | None = None
    #: Seconds to wait before the next attempt.
    delay: float = 0


class EngineStore(Protocol):
    """The store's queues and its record of failures. Each call blocks, so the loop offloads it."""

    def exchange(self, request: QueueRequest) -> QueueResponse: ...

    def set_aside(self, attempts: Sequence[Any]) -> None:
        """Commit these attempts' messages to the failed list, and tell their askers."""

    def note_hand_backs(self, attempts: Sequence[Any]) -> None:
        """Record that these attempts were handed back, so that none counts as a failure."""


class WorkQueue(Protocol[T]):
    """A queue whose items run on threads other than the loop's."""

    threads: int

    @property
    def depth(self) -> int: ...

    def submit(self, inbound: T, key: Hashable = None) -> None: ...

    def recall(self) -> list[T]: ...

    def close(self) -> None: ...


class Host(Protocol):
    """The threaded side, as the engine sees it."""

    @property
    def store(self) -> EngineStore: ...

    def emit(self, event: str, payload: Any) -> None: ...

    def listens(self, event: str) -> bool: ...

    def handler_queue(self, threads: int) -> WorkQueue[Any]:
        """Threads that give each attempt to ``run_handler``, in ``_session/invoking.py``."""

    def offload(self, function: Callable[[], T]) -> Awaitable[T]:
        """Run a function that may block, such as a store transaction, on a helper thread."""
