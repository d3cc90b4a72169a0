"""How ``doctor`` and ``queues`` look at a mesh: they change nothing, and ask only what they may."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import TypeVar

from cotal_sync._nats import subjects
from cotal_sync._turns import report
from cotal_sync._wire.jsontext import Json
from cotal_sync.cli.target import Target, connect
from cotal_sync.endpoint import CotalEndpoint
from cotal_sync.errors import CotalTimeoutError
from cotal_sync.values import Roster

T = TypeVar("T")

#: The profiles of bearer that may read the roster and the channels.
ONLOOKERS = ("agent", "observer", "admin")


class Probe:
    """A read-only view of a mesh."""

    def __init__(self, endpoint: CotalEndpoint, target: Target) -> None:
        self.endpoint = endpoint
        self._target = target
        self._sessions = endpoint._sessions
        self.settings = self._sessions.complete_config().settings
        self.space = self.settings.space
        self.identity, self.credential = self._sessions.login()
        self.store = self._sessions.config.store
        self.grants = endpoint.grants
        #: A bearer lists no permissions, so they are inferred from its profile.
        self.is_bearer = self.credential is not None and self.credential.key is None

    def may_publish(self, subject: str, bearers: tuple[str, ...] = ("agent",)) -> bool:
        """Whether the login may publish there. A bearer may if its profile is in ``bearers``."""
        if self.is_bearer:
            return self.grants.profile in bearers
        return not (self.credential and self.credential.pub.excludes(subject))

    def may_subscribe(self, subject: str) -> bool:
        return not (self.credential and self.credential.sub.excludes(subject))

    @property
    def is_agent(self) -> bool:
        """Whether the credential is meant for a peer, rather than for an onlooker."""
        return self.may_publish(self.own_row) or self.may_publish(self.dm_subject)

    @property
    def roles(self) -> tuple[str, ...]:
        """The roles whose queues the credential holds."""
        return self.grants.roles or ((self.identity.role,) if self.identity.role else ())

    @property
    def own_row(self) -> str:
        return self.space.key_subject("presence", self.identity.id)

    @property
    def dm_subject(self) -> str:
        return self.space.delivery_subject("dm", self.identity.id, "*.*")

    def roster(self) -> Roster | None:
        """The roster, or None if it may not be read or is not current."""
        stream = self.space.bucket_stream("presence")
        watch = subjects.consumer_create(stream, "any", self.space.key_subject("presence", ">"))
        if not all(
            self.may_publish(each, ONLOOKERS) for each in (watch, subjects.stream_info(stream))
        ):
            return None
        if self.info(subjects.stream_info(stream)) is None:
            return None
        # Prefer a Direct Get, since a watch may leave its consumer behind.
        if self.may_publish(subjects.direct_get(stream)):
            roster = self.endpoint.roster()
        elif self.is_bearer:
            return None  # It would try to delete the watch's consumer, which may be refused.
        else:
            with self._target.onlooker() as watcher:
                roster = watcher.roster()
        return roster if roster.view.fresh else None

    def turns(self) -> report.TurnReport:
        """How the turns of this identity stand in its store."""
        return report.make(connect(self.endpoint), self._sessions.deadline(None))

    def pages(
        self, subject: str, request: Json, items_of: Callable[[Json], Collection[T] | None]
    ) -> list[T]:
        """All the items of a list that JetStream gives a page at a time."""
        items: list[T] = []
        while page := self.info(subject, request | {"offset": len(items)}):
            items += (more := items_of(page) or ())
            if not more or len(items) >= page["total"]:
                break
        return items

    def info(self, subject: str, request: Json | None = None) -> Json | None:
        """JetStream's description of a stream or a consumer, or None if there is none."""
        deadline = self._sessions.deadline(None)
        session = self._sessions.connected(deadline)
        work = partial(session.engine.broker_info, subject, request)
        stream = subject.split(".")[4]
        try:
            return session.call(f"asking about the stream {stream}", work, deadline)
        except CotalTimeoutError:
            if self.endpoint.health()["server"] is None:
                raise
            raise CotalTimeoutError(
                f"the broker is connected, but the stream {stream} did not answer in time; "
                "in a cluster, its node may be down"
            ) from None
