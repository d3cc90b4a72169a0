"""What all the parts of one engine share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from attrs import define, field

from cotal_sync._engine.ports import Host
from cotal_sync._engine.settings import Features, InboxPosition, Settings
from cotal_sync._nats.connection import Connection
from cotal_sync._nats.scope import Scope, Timer
from cotal_sync._nats.subjects import denied
from cotal_sync._rules.lifecycle import Lifecycle
from cotal_sync._wire.credentials import Credential
from cotal_sync._wire.envelopes import write_sender
from cotal_sync._wire.identity import Identity
from cotal_sync.errors import BadMessageError, CotalWarning, NotConnectedError
from cotal_sync.types import HealthState

T = TypeVar("T")

_REPEAT_AFTER = 30.0


class Connections(Protocol):
    """What a feature may ask of the ``ConnectionManager``, where each member is described."""

    conn: Connection | None

    @property
    def state(self) -> HealthState: ...

    def need(self) -> None: ...

    async def connection(self) -> Connection: ...

    async def first_connection(self) -> None: ...

    def connected(self) -> Connection: ...

    def not_connected(self) -> NotConnectedError: ...

    async def retrying(self, operation: Callable[[Connection], Awaitable[T]]) -> T: ...

    async def replace(self, *, refetch: bool = False, renewing: bool = False) -> None: ...


@define(eq=False, repr=False, slots=False)
class Context:
    """The settings, identity, scope and counters that all parts of one engine share."""

    settings: Settings
    features: Features
    identity: Identity
    #: The credential that the newest connection presented.
    credential: Credential | None
    host: Host
    lifecycle: Lifecycle
    inbox_position: InboxPosition
    #: Whether an earlier session has connected, which shows that the broker's URL is right.
    knows_mesh: bool
    #: Moves the endpoint to creds for another identity, if it can be moved. This blocks.
    adopt: Callable[[Credential], None] | None = None
    watches_creds_file: bool = False
    connections: Connections = field(init=False)

    def __attrs_post_init__(self) -> None:
        self.space = self.settings.space
        self.rename(self.settings.name)
        #: False on an open mesh, which has no credentials and no delivery daemon.
        self.authed = self.credential is not None
        #: For work that outlives a connection.
        self.scope = Scope(self.error)
        self.counts: defaultdict[str, int] = defaultdict(int)
        #: When the roster row began to show busy handlers as ``working``, in epoch ms.
        self.working_since: int | None = None
        #: For each recurring fault that was warned of lately, its newest unreported message.
        self._recurring: dict[str, str | None] = {}
        self._warned_once: set[str] = set()

    def rename(self, name: str) -> None:
        """Change the name that messages carry. Any thread may call this."""
        self.sender = write_sender(self.identity.id, name, self.identity.role)

    def exclusions(self) -> Callable[[str], bool]:
        """A test for the subjects on which the newest credential may not publish."""
        return self.credential.pub.excludes if self.credential else lambda _: False

    def check_publish(self, subject: str) -> None:
        if self.exclusions()(subject):
            raise denied("publish", subject)

    def check_subscribe(self, subject: str) -> None:
        """Refuse a subject that the credential does not cover.

        The broker matches a requested ``>`` as if it were a plain word, so it would let a grant of
        ``team.*`` read ``team.>``. A client has to keep within its ACL, so it checks for itself.
        """
        if self.credential and self.credential.sub.excludes(subject):
            raise denied("subscribe", subject)

    def error(self, error: BaseException) -> None:
        self.host.emit("error", error)

    def warning(self, error: BaseException) -> None:
        self.host.emit("warning", error)

    def warn(self, code: str, message: str, **details: object) -> None:
        self.warning(CotalWarning(message, code=code, **details))

    def warn_once(self, code: str, message: str) -> None:
        """Warn once of a mistake in the program, which every message would repeat."""
        if message not in self._warned_once:
            self._warned_once.add(message)
            self.warn(code, message)

    def warn_sparingly(self, code: str, message: str) -> None:
        """Warn of a recurring fault at intervals. Its last message is always reported."""
        if code in self._recurring:
            self._recurring[code] = message
            return
        self._recurring[code] = None
        self.warn(code, message)
        Timer(self.scope, lambda: self._warn_again(code)).after(_REPEAT_AFTER)

    def is_recurring(self, code: str) -> bool:
        """Whether ``warn_sparingly`` has had this code within the last minute or so."""
        return code in self._recurring

    def _warn_again(self, code: str) -> None:
        if message := self._recurring.pop(code):
            self.warn_sparingly(code, message)

    def reject(self, error: BadMessageError) -> None:
        self.counts["bad_messages"] += 1
        self.error(error.with_traceback(None))
