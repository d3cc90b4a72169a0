"""Every error that cotal_sync raises or emits. Wrong arguments raise TypeError or ValueError.

::

    CotalError
    ├── UsageError
    ├── EndpointStoppedError
    ├── InheritedError
    ├── CredentialError                (a ValueError)
    ├── NotConnectedError
    ├── ConnectError
    │   ├── BrokerUnreachableError
    │   │   └── MeshNotFoundError
    │   ├── BrokerTooOldError
    │   ├── TlsError
    │   └── AuthenticationError
    │       └── CredentialExpiredError
    ├── PermissionDeniedError
    ├── BrokerError
    ├── CotalTimeoutError              (a TimeoutError)
    │   └── NoReplyError
    ├── NotSentError
    │   ├── SendTimeoutError           (a CotalTimeoutError)
    │   ├── MessageTooLargeError       (a ValueError)
    │   ├── UnknownPeerError
    │   └── AmbiguousPeerError
    ├── OutcomeUnknownError
    ├── RemoteError
    ├── PeerFailedError
    ├── ServiceError
    │   └── ServiceTimeoutError        (a CotalTimeoutError)
    ├── TurnCancelledError
    ├── StoreError
    ├── BadMessageError
    ├── DataMismatchError              (a ValueError)
    ├── DigestMismatchError            (a ValueError)
    ├── DaemonError
    │   └── DaemonUnavailableError
    ├── DmDurableMissingError
    ├── DmBindRefusedError
    ├── CustodyError
    ├── PresenceWriteStuckError
    └── CotalWarning
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Literal


class CotalError(Exception):
    """The root of the tree. ``code`` is stable; the message is for people."""

    code = "cotal-error"
    #: The last-known roster, on an error that a presence read raised.
    roster: Any = None
    #: The ``Turn``, on an error that concerns a question which is in the store.
    turn: Any = None

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.__dict__.update(details)

    def _render_traceback_(self) -> list[str]:
        """IPython's traceback without this package's frames, which explain nothing to a user."""
        entries = []
        entry = self.__traceback__
        while entry:
            if not str(entry.tb_frame.f_globals.get("__name__")).startswith("cotal_sync."):
                entries.append(entry)
            entry = entry.tb_next
        kept = None
        for entry in reversed(entries):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        formatter = sys.modules["IPython"].get_ipython().InteractiveTB
        return list(formatter.structured_traceback(type(self), self, kept))

    def __reduce__(self) -> tuple[Any, ...]:
        # Task queues pickle errors. Leave out ``turn``, which belongs to this process's endpoint.
        return (
            type(self),
            self.args,
            {key: value for key, value in vars(self).items() if key != "turn"},
        )


class UsageError(CotalError):
    """The call does not fit this endpoint's mode or state."""

    code = "usage"


class EndpointStoppedError(CotalError):
    """The endpoint was stopped. ``start()`` makes it usable again."""

    code = "endpoint-stopped"


class InheritedError(CotalError):
    """A future or delivery crossed a fork. The parent process still owns it."""

    code = "inherited"


class CredentialError(CotalError, ValueError):
    """A credential is unreadable, or contradicts an option or its predecessor."""

    code = "bad-credential"
    #: Seconds to leave the source alone, when the source asked for that.
    retry_after: float | None = None


class NotConnectedError(CotalError):
    """The call needs a connection now, and there is none."""

    code = "not-connected"


class ConnectError(CotalError):
    """A connection could not be made."""

    code = "connect-failed"


class BrokerUnreachableError(ConnectError):
    """No NATS broker answered."""

    code = "broker-unreachable"


class MeshNotFoundError(BrokerUnreachableError):
    """No link or server was given, and this machine's records name no single running mesh."""

    code = "mesh-not-found"


class BrokerTooOldError(ConnectError):
    """The broker is older than Cotal's floor."""

    code = "broker-too-old"


class TlsError(ConnectError):
    """TLS was required and could not be established."""

    code = "tls-failed"


class AuthenticationError(ConnectError):
    """The broker refused the login."""

    code = "authentication-failed"


class CredentialExpiredError(AuthenticationError):
    """The credential has expired, and no newer one is available."""

    code = "credential-expired"


class PermissionDeniedError(CotalError):
    """The credential may not ``operation`` (``publish`` or ``subscribe``) on ``subject``."""

    code = "permission-denied"
    operation: str
    subject: str


class BrokerError(CotalError):
    """JetStream refused a request. ``err_code`` is its error number, when it gave one."""

    code = "broker-error"
    err_code: int | None = None


class CotalTimeoutError(CotalError, TimeoutError):
    """The call's deadline passed."""

    code = "timeout"


class NoReplyError(CotalTimeoutError):
    """No answer came in time. ``reason`` is a ``WaitReason``, and ``receipt`` is the question's.

    If the question is a ``turn``, that can still be waited for, and has no receipt while queued.
    """

    code = "no-reply"
    reason: str = "unknown"
    receipt: Any


class NotSentError(CotalError):
    """The message was not stored and never will be, so sending it again is safe."""

    code = "not-sent"


class SendTimeoutError(NotSentError, CotalTimeoutError):
    """The deadline passed before the message could be written to a broker."""

    code = "send-timeout"


class MessageTooLargeError(NotSentError, ValueError):
    """The message's ``size``, headers included, is over the broker's ``limit``."""

    code = "message-too-large"
    size: int
    limit: int


class UnknownPeerError(NotSentError):
    """A current roster has no peer called ``name``."""

    code = "unknown-peer"
    name: str


class AmbiguousPeerError(NotSentError):
    """Several peers are called ``name``. ``candidates`` holds their presence rows."""

    code = "ambiguous-peer"
    name: str
    candidates: Sequence[Any]


class OutcomeUnknownError(CotalError):
    """The message was written but never confirmed, so the broker may have stored it."""

    code = "outcome-unknown"
    message_id: str | None = None


class RemoteError(CotalError):
    """The peer's handler failed for good. The message is the peer's own account of why.

    ``type`` names its exception, if there was one, and ``reply`` is the DM that reported it.
    """

    code = "remote-error"
    type: str | None = None
    reply: Any = None


class PeerFailedError(CotalError):
    """The agent stopped work with a failure ``condition``, left, or would not mark its answer."""

    code = "peer-failed"
    condition: Any = None


class ServiceError(CotalError):
    """A call to a ``service``'s ``command`` failed. ``code`` is Cotal's, such as ``not-found``.

    ``outcome`` says whether the command ran: only ``not-executed`` makes a repeat safe.
    ``instance_id`` and ``details`` are those of the instance that refused, if one did. A spawn
    that may have started an agent has its ``goal_id``, and the manager's ``acceptance`` if it came.
    """

    code = "service-error"
    outcome: Literal["executed", "not-executed", "unknown"] = "unknown"
    service: str | None = None
    command: str | None = None
    instance_id: str | None = None
    details: Sequence[dict[str, Any]] = ()
    goal_id: str | None = None
    acceptance: dict[str, Any] | None = None


class ServiceTimeoutError(ServiceError, CotalTimeoutError):
    """The deadline of a call to a service passed."""

    code = "deadline-exceeded"


class TurnCancelledError(CotalError):
    """The turn was given up with ``cancel()``."""

    code = "turn-cancelled"


class StoreError(CotalError):
    """The store cannot be opened, read or written. No message is acknowledged on its account."""

    code = "store-failed"


class BadMessageError(CotalError):
    """A peer's message or record failed a check. ``reason`` says which."""

    code = "bad-message"
    reason: str


class DataMismatchError(CotalError, ValueError):
    """A message's data does not fit the type given to ``data_as``. ``path`` says where."""

    code = "data-mismatch"
    path: str


class DigestMismatchError(CotalError, ValueError):
    """The bytes are not those that an artifact part describes."""

    code = "digest-mismatch"


class DaemonError(CotalError):
    """The delivery daemon refused a request or answered nonsense."""

    code = "daemon-error"


class DaemonUnavailableError(DaemonError):
    """No delivery daemon is running."""

    code = "daemon-unavailable"


class DmDurableMissingError(CotalError):
    """The DM inbox ``durable`` on ``stream`` was never provisioned, or was deleted."""

    code = "dm-durable-missing"
    stream: str
    durable: str


class DmBindRefusedError(CotalError):
    """The DM inbox ``durable`` on ``stream`` could not be read."""

    code = "dm-bind-refused"
    stream: str
    durable: str


class CustodyError(CotalError):
    """A DM-only reader could not prove that it let go. Do not start a successor yet."""

    code = "dm-custody-kept"


class PresenceWriteStuckError(CotalError):
    """Presence writes have failed for a whole TTL, so peers see this endpoint as offline."""

    code = "presence-write-stuck"
    transient = False
    bucket: str
    since: int
    consecutive_failures: int
    ttl: float
    last_error: str


class CotalWarning(CotalError):
    """A fault that the endpoint survives. It is emitted, never raised; ``code`` names it."""

    code = "warning"
