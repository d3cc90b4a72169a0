"""The endpoint: each public call, with its documentation and the checks of its arguments."""

from __future__ import annotations

import contextlib
import os
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from functools import partial
from time import monotonic
from typing import Any, Literal, NoReturn, TypeVar, cast, get_args, overload

import attrs
from cattrs import BaseConverter
from typing_extensions import Self, Unpack

from cotal_sync._arguments import check_flag, check_function, check_timeout, deadline_after
from cotal_sync._batches.chunks import FrameHandler, ItemHandler
from cotal_sync._config import card
from cotal_sync._config.config import Config, check_known
from cotal_sync._config.environment import options_from
from cotal_sync._config.options import (
    ASK_TIMEOUT,
    CONVERSATION_TTL,
    DEFAULT_TIMEOUT,
    FROM_ENVIRONMENT,
    Creds,
    DmOnly,
    HandlerOptions,
    Options,
)
from cotal_sync._engine import Engine, now_ms
from cotal_sync._notebook import markup
from cotal_sync._notebook.live import LiveView
from cotal_sync._notebook.shell import ipython_shell
from cotal_sync._rules.freshness import PresenceView
from cotal_sync._rules.own_presence import OwnPresence, PresenceWriteFailure
from cotal_sync._runtime.fork_gate import delay_forks
from cotal_sync._session import ambient, failures, handlers, invoking, live_views, services
from cotal_sync._session import channels as channel_calls
from cotal_sync._session.activity import Activity
from cotal_sync._session.channels import Tap
from cotal_sync._session.factory import make_session
from cotal_sync._session.failures import FailedMessage
from cotal_sync._session.live_views import ChannelSource, RosterSource, turn_access
from cotal_sync._session.manager import SessionManager
from cotal_sync._session.services import SpawnedAgent
from cotal_sync._session.session import Session
from cotal_sync._wire import names
from cotal_sync._wire.daemon import AnycastStatus, Notice
from cotal_sync._wire.envelopes import (
    Parts,
    Recipient,
    Route,
    check_message_id,
    clean_mentions,
    route_to,
)
from cotal_sync._wire.grants import Grants
from cotal_sync._wire.identity import describe_grants
from cotal_sync._wire.jsontext import Json, is_number
from cotal_sync._wire.messages import Message, Receipt
from cotal_sync._wire.presence import (
    PLANES,
    Card,
    Condition,
    Liveness,
    Presence,
    PresenceEvent,
    Skill,
    read_card,
    read_presence,
)
from cotal_sync._wire.services.values import AgentInfo, Target
from cotal_sync.batch import Batch
from cotal_sync.conversation import Conversation, Turn, find_conversations, find_turn
from cotal_sync.delivery import Delivery
from cotal_sync.errors import (
    BrokerUnreachableError,
    CotalError,
    CotalTimeoutError,
    EndpointStoppedError,
    NotConnectedError,
    UsageError,
)
from cotal_sync.futures import Futures
from cotal_sync.types import (
    Attention,
    ChannelMode,
    ConditionCode,
    ConnectionEvent,
    DespawnMode,
    EventName,
    HandlerKind,
    Health,
    JoinResult,
    LiveStatus,
    PeerKind,
    Plane,
    ResponderState,
    TurnState,
)
from cotal_sync.values import AgentList, ChannelList, History, Reply, Roster, ServiceDescription

F = TypeVar("F", bound=Callable[[Delivery], object])
TurnF = TypeVar("TurnF", bound=Callable[[Turn], object])
G = TypeVar("G", bound=Callable[[Any], object])
M = TypeVar("M", bound=Callable[[Delivery], AbstractContextManager[Any]])
P = TypeVar("P")
_Listener = Callable[[P], object]
_Decorator = Callable[[_Listener[P]], _Listener[P]]

_REPLACE_TIMEOUT = 3.0
_SNAPSHOT_TIMEOUT = 1.0
_PROBE_TIMEOUT = 2.0
_HANDLER_OPTIONS = (*HandlerOptions.__annotations__, "replay")

_notebook_endpoints: dict[tuple[Any, ...], CotalEndpoint] = {}

#: Each is told of every new endpoint. The pytest plugin adds one, to stop those of a test.
endpoint_observers: list[Callable[[CotalEndpoint], None]] = []


class CotalEndpoint:
    """A blocking, thread-safe endpoint of a Cotal mesh.

    Making one starts no thread and opens no socket. Its first send, ask or read connects it as a
    *caller*, which has no roster row and runs no handlers. ``start()`` makes it a *peer*. After a
    fork, the child's copy is as if it had never been used.

    Durations are seconds. For any option or ``timeout``, None means the default, and a ``timeout``
    of ``math.inf`` means no limit. Any call raises ``TypeError`` or ``ValueError`` for a bad
    argument, ``ConnectError`` if a first use cannot connect, and ``EndpointStoppedError`` if it
    needs the mesh after ``stop()``.

    Args:
        link: A join link, ``cotal[s]://[token@]host[:port]/space``. An option wins over it.
        name: The display name: one line of up to 128 characters, with no slash.
        space: The space to join. The default is the link's, the credential's, the found mesh's,
            or else ``main``.
        servers: The brokers' URLs, as a list or comma-separated. The default is the link's. With
            neither, the first use finds the mesh as Cotal's command line does, and the creds that
            were minted there under ``name``.
        role: The role whose tasks it may take. The default is that of static creds.
        kind: What its card says that it is.
        description: A sentence for its card.
        tags: Tags for its card.
        skills: What its card says that it can do.
        meta: Any other JSON for its card, which holds 64 KiB in all.
        environment: A label for its roster row. The default is the variable ``COTAL_ENVIRONMENT``,
            and None shows no label.
        channels: The channels or patterns to join at the start. The default is the link's.
        creds: Static credentials: a file's path, its text, or a function that gives either.
        bearer: A signed-in user's token, or a function that gives one.
        sentinel_creds: The creds that are presented beside a bearer.
        token: A shared token. The default is the link's.
        user: A shared login's user. The default is the link's.
        password: That login's password.
        tls: True, or a context, to require TLS. A ``cotals://`` link requires it too.
        identity: On an open mesh, a label from which its address and its inbox are derived, so
            that other processes and later runs share them. The default is its name if it has a
            DM handler before it first connects, and otherwise the address is random. It is
            ignored beside a credential.
        owner: The first half of its id. The default is the credential's, or else ``local``.
        actor: The second half of its id. The default is the credential's, or else random.
        lifecycle_uid: The name of its inbox: 26 to 32 of ``a-z0-9``. The default is the
            credential's, or else random.
        connection_id: On an open mesh, the default actor. With static creds it must be their public
            key.
        consume: Whether it has an inbox and receives. This and the next three are on by default,
            where the credential allows.
        register_presence: Whether it appears in the roster.
        watch_presence: Whether it follows the roster. If not, ``roster()`` reads on demand.
        watch_channels: Whether it follows the channel registry.
        read_once: Whether it only reads: no inbox, no roster row, and one read in place of each
            watch.
        dm_only: Makes it a DM-only reader.
        store: Where conversations, unread DMs and failed messages are kept: a SQLite file's path,
            a ``postgresql://`` URL, or ``":memory:"``. The default is the variable
            ``COTAL_SYNC_STORE``, or else a file in the user's state folder.
        conversation_ttl: Seconds for which the store keeps a finished conversation.
        timeout: The default seconds for a call, and for the first connection.
        heartbeat_interval: Seconds between presence writes. The default is 2, or a third of
            ``presence_ttl`` if that is less.
        presence_ttl: Seconds of silence after which a peer is offline.
        ack_wait: Seconds before an unacknowledged message is delivered again, for the consumers
            that it creates on an open mesh.
        inactive_threshold: Seconds that its inbox outlives its last reader, on an open mesh. The
            default is a day with a fixed address or a DM handler, and otherwise 10.
        backfill_floor: A stream sequence. Only later posts are replayed at the start.
        converter: A cattrs converter for your own types, which ``data`` and ``data_as`` use.

    Raises:
        TypeError: An option has the wrong type.
        ValueError: An option is out of range, or conflicts with another.
        CredentialError: The credential is unreadable, or contradicts an option.
    """

    def __init__(
        self,
        link: str | None = None,
        *,
        name: str,
        space: str | None = None,
        servers: str | Iterable[str] | None = None,
        role: str | None = None,
        kind: PeerKind | None = "agent",
        description: str | None = None,
        tags: Iterable[str] | None = None,
        skills: Iterable[Skill | Mapping[str, str]] | None = None,
        meta: Mapping[str, Any] | None = None,
        environment: str | None = FROM_ENVIRONMENT,
        channels: Iterable[str] | None = None,
        creds: Creds | Callable[[], Creds] | None = None,
        bearer: str | Callable[[], str] | None = None,
        sentinel_creds: Creds | None = None,
        token: str | None = None,
        user: str | None = None,
        password: str | None = None,
        tls: bool | ssl.SSLContext | None = None,
        identity: str | None = None,
        owner: str | None = None,
        actor: str | None = None,
        lifecycle_uid: str | None = None,
        connection_id: str | None = None,
        consume: bool | None = None,
        register_presence: bool | None = None,
        watch_presence: bool | None = None,
        watch_channels: bool | None = None,
        read_once: bool | None = False,
        dm_only: DmOnly | None = None,
        store: str | os.PathLike[str] | None = None,
        conversation_ttl: float | None = CONVERSATION_TTL,
        timeout: float | None = DEFAULT_TIMEOUT,
        heartbeat_interval: float | None = None,
        presence_ttl: float | None = 6.0,
        ack_wait: float | None = 60.0,
        inactive_threshold: float | None = None,
        backfill_floor: int | None = None,
        converter: BaseConverter | None = None,
    ) -> None:
        options = {key: value for key, value in locals().items() if key not in ("self", "link")}
        self._sessions = SessionManager(Config(link, options), make_session)
        self._futures = Futures(self._sessions)
        #: The last ``map_role`` that ended early. ``_unfinished_here.batch`` is this thread's last.
        self._unfinished: Batch | None = None
        self._unfinished_here = threading.local()
        if self._sessions.config.finder:
            ambient.register(self._sessions)
        for observer in list(endpoint_observers):
            observer(self)

    @classmethod
    def from_env(cls, *, as_agent: bool = False, **overrides: Unpack[Options]) -> Self:
        """Make an endpoint from the ``COTAL_*`` variables.

        Args:
            as_agent: In the shell of one of Cotal's agents, whether to use that agent's identity.
                The endpoint then takes DMs from the agent's inbox, and overwrites its roster row.
            overrides: Any of the options of ``CotalEndpoint``. Each wins over the variables.

        Returns:
            An endpoint that is not started.

        Raises:
            ValueError: A variable is not valid, or no name is given.
            UsageError: The variables are an agent's, and neither ``as_agent`` nor other creds were
                given.
            CredentialError: The credential is unreadable, or contradicts an option.
        """
        check_known(overrides)
        link, options = options_from(os.environ, overrides, as_agent=as_agent)
        channel_modes = options.pop("channel_modes", {})
        endpoint = cls(link, **options)
        endpoint.set_channel_modes(channel_modes)
        ambient.register(endpoint._sessions)
        return endpoint

    @property
    def id(self) -> str:
        """The address that identifies this endpoint: ``<owner>.<actor>``."""
        return self._sessions.login().identity.id

    @property
    def card(self) -> Card:
        """What this endpoint tells its peers about itself."""
        sessions = self._sessions
        return read_card(card.identified(sessions.config.card, sessions.login().identity))

    @property
    def space(self) -> str:
        """The name of the space."""
        return self._sessions.complete_config().settings.space.name

    @property
    def max_payload(self) -> int:
        """The most bytes that the broker takes in one message, envelope included. This connects."""
        return self._sessions.call("max_payload", Engine.max_payload, None)

    @property
    def grants(self) -> Grants:
        """What the credential in use allows, as far as it says."""
        login = self._sessions.login()
        session = self._sessions.running()
        credential = session.base_engine.ctx.credential if session else login.credential
        return describe_grants(credential, login.identity, self._sessions.config.settings.space)

    @property
    def futures(self) -> Futures:
        """The sends and asks in the form that returns a ``concurrent.futures.Future``."""
        return self._futures

    # Starting and stopping.

    def start(self, timeout: float | None = None) -> Self:
        """Become a peer: appear in the roster, join the channels and run the handlers.

        On a peer it does nothing. If it fails, a caller goes on working as a caller.

        Args:
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            This endpoint, once all of that is so.

        Raises:
            ConnectError: No broker would have it. The subclass says why.
            PermissionDeniedError: The credential does not allow one of its channels.
            BrokerError: A stream that it needs is missing, or stayed offline.
            CotalTimeoutError: The deadline passed.
        """
        self._sessions.start(timeout)
        return self

    def stop(self, timeout: float | None = None) -> None:
        """Let running handlers finish, flush sends and acks, go offline and disconnect.

        From the moment of the call, only running handlers and callbacks may still send. From inside
        a handler it returns at once, and the stop ends when that handler has.

        Args:
            timeout: The most seconds that it takes. The default is 30, or a DM-only reader's
                ``settle_timeout``.

        Raises:
            CustodyError: A DM-only reader could not prove that it let go of its inbox.
        """
        self._sessions.stop(timeout)

    def reconnect(self, timeout: float | None = None) -> None:
        """Replace the connection now, asking the credential source again. Nothing is lost.

        Args:
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Raises:
            ConnectError: No new connection could be made. A working one is kept.
            CotalTimeoutError: The deadline passed.
        """
        deadline = self._sessions.deadline(timeout)
        session = self._sessions.connected(deadline)
        session.call("reconnect()", session.base_engine.reconnect, deadline)

    def serve_forever(self, *, grace: float | None = None) -> None:
        """Start, and run until ``stop()``, SIGTERM or SIGINT. A signal stops it gracefully.

        A second signal does what it would have done without this call.

        Args:
            grace: Seconds that running handlers get after the signal. A task that is still running
                then goes straight to another worker. By default the whole stop takes up to 30.

        Raises:
            ConnectError: No broker would have it. The subclass says why.
            PermissionDeniedError: The credential does not allow one of its channels.
            CotalTimeoutError: The deadline passed.
        """
        self._sessions.serve_forever(grace)

    def health(self, *, connect: bool = False, timeout: float | None = None) -> Health:
        """Report how the endpoint is. By default this asks nothing of the broker, and is quick.

        Args:
            connect: Whether to connect first and hear from the broker, as a readiness probe
                should. A failure to do so is among the problems, and is not raised.
            timeout: Seconds for connecting. The default is the endpoint's ``timeout`` option.

        Returns:
            A dict that can be sent as JSON. Alert on its ``ok``, and route requests by ``ready``.
        """
        return self._sessions.health(connect=connect, timeout=timeout)

    # Sending.

    def multicast(
        self,
        channel: str,
        text: str | None = None,
        *,
        data: Any = None,
        parts: Parts | None = None,
        mentions: Iterable[str] | None = None,
        reply_to: str | None = None,
        context_id: str | None = None,
        message_id: str | None = None,
        timeout: float | None = None,
    ) -> Receipt:
        """Post on a channel, joined or not.

        Args:
            channel: The channel's name, with no wildcard.
            text: The text of the message.
            data: JSON, or a value such as a dataclass, sent after the text.
            parts: Further parts, sent last. A message needs text, data or parts.
            mentions: Names to notify. Each must be in the roster.
            reply_to: The id of the message that this one answers.
            context_id: Any text that groups the messages of one exchange.
            message_id: Any text that identifies this message. For two minutes, the broker stores
                no second one with it from this sender to this destination.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            The receipt, once the broker has stored the message.

        Raises:
            NotSentError: The message is not stored, and sending it again is safe. The subclass says
                why.
            OutcomeUnknownError: The message was written but not confirmed, and may be stored.
            PermissionDeniedError: The credential does not allow it.
        """
        route = route_to("channel", channel)
        mentioned = clean_mentions(mentions)
        content = self._sessions.write_content(text, data, parts, reply_to, context_id, mentioned)
        return self._send(route, content, mentioned, message_id, timeout)

    def unicast(
        self,
        to: Recipient,
        text: str | None = None,
        *,
        data: Any = None,
        parts: Parts | None = None,
        reply_to: str | None = None,
        context_id: str | None = None,
        message_id: str | None = None,
        timeout: float | None = None,
    ) -> Receipt:
        """Send a DM to one peer.

        Args:
            to: The peer's name or id, or its ``Presence``, ``Card``, ``Sender``, ``SpawnedAgent``
                or ``AgentInfo``.
            text: The text of the message.
            data: JSON, or a value such as a dataclass, sent after the text.
            parts: Further parts, sent last. A message needs text, data or parts.
            reply_to: The id of the message that this one answers.
            context_id: Any text that groups the messages of one exchange.
            message_id: Any text that identifies this message. For two minutes, the broker stores
                no second one with it from this sender to this destination.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            The receipt, once the broker has stored the message.

        Raises:
            NotSentError: The message is not stored, and sending it again is safe. The subclass says
                why.
            OutcomeUnknownError: The message was written but not confirmed, and may be stored.
            PermissionDeniedError: The credential does not allow it.
        """
        content = self._sessions.write_content(text, data, parts, reply_to, context_id)
        return self._send(route_to("dm", to), content, (), message_id, timeout)

    def anycast(
        self,
        role: str,
        text: str | None = None,
        *,
        data: Any = None,
        parts: Parts | None = None,
        reply_to: str | None = None,
        context_id: str | None = None,
        message_id: str | None = None,
        timeout: float | None = None,
    ) -> Receipt:
        """Queue a task for one holder of a role. It waits in the broker until there is one.

        Args:
            role: The role's name.
            text: The text of the message.
            data: JSON, or a value such as a dataclass, sent after the text.
            parts: Further parts, sent last. A message needs text, data or parts.
            reply_to: The id of the message that this one answers.
            context_id: Any text that groups the messages of one exchange.
            message_id: Any text that identifies this message. For two minutes, the broker stores
                no second one with it from this sender to this destination.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            The receipt, once the broker has stored the message.

        Raises:
            NotSentError: The message is not stored, and sending it again is safe. The subclass says
                why.
            OutcomeUnknownError: The message was written but not confirmed, and may be stored.
            PermissionDeniedError: The credential does not allow it.
        """
        content = self._sessions.write_content(text, data, parts, reply_to, context_id)
        return self._send(route_to("anycast", role), content, (), message_id, timeout)

    def ask(
        self,
        to: Recipient,
        text: str | None = None,
        *,
        data: Any = None,
        parts: Parts | None = None,
        reply_to: str | None = None,
        returns: Any = None,
        timeout: float | None = ASK_TIMEOUT,
    ) -> Delivery:
        """Send a DM, and wait for the peer's answer.

        An LLM agent's answer is the DM that it marks as its last, and any other peer's is its first
        reply that is not progress.

        Args:
            to: The peer's name or id, or its ``Presence``, ``Card``, ``Sender``, ``SpawnedAgent``
                or ``AgentInfo``.
            text: The text of the message.
            data: JSON, or a value such as a dataclass, sent after the text.
            parts: Further parts, sent last. A message needs text, data or parts.
            reply_to: The id of the message that this one answers.
            returns: A type that ``data_as`` takes, which the answer's ``value`` then has. An agent
                is asked for JSON that fits it.
            timeout: Seconds for the send and the answer together.

        Returns:
            The answer, which needs no ``ack()``.

        Raises:
            NoReplyError: No answer came in time. Its ``reason`` says why.
            RemoteError: The peer's handler failed for good.
            PeerFailedError: An agent failed, went offline, or would not mark its answer.
            DataMismatchError: The answer does not fit ``returns``.
            NotSentError: The message is not stored, and sending it again is safe. The subclass says
                why.
            OutcomeUnknownError: The message was written but not confirmed, and may be stored.
            PermissionDeniedError: The credential does not allow it.
        """
        content = self._sessions.write_content(text, data, parts, reply_to)
        return self._ask(route_to("dm", to), content, returns, timeout)

    def ask_role(
        self,
        role: str,
        text: str | None = None,
        *,
        data: Any = None,
        parts: Parts | None = None,
        reply_to: str | None = None,
        returns: Any = None,
        timeout: float | None = ASK_TIMEOUT,
    ) -> Delivery:
        """Queue a task for a role, and wait for the answer of the holder that takes it.

        With no live holder, the task waits in the role's queue, even after the call has timed out.

        Args:
            role: The role's name.
            text: The text of the message.
            data: JSON, or a value such as a dataclass, sent after the text.
            parts: Further parts, sent last. A message needs text, data or parts.
            reply_to: The id of the message that this one answers.
            returns: A type that ``data_as`` takes, which the answer's ``value`` then has. An agent
                is asked for JSON that fits it.
            timeout: Seconds for the send and the answer together.

        Returns:
            The answer, which needs no ``ack()``.

        Raises:
            NoReplyError: No answer came in time. Its ``reason`` says why.
            RemoteError: The peer's handler failed for good.
            PeerFailedError: An agent failed, went offline, or would not mark its answer.
            DataMismatchError: The answer does not fit ``returns``.
            NotSentError: The message is not stored, and sending it again is safe. The subclass says
                why.
            OutcomeUnknownError: The message was written but not confirmed, and may be stored.
            PermissionDeniedError: The credential does not allow it.
        """
        content = self._sessions.write_content(text, data, parts, reply_to)
        return self._ask(route_to("anycast", role), content, returns, timeout)

    def conversation(
        self,
        to: Recipient | None = None,
        *,
        role: str | None = None,
        id: str | None = None,
        until: Callable[[Reply], object] | None = None,
        marks: bool = True,
    ) -> Conversation:
        """Begin or resume a conversation with a peer or a role. Nothing is sent yet.

        Args:
            to: The peer's name or id, or its ``Presence``, ``Card``, ``Sender``, ``SpawnedAgent``
                or ``AgentInfo``.
            role: A role, in place of a peer.
            id: Any text, such as a ticket number. With it, and the peer or role given in the same
                way, any process with this identity and store can resume the conversation.
            until: A test of a reply. Each turn ends at the first reply that passes it.
            marks: Whether an agent is asked to mark its replies. With False, questions go word for
                word and one at a time, and a turn's end is guessed from the agent's status.

        Returns:
            The conversation.
        """
        if (to is None) == (role is None):
            raise TypeError("a conversation is with a peer or with a role; give one of the two")
        route = route_to("dm", to) if role is None else route_to("anycast", role)
        return Conversation(turn_access(self._sessions), route, id, until, marks)

    def conversations(
        self, *, state: TurnState | None = None, limit: int | None = 100
    ) -> list[Conversation]:
        """List this identity's conversations in the store, the most recently used first.

        An ask that needed the store is a conversation with no ``id``.

        Args:
            state: Only those with an unfinished turn in this state, or whose last turn ended so.
            limit: The most to list, or None for all.

        Returns:
            The conversations.

        Raises:
            StoreError: The store cannot be used.
        """
        return find_conversations(turn_access(self._sessions), state, limit)

    def turn(self, turn_id: str) -> Turn:
        """Find a turn by its ``id``, in any process with this identity and store.

        Args:
            turn_id: The turn's id.

        Returns:
            The turn.

        Raises:
            UsageError: The store has no such turn.
            StoreError: The store cannot be used.
        """
        if turn := find_turn(turn_access(self._sessions), turn_id):
            return turn
        raise UsageError(
            f"the store has no turn {turn_id[:64]!r} for this identity; it may have expired or "
            "been deleted"
        )

    def batch(
        self,
        role: str,
        items: Any,
        *,
        id: str | None = None,
        prompt: str | Callable[[Any], str] | None = None,
        returns: Any = None,
        timeout: float | None = ASK_TIMEOUT,
        retries: int = 0,
        concurrency: int | None = None,
        progress: bool | None = None,
    ) -> Batch:
        """Prepare to ask a role about each of many items. Nothing is sent until you wait on it.

        Args:
            role: The role's name.
            items: Any iterable, or a frame or column of pandas, polars or pyarrow. A string goes as
                text, and anything else as data.
            id: Any text that names the batch. Its answers are then stored, and running it again, in
                any process with this identity and store, asks only what has no answer.
            prompt: A format string over an item's fields, or a function from an item to its text.
            returns: A type that each answer must fit, such as a dataclass or a pydantic model. An
                answer's ``value`` is then of that type.
            timeout: Seconds for each item. Its wait behind the batch's other items does not count.
            retries: How many more times to ask about an item that times out or fails.
            concurrency: How many tasks to keep in flight, up to 1,000. The default follows what
                the holders take.
            progress: Whether to show a progress bar. The default is to show one in a notebook or
                on a terminal.

        Returns:
            The batch.
        """
        return Batch(
            self._sessions,
            role,
            items,
            id=id,
            prompt=prompt,
            returns=returns,
            timeout=timeout,
            retries=retries,
            concurrency=concurrency,
            progress=progress,
        )

    def map_role(
        self,
        role: str,
        items: Any,
        *,
        id: str | None = None,
        prompt: str | Callable[[Any], str] | None = None,
        returns: Any = None,
        timeout: float | None = ASK_TIMEOUT,
        retries: int = 0,
        return_exceptions: bool = False,
        concurrency: int | None = None,
        progress: bool | None = None,
    ) -> list[Any]:
        """Run a ``batch()`` to its end, and give its answers.

        If it raises or is interrupted, ``partial_answers`` has the answers so far.

        Args:
            role: The role's name.
            items: Any iterable, or a frame or column of pandas, polars or pyarrow. A string goes as
                text, and anything else as data.
            id: Any text that names the batch. Its answers are then stored, and running it again, in
                any process with this identity and store, asks only what has no answer.
            prompt: A format string over an item's fields, or a function from an item to its text.
            returns: A type that each answer must fit, such as a dataclass or a pydantic model. An
                answer's ``value`` is then of that type.
            timeout: Seconds for each item. Its wait behind the batch's other items does not count.
            retries: How many more times to ask about an item that times out or fails.
            return_exceptions: Whether a failed item's error takes its place in the result. If not,
                the first failure is raised.
            concurrency: How many tasks to keep in flight, up to 1,000. The default follows what
                the holders take.
            progress: Whether to show a progress bar. The default is to show one in a notebook or
                on a terminal.

        Returns:
            A ``Delivery`` or an error for each item, in the order of the items.

        Raises:
            RemoteError: An item's handler failed.
            NoReplyError: An item timed out. If the role has no live holder, this is raised even
                with ``return_exceptions``.
            CotalError: Any of the other errors of ``ask_role()``.
        """
        check_flag(return_exceptions, "return_exceptions")
        batch = self.batch(
            role,
            items,
            id=id,
            prompt=prompt,
            returns=returns,
            timeout=timeout,
            retries=retries,
            concurrency=concurrency,
            progress=progress,
        )
        try:
            return batch._map(return_exceptions=return_exceptions)
        except BaseException:
            self._unfinished = self._unfinished_here.batch = batch
            raise

    @property
    def partial_answers(self) -> list[Any]:
        """The results of the last ``map_role`` that ended early, with None for each one missing.

        A thread in which one has ended early sees its own, whatever other threads have run since.
        """
        batch = getattr(self._unfinished_here, "batch", self._unfinished)
        return batch._answers_so_far() if batch else []

    def anycast_status(self, receipt: Receipt, timeout: float | None = None) -> AnycastStatus:
        """Ask where a task that this endpoint sent stands.

        Args:
            receipt: What ``anycast()`` returned.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            The task's status.

        Raises:
            UsageError: The mesh is open, and so has no delivery daemon.
            DaemonError: The delivery daemon refused, or is not running.
            CotalTimeoutError: The deadline passed.
        """
        return self._task_status("anycastStatus", receipt, timeout)

    def cancel_anycast(self, receipt: Receipt, timeout: float | None = None) -> AnycastStatus:
        """Withdraw a task that this endpoint sent.

        Args:
            receipt: What ``anycast()`` returned.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            The task's status: ``cancelled``, or ``taken`` if a holder was quicker.

        Raises:
            UsageError: The mesh is open, and so has no delivery daemon.
            DaemonError: The delivery daemon refused, or is not running.
            CotalTimeoutError: The deadline passed.
        """
        return self._task_status("anycastCancel", receipt, timeout)

    # Receiving.

    @overload
    def on_turn(self, handler: TurnF, **options: Unpack[HandlerOptions]) -> TurnF: ...

    @overload
    def on_turn(self, **options: Unpack[HandlerOptions]) -> Callable[[TurnF], TurnF]: ...

    def on_turn(
        self,
        handler: TurnF | None = None,
        *,
        threads: int = 1,
        ordered: bool = True,
        max_attempts: int | Literal["auto"] | None = "auto",
        retry_on: type[BaseException] | tuple[type[BaseException], ...] = BaseException,
        backoff: float | Callable[[int], float] | None = None,
        expose_errors: bool = False,
        max_hold: float | Literal["auto"] | None = "auto",
        around: Callable[[], AbstractContextManager[Any]] | None = None,
    ) -> TurnF | Callable[[TurnF], TurnF]:
        """Handle each turn that ends in a conversation with an ``id``, whichever process sent it.

        From the first time that this identity uses such a handler, each turn is handled at least
        once, by one process with the same store, also if it ended while none was running. While
        the endpoint is a peer, it moves all of the identity's turns on.

        Args:
            handler: A function of one ``Turn``. Leave it out to get a decorator.
            threads: How many calls may run at once.
            ordered: Whether the turns of one conversation are handled one at a time.
            max_attempts: Attempts after which a turn goes to the failed list, or None for no
                limit. ``"auto"`` is 20.
            retry_on: The exception types that are worth another attempt.
            backoff: Seconds before the next attempt, or a function from the failed attempt's
                number to seconds. The default is 0.25, doubling up to 30.
            expose_errors: It has no effect here, since nobody waits for an answer.
            max_hold: Seconds after which a call's turn is given to somebody else. ``"auto"`` is
                3,600.
            around: A function whose context manager wraps each call, such as Flask's
                ``app.app_context``.

        Returns:
            The handler, or a decorator that registers one.

        Raises:
            UsageError: There is another turn handler, or the endpoint does not consume.
            StoreError: The endpoint is a peer, and its store cannot be used.
        """
        return self._register(handler, "turn", "", locals())

    @overload
    def on_dm(self, handler: F, **options: Unpack[HandlerOptions]) -> F: ...

    @overload
    def on_dm(self, **options: Unpack[HandlerOptions]) -> Callable[[F], F]: ...

    def on_dm(
        self,
        handler: F | None = None,
        *,
        threads: int = 1,
        ordered: bool = True,
        max_attempts: int | Literal["auto"] | None = "auto",
        retry_on: type[BaseException] | tuple[type[BaseException], ...] = BaseException,
        backoff: float | Callable[[int], float] | None = None,
        expose_errors: bool = False,
        max_hold: float | Literal["auto"] | None = "auto",
        around: Callable[[], AbstractContextManager[Any]] | None = None,
    ) -> F | Callable[[F], F]:
        """Handle DMs.

        Returning acknowledges the message, and raising has it tried again. Handlers run only while
        the endpoint is a peer.

        Args:
            handler: A function of one ``Delivery``. Leave it out to get a decorator.
            threads: How many calls may run at once.
            ordered: Whether messages with the same sender and ``context_id`` run one at a time.
            max_attempts: Attempts after which a message goes to the failed list, or None for no
                limit. ``"auto"`` is 3 for a question and 20 for any other message.
            retry_on: The exception types that are worth another attempt.
            backoff: Seconds before the next attempt, or a function from the failed attempt's
                number to seconds. The default is 0.25, doubling up to 30.
            expose_errors: Whether an asker is told an exception's text, and not just its type.
            max_hold: Seconds after which a call's message is given to somebody else. ``"auto"`` is
                3,600, and ``health()`` then expects DM calls to end within the ack wait.
            around: A function whose context manager wraps each call, such as Flask's
                ``app.app_context``.

        Returns:
            The handler, or a decorator that registers one.

        Raises:
            UsageError: There is another DM handler, or the endpoint does not consume.
        """
        return self._register(handler, "dm", "", locals())

    @overload
    def on_task(self, handler: F, **options: Unpack[HandlerOptions]) -> F: ...

    @overload
    def on_task(self, **options: Unpack[HandlerOptions]) -> Callable[[F], F]: ...

    def on_task(
        self,
        handler: F | None = None,
        *,
        threads: int = 1,
        ordered: bool = False,
        max_attempts: int | Literal["auto"] | None = "auto",
        retry_on: type[BaseException] | tuple[type[BaseException], ...] = BaseException,
        backoff: float | Callable[[int], float] | None = None,
        expose_errors: bool = False,
        max_hold: float | Literal["auto"] | None = "auto",
        around: Callable[[], AbstractContextManager[Any]] | None = None,
    ) -> F | Callable[[F], F]:
        """Handle the tasks for this endpoint's role, taking one only when a thread is free.

        Returning acknowledges the message, and raising has it tried again. Handlers run only while
        the endpoint is a peer.

        Args:
            handler: A function of one ``Delivery``. Leave it out to get a decorator.
            threads: How many calls may run at once.
            ordered: Whether messages with the same sender and ``context_id`` run one at a time.
            max_attempts: Attempts after which a message goes to the failed list, or None for no
                limit. ``"auto"`` is 3 for a question and 20 for any other message.
            retry_on: The exception types that are worth another attempt.
            backoff: Seconds before the next attempt, or a function from the failed attempt's
                number to seconds. The default is 0.25, doubling up to 30.
            expose_errors: Whether an asker is told an exception's text, and not just its type.
            max_hold: Seconds after which a call's message is given to somebody else. ``"auto"`` is
                3,600, and ``health()`` then expects DM calls to end within the ack wait.
            around: A function whose context manager wraps each call, such as Flask's
                ``app.app_context``.

        Returns:
            The handler, or a decorator that registers one.

        Raises:
            UsageError: There is another task handler, or the endpoint has no role or does not
                consume.
        """
        return self._register(handler, "anycast", "", locals())

    @overload
    def on_item(self, function: G, **options: Unpack[HandlerOptions]) -> G: ...

    @overload
    def on_item(self, **options: Unpack[HandlerOptions]) -> Callable[[G], G]: ...

    def on_item(
        self, function: G | None = None, **options: Unpack[HandlerOptions]
    ) -> G | Callable[[G], G]:
        """Handle the role's tasks with a function from an item to its answer.

        A batch sends such a worker many quick items in each task. In a plain task, the item is the
        data, or else the text.

        Args:
            function: A function of one item. Leave it out to get a decorator.
            options: The options of ``on_task()``. Unless ``max_attempts`` or ``retry_on`` is given,
                an exception fails its item at once.

        Returns:
            The function, or a decorator that registers one.

        Raises:
            UsageError: There is another task handler, or the endpoint has no role or does not
                consume.
        """
        if function is None:
            return lambda decorated: self.on_item(decorated, **options)
        self._on_chunks(ItemHandler(function), options)
        return function

    @overload
    def on_frame(
        self, function: G, *, library: str | None = None, **options: Unpack[HandlerOptions]
    ) -> G: ...

    @overload
    def on_frame(
        self, *, library: str | None = None, **options: Unpack[HandlerOptions]
    ) -> Callable[[G], G]: ...

    def on_frame(
        self,
        function: G | None = None,
        *,
        library: str | None = None,
        **options: Unpack[HandlerOptions],
    ) -> G | Callable[[G], G]:
        """Handle the role's tasks with a function from some rows to their answers.

        A batch sends such a worker slices of its frame as Arrow. A plain task is a single row.

        Args:
            function: A function from a frame to a frame or a column, with the same rows in the same
                order. Leave it out to get a decorator.
            library: ``"pandas"``, ``"polars"`` or ``"pyarrow"``: whose frames the function takes.
                The default is that of the batch's frame, or else the first that is installed.
            options: As for ``on_item()``.

        Returns:
            The function, or a decorator that registers one.

        Raises:
            UsageError: The ``arrow`` extra is not installed, there is another task handler, or the
                endpoint has no role or does not consume.
        """
        if function is None:
            return lambda decorated: self.on_frame(decorated, library=library, **options)
        self._on_chunks(FrameHandler(function, library), options)
        return function

    def _on_chunks(self, handler: ItemHandler, options: HandlerOptions) -> None:
        if "max_attempts" not in options:
            options.setdefault("retry_on", ())
        self.on_task(handler, **options)
        # Publish the card, which now says that we take chunks. If that fails, a heartbeat will.
        with contextlib.suppress(CotalError):
            self.set_meta({})

    @overload
    def on_channel(
        self, pattern: str, handler: F, *, replay: bool = False, **options: Unpack[HandlerOptions]
    ) -> F: ...

    @overload
    def on_channel(
        self, pattern: str, *, replay: bool = False, **options: Unpack[HandlerOptions]
    ) -> Callable[[F], F]: ...

    def on_channel(
        self,
        pattern: str,
        handler: F | None = None,
        *,
        replay: bool = False,
        threads: int = 1,
        ordered: bool = True,
        max_attempts: int | Literal["auto"] | None = "auto",
        retry_on: type[BaseException] | tuple[type[BaseException], ...] = BaseException,
        backoff: float | Callable[[int], float] | None = None,
        expose_errors: bool = False,
        max_hold: float | Literal["auto"] | None = "auto",
        around: Callable[[], AbstractContextManager[Any]] | None = None,
    ) -> F | Callable[[F], F]:
        """Join a channel, and handle its posts. A channel may have several handlers.

        Returning acknowledges the message, and raising has it tried again. Handlers run only while
        the endpoint is a peer.

        Args:
            pattern: A channel, or a pattern with ``*`` or a final ``>``.
            handler: A function of one ``Delivery``. Leave it out to get a decorator.
            replay: Whether it also gets the posts from before the join.
            threads: How many calls may run at once.
            ordered: Whether messages with the same sender and ``context_id`` run one at a time.
            max_attempts: Attempts after which a message goes to the failed list, or None for no
                limit. ``"auto"`` is 20.
            retry_on: The exception types that are worth another attempt.
            backoff: Seconds before the next attempt, or a function from the failed attempt's
                number to seconds. The default is 0.25, doubling up to 30.
            expose_errors: Whether an asker is told an exception's text, and not just its type.
            max_hold: Seconds after which a call's message is given to somebody else. ``"auto"`` is
                3,600, and ``health()`` then expects DM calls to end within the ack wait.
            around: A function whose context manager wraps each call, such as Flask's
                ``app.app_context``.

        Returns:
            The handler, or a decorator that registers one.

        Raises:
            UsageError: The endpoint does not consume.
            PermissionDeniedError: The credential may not read the channel.
        """
        return self._register(handler, "channel", names.check_pattern(pattern), locals())

    @overload
    def on(
        self, event: Literal["presence"], callback: _Listener[PresenceEvent]
    ) -> _Listener[PresenceEvent]: ...

    @overload
    def on(self, event: Literal["presence"]) -> _Decorator[PresenceEvent]: ...

    @overload
    def on(self, event: Literal["roster"], callback: _Listener[Roster]) -> _Listener[Roster]: ...

    @overload
    def on(self, event: Literal["roster"]) -> _Decorator[Roster]: ...

    @overload
    def on(
        self, event: Literal["presence-view"], callback: _Listener[PresenceView]
    ) -> _Listener[PresenceView]: ...

    @overload
    def on(self, event: Literal["presence-view"]) -> _Decorator[PresenceView]: ...

    @overload
    def on(
        self, event: Literal["connection", "transport"], callback: _Listener[ConnectionEvent]
    ) -> _Listener[ConnectionEvent]: ...

    @overload
    def on(self, event: Literal["connection", "transport"]) -> _Decorator[ConnectionEvent]: ...

    @overload
    def on(
        self, event: Literal["warning"], callback: _Listener[CotalError]
    ) -> _Listener[CotalError]: ...

    @overload
    def on(self, event: Literal["warning"]) -> _Decorator[CotalError]: ...

    @overload
    def on(
        self, event: Literal["error"], callback: _Listener[BaseException]
    ) -> _Listener[BaseException]: ...

    @overload
    def on(self, event: Literal["error"]) -> _Decorator[BaseException]: ...

    @overload
    def on(
        self, event: Literal["late-reply"], callback: _Listener[Delivery]
    ) -> _Listener[Delivery]: ...

    @overload
    def on(self, event: Literal["late-reply"]) -> _Decorator[Delivery]: ...

    @overload
    def on(
        self, event: Literal["failed"], callback: _Listener[FailedMessage]
    ) -> _Listener[FailedMessage]: ...

    @overload
    def on(self, event: Literal["failed"]) -> _Decorator[FailedMessage]: ...

    @overload
    def on(self, event: Literal["notice"], callback: _Listener[Notice]) -> _Listener[Notice]: ...

    @overload
    def on(self, event: Literal["notice"]) -> _Decorator[Notice]: ...

    @overload
    def on(
        self, event: Literal["stored-copies-full"], callback: _Listener[int]
    ) -> _Listener[int]: ...

    @overload
    def on(self, event: Literal["stored-copies-full"]) -> _Decorator[int]: ...

    @overload
    def on(
        self,
        event: Literal["creds-adopted", "split-recovered"],
        callback: _Listener[dict[str, Any]],
    ) -> _Listener[dict[str, Any]]: ...

    @overload
    def on(
        self, event: Literal["creds-adopted", "split-recovered"]
    ) -> _Decorator[dict[str, Any]]: ...

    def on(self, event: EventName, callback: _Listener[Any] | None = None) -> Any:
        """Listen to an event. Listeners accumulate, and all run in order on one thread.

        Args:
            event: The event's name.
            callback: A function of the event's payload. Leave it out to get a decorator.

        Returns:
            The callback, or a decorator that registers one.
        """
        names.check_choice(event, "event", get_args(EventName))
        if callback is None:
            return lambda decorated: self.on(cast(Any, event), decorated)
        check_function(callback, "a listener")
        with self._sessions.lock:
            listeners = self._sessions.registrations.listeners
            added = (*listeners.get(event, ()), callback)
            self._sessions.registrations.listeners = listeners | {event: added}
        return callback

    def use(self, middleware: M) -> M:
        """Wrap every handler call. The first middleware that is added is the outermost.

        Args:
            middleware: A function that is given the ``Delivery``, and returns a context manager.

        Returns:
            The middleware, so that this can be a decorator.
        """
        check_function(middleware, "a middleware")
        with self._sessions.lock:
            if middleware not in self._sessions.registrations.middleware:
                self._sessions.registrations.middleware += (middleware,)
        return middleware

    def instrument(self, *, tracer_provider: Any = None, meter_provider: Any = None) -> None:
        """Turn on OpenTelemetry spans and metrics, and carry each trace in its messages.

        Args:
            tracer_provider: An OpenTelemetry ``TracerProvider``. The default is the global one.
            meter_provider: An OpenTelemetry ``MeterProvider``. The default is the global one.

        Raises:
            UsageError: The ``otel`` extra is not installed.
        """
        try:
            # Imported here, since OpenTelemetry is optional and slow to import.
            with delay_forks():
                from cotal_sync._session.telemetry import Telemetry
        except ImportError as error:
            raise UsageError(
                "instrument() needs OpenTelemetry: install cotal-sync[otel]"
            ) from error
        name = self._sessions.config.settings.name
        telemetry = Telemetry(name, self._sessions.count_turns, tracer_provider, meter_provider)
        registrations = self._sessions.registrations
        with self._sessions.lock:
            # Telemetry is the outermost middleware, so that the others run inside its span.
            others = registrations.middleware[1 if registrations.telemetry else 0 :]
            registrations.middleware = (telemetry.process, *others)
            registrations.telemetry = telemetry

    def failed(self, limit: int | None = None) -> list[FailedMessage]:
        """List the messages that this identity has failed to handle, from the store.

        Args:
            limit: The most to give. The default is all.

        Returns:
            The messages, oldest first, each with ``retry()`` and ``discard()``.

        Raises:
            StoreError: The store cannot be read.
            UsageError: The endpoint is a DM-only reader, which has no store.
        """
        return failures.list_failed(self._sessions.connected(self._sessions.deadline(None)), limit)

    def off(self, function: Callable[..., object]) -> None:
        """Remove a handler, listener or middleware. Channels stay joined; nothing queued is lost.

        Args:
            function: The function that was registered. Any other is ignored.
        """
        handlers.remove(self._sessions, function)

    def receive(self, timeout: float | None = None) -> Delivery:
        """Wait for the next message that no handler claims.

        Args:
            timeout: Seconds to wait. By default it waits without end.

        Returns:
            The message. Acknowledge it with ``ack()``, or use it in a ``with`` block.

        Raises:
            CotalTimeoutError: No message came in time.
            UsageError: The endpoint does not consume.
        """
        return handlers.receive(self._sessions, timeout)

    def deliveries(self, idle_timeout: float | None = None) -> Iterator[Delivery]:
        """Loop over ``receive()``.

        Each message is acknowledged as the loop moves on. Leaving the loop hands the current one
        back. One that has ended about 20 loops unsettled goes to the failed list.

        Args:
            idle_timeout: Seconds with no message after which the loop ends. By default only
                ``stop()`` ends it.

        Returns:
            An iterator of the messages.

        Raises:
            UsageError: The endpoint does not consume.
        """
        return handlers.deliveries(self._sessions, idle_timeout)

    # Channels.

    def join_channel(self, channel: str, timeout: float | None = None) -> JoinResult:
        """Receive a channel's posts.

        Retained posts are replayed first, marked ``historical``, if the channel's replay is on.

        Args:
            channel: A channel, or a pattern with ``*`` or a final ``>``.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            Whether the join was new, how much was replayed, and whether it is durable.

        Raises:
            UsageError: The endpoint is not a peer, or does not consume.
            PermissionDeniedError: The credential may not read it.
            CotalTimeoutError: The deadline passed.
        """
        return channel_calls.join(self._sessions, channel, timeout)

    def leave_channel(self, channel: str, timeout: float | None = None) -> bool:
        """Stop receiving a channel, and end its durable membership.

        Args:
            channel: The channel or pattern, as it was joined.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            Whether it was joined.

        Raises:
            UsageError: The endpoint is not a peer, or does not consume.
            DaemonError: The delivery daemon would not end the membership. It stays joined.
            CotalTimeoutError: The deadline passed.
        """
        channel = names.check_pattern(channel)
        deadline = self._sessions.deadline(timeout)
        session = channel_calls.consuming_peer(self._sessions, "leave")
        work = partial(session.engine.channels.leave, channel)
        return session.call(f"leaving {channel!r}", work, deadline)

    def joined_channels(self) -> list[str]:
        """List what is joined now. This never connects.

        Returns:
            The channels and patterns, sorted.
        """
        session = self._sessions.running()
        return list(session.read(lambda: session.engine.channels.joined)) if session else []

    def list_channels(self, timeout: float | None = None) -> ChannelList:
        """List every channel that is registered or has posts, even those that we may not read.

        Args:
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            The channels, sorted by name.

        Raises:
            CotalTimeoutError: The deadline passed.
        """
        rows = self._sessions.call(
            "list_channels()", lambda engine: engine.registry.list_channels(), timeout
        )
        return ChannelList(tuple(rows))

    def channel_history(
        self,
        channel: str,
        limit: int = 50,
        since: datetime | timedelta | str | None = None,
        timeout: float | None = None,
        *,
        sender: Recipient | None = None,
    ) -> History:
        """Read a channel's newest posts, our own included, whatever its replay setting.

        Args:
            channel: A channel, or a pattern with ``*`` or a final ``>``.
            limit: The most posts to give, up to 10,000.
            since: The oldest time to give: a datetime, or a timedelta or text such as ``"2h"`` back
                from now.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.
            sender: Give only the posts of this peer or id, or those made under this name.

        Returns:
            The posts, oldest first.

        Raises:
            PermissionDeniedError: The credential may not read it.
            CotalTimeoutError: The deadline passed.
        """
        return channel_calls.history(self._sessions, channel, limit, since, timeout, sender)

    def tap(
        self,
        handler: Callable[[str, Message | None], object],
        subject: str | None = None,
        *,
        channel: str | None = None,
        timeout: float | None = None,
    ) -> Tap:
        """Watch traffic as an onlooker, with no ack or replay.

        By default it taps every channel, or on an open mesh the whole space.

        Args:
            handler: A function of a frame's subject and its message, which is None if the frame
                holds none.
            subject: A NATS subject in this space to tap.
            channel: A channel or pattern to tap instead.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            The running tap.

        Raises:
            PermissionDeniedError: The credential may not read it.
            CotalTimeoutError: The deadline passed.
        """
        return channel_calls.tap(self._sessions, handler, subject, channel, timeout)

    def activity(
        self, agent: Recipient, *, replay: bool = False, timeout: float | None = None
    ) -> Activity:
        """Follow an agent's work: its text as it is written, its tool calls, and its runs' ends.

        The events cover its work for every asker, and hold none of its replies.

        Args:
            agent: Its name, its id, or a value that holds its id.
            replay: Whether to begin with all the events that the broker has kept. The default is
                to begin with the run that is under way.
            timeout: Seconds to begin in. The default is the endpoint's ``timeout`` option.

        Returns:
            The events, to iterate over and to close.

        Raises:
            PermissionDeniedError: The credential may not read them. The error names the grant.
            UsageError: The agent was started with its events off.
            UnknownPeerError: Nobody has that name.
            AmbiguousPeerError: Several peers have it.
            CotalTimeoutError: The deadline passed.
        """
        return Activity(self._sessions, agent, replay, timeout)

    # Presence.

    def roster(self, timeout: float | None = None) -> Roster:
        """List who is present. With ``watch_presence=False`` this is ``read_presence()``.

        Args:
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            The peers. During an outage it is the last known roster, whose view is not fresh.

        Raises:
            CotalTimeoutError: The deadline passed.
        """
        return self._sessions.roster(timeout)

    def read_presence(self, timeout: float | None = None) -> Roster:
        """Read the roster once, with no watch.

        Args:
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            The peers.

        Raises:
            UsageError: The endpoint watches presence, so use ``roster()``.
            CotalError: The read failed. The error's ``roster`` is the last known one.
        """
        deadline = self._sessions.deadline(timeout)
        session = self._sessions.connected(deadline)
        if session.engine.cache.watching:
            raise UsageError(
                "this endpoint watches presence, so use roster(); read_presence() is for one "
                "made with watch_presence=False or read_once=True"
            )
        return session.read_presence(deadline)

    def presence_view(self) -> PresenceView:
        """Tell whether the roster can be believed now. This never connects.

        Returns:
            The view's state.
        """
        return self._sessions.presence_view()

    def wait_for_presence_snapshot(
        self, timeout: float | None = _SNAPSHOT_TIMEOUT
    ) -> Literal["snapshot", "timeout"]:
        """Wait until this connection's watch has every row.

        Args:
            timeout: Seconds to wait.

        Returns:
            Which came first.
        """
        deadline = deadline_after(timeout, _SNAPSHOT_TIMEOUT)
        session = self._sessions.connected(deadline)
        try:
            session.call("the presence snapshot", session.engine.cache.wait_for_snapshot, deadline)
        except CotalTimeoutError:
            return "timeout"
        except BrokerUnreachableError:
            if monotonic() < deadline:
                raise
            return "timeout"
        return "snapshot"

    def wait_for_peer(
        self, name: str | None = None, *, role: str | None = None, timeout: float | None = None
    ) -> Presence:
        """Wait for a live peer with a name, a role, or both.

        Args:
            name: The peer's display name.
            role: The role that it holds.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            The peer's row.

        Raises:
            CotalTimeoutError: No such peer appeared in time.
        """
        if name is None and role is None:
            raise TypeError("wait_for_peer() needs a name, a role or both")
        what = "waiting for a live peer"
        if name is not None:
            what += f" called {name!r}"
            name = names.fold(names.check_name(name))
        if role is not None:
            what += f" as {names.check_role(role)!r}"
        deadline = self._sessions.deadline(timeout)
        session = self._sessions.connected(deadline)
        # Only a peer skips its own id. For a caller, a row with that id is another process's.
        work = partial(
            session.engine.resolver.wait_for_peer, name, role, skip_self=session.lifecycle.peer
        )
        return read_presence(session.call(what, work, deadline))

    def set_status(
        self, status: LiveStatus, activity: str | None = None, timeout: float | None = None
    ) -> None:
        """Change this endpoint's status in the roster. Starting work clears the condition.

        Args:
            status: The new status.
            activity: What it is doing. None leaves that as it is.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Raises:
            CotalError: The write failed. The new state stands, and the next heartbeat carries it.
        """
        names.check_choice(status, "status", get_args(LiveStatus))
        if activity is not None:
            names.check_text(activity, "activity")

        def change(own: OwnPresence) -> OwnPresence:
            now = now_ms()
            own = own.with_status(status, now)
            return own if activity is None else own.with_activity(activity, now)

        self._publish(change, timeout)

    def set_activity(self, activity: str | None, timeout: float | None = None) -> None:
        """Say what this endpoint is doing.

        Args:
            activity: A short text, or None to say nothing.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Raises:
            CotalError: The write failed. The new state stands, and the next heartbeat carries it.
        """
        if activity is not None:
            names.check_text(activity, "activity")
        self._publish(lambda own: own.with_activity(activity, now_ms()), timeout)

    def set_condition(
        self,
        condition: ConditionCode | Condition | Mapping[str, Any] | None,
        message: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """Say what is holding this endpoint up.

        Args:
            condition: A code such as ``rate_limit``, a whole condition, or None to clear it.
            message: An explanation for people.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Raises:
            CotalError: The write failed. The new state stands, and the next heartbeat carries it.
        """
        written = None if condition is None else _write_condition(condition, message)
        self._publish(lambda own: attrs.evolve(own, condition=written), timeout)

    def set_attention(self, attention: Attention, timeout: float | None = None) -> None:
        """Show peers how open to interruption this endpoint is. Delivery does not change.

        Args:
            attention: The new mode.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Raises:
            CotalError: The write failed. The new state stands, and the next heartbeat carries it.
        """
        names.check_choice(attention, "attention", get_args(Attention))
        self._publish(lambda own: attrs.evolve(own, attention=attention), timeout)

    def set_channel_modes(
        self, modes: Mapping[str, ChannelMode], timeout: float | None = None
    ) -> None:
        """Show peers which channels are quiet or muted here. Delivery does not change.

        Args:
            modes: The mode of each channel or pattern. It replaces all earlier ones.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Raises:
            CotalError: The write failed. The new state stands, and the next heartbeat carries it.
        """
        if not isinstance(modes, Mapping):
            raise TypeError(f"modes must be a dict, not {type(modes).__name__}")
        checked = {
            names.check_pattern(channel): names.check_choice(mode, "mode", get_args(ChannelMode))
            for channel, mode in modes.items()
        }
        self._publish(lambda own: attrs.evolve(own, channel_modes=checked), timeout)

    def set_name(self, name: str, timeout: float | None = None) -> None:
        """Change the display name, in the roster and on later messages. The id and inbox stay.

        Args:
            name: The new name.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Raises:
            CotalError: The write failed. The new state stands, and the next heartbeat carries it.
        """
        names.check_name(name)
        config = self._sessions.config
        deadline = self._check_may_publish(timeout)
        with self._sessions.lock:
            config.card = card.describe(name, config.card)
            if session := self._sessions.running():
                session.rename(name)
        self._write_row(deadline)

    def set_meta(self, changes: Mapping[str, Any], timeout: float | None = None) -> None:
        """Change some keys of the card's ``meta``, in one write.

        Args:
            changes: The new JSON value of each key. None removes the key, and other keys stay.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Raises:
            CotalError: The write failed. The new state stands, and the next heartbeat carries it.
        """
        config = self._sessions.config
        deadline = self._check_may_publish(timeout)
        with self._sessions.lock:
            config.card = card.with_meta(config.card, changes)
        self._write_row(deadline)

    def note_activity(self, at: float | None = None) -> None:
        """Record that real work was done. The next heartbeat carries it.

        Args:
            at: When, in epoch milliseconds. The default is now.
        """
        if at is None:
            at = now_ms()
        if isinstance(at, bool) or not isinstance(at, int | float):
            raise TypeError(f"at must be epoch milliseconds, not {type(at).__name__}")
        # A subclass, such as numpy's float, is no JSON number.
        stamp = float(at) if isinstance(at, float) else int(at)
        with self._sessions.lock:
            self._sessions.own_row.state = self._sessions.own_row.state.with_active_at(stamp)

    def presence_write_failure(self) -> PresenceWriteFailure | None:
        """Tell whether this endpoint's roster row is being written.

        Returns:
            The present run of failed writes, or None if the last one worked.
        """
        session = self._sessions.running()
        return session.read(session.engine.writer.failure) if session else None

    def probe_liveness(self, plane: Plane, timeout: float | None = _PROBE_TIMEOUT) -> Liveness:
        """Ask whether one of Cotal's planes is served. This never connects.

        Args:
            plane: The plane to probe.
            timeout: Seconds after which the answer is ``unknown``.

        Returns:
            The state of the plane's responder.

        Raises:
            NotConnectedError: The endpoint is not connected.
        """
        names.check_choice(plane, "plane", PLANES)
        timeout = _PROBE_TIMEOUT if timeout is None else check_timeout(timeout)
        session = self._already_connected()
        work = partial(session.engine.responders.probe, plane, timeout)
        try:
            return session.call("the probe", work, monotonic() + timeout)
        except (CotalTimeoutError, EndpointStoppedError):
            return Liveness(plane, "unknown")

    def serve_liveness(
        self,
        plane: Plane,
        read_state: Callable[[], ResponderState],
        timeout: float | None = None,
    ) -> None:
        """Answer a plane's liveness probes, in place of any earlier function.

        Args:
            plane: The plane to answer for.
            read_state: Called for each probe. If it raises, the answer is ``unknown`` and an
                ``error`` event has the exception.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Raises:
            NotConnectedError: The endpoint is not connected.
            PermissionDeniedError: The credential may not serve the plane.
        """
        names.check_choice(plane, "plane", PLANES)
        check_function(read_state, "read_state", takes=0)
        deadline = self._sessions.deadline(timeout)

        def serve_on(session: Session, deadline: float) -> None:
            guarded = partial(invoking.run_read_state, session, read_state)
            work = partial(session.engine.responders.serve, plane, guarded)
            session.call("serve_liveness()", work, deadline)
            session.standing_calls[plane] = serve_on

        serve_on(self._already_connected(), deadline)

    # Services and the manager. These are experimental.

    def describe_service(
        self, service: str, *, instance: str | None = None, timeout: float | None = None
    ) -> ServiceDescription:
        """Ask a service what it offers, and fetch and verify its contract.

        Args:
            service: Its endpoint name, such as ``manager`` or ``com.example.billing``.
            instance: The id of the one instance to ask. The default is any.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            Its commands and their schemas.

        Raises:
            ServiceTimeoutError: No such service answered.
            ServiceError: The call was refused, or the contract is unusable.
        """
        return services.describe(self._sessions, service, instance, timeout).wait()

    def invoke_service(
        self,
        service: str,
        command: str,
        args: Any = None,
        *,
        target: Target | None = None,
        instance: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Call one of a service's commands. A call that may have run is never sent again.

        Args:
            service: Its endpoint name.
            command: The command's name.
            args: A dict, or a value such as a dataclass, written as ``data`` is. The service checks
                it against its schema.
            target: The agent to act on, for a targeted command.
            instance: The id of the one instance to call. The default is any.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            The reply's data, or None if it has none.

        Raises:
            ServiceError: The call failed. Its ``outcome`` says whether the command ran.
        """
        call = services.invoke(self._sessions, service, command, args, target, instance, timeout)
        return call.wait()

    def spawn(
        self,
        persona: str,
        *,
        name: str | None = None,
        prompt: str | None = None,
        role: str | None = None,
        model: str | None = None,
        harness: str | None = None,
        cwd: str | None = None,
        options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> SpawnedAgent:
        """Have the manager start an agent, and wait until it has joined the mesh.

        A ``KeyboardInterrupt`` from here has the ``goal_id`` for ``resume_spawn``, or None if
        nothing was sent.

        Args:
            persona: A persona in the manager's catalog.
            name: The agent's name. The default is the persona's, numbered if it is taken.
            prompt: Its first instructions.
            role: Its role. This and the next three default to the persona's or the manager's.
            model: Its model.
            harness: The program that runs it, such as ``claude``.
            cwd: Its working folder, on the manager's machine.
            options: Any other arguments of the manager's ``spawn``, under the manager's names.
            timeout: Seconds for the whole call. The default is 40, or longer if the manager
                allows the agent longer.

        Returns:
            The agent. Use it in a ``with`` block, or call its ``despawn()``.

        Raises:
            ServiceError: It did not join. Unless ``outcome`` is ``not-executed`` or ``executed``,
                it still may: pass ``goal_id`` to ``resume_spawn``, and do not spawn again.
        """
        given = {"name": name, "prompt": prompt, "role": role, "model": model}
        given |= {"harness": harness, "cwd": cwd}
        return services.spawn(self._sessions, persona, given, options, timeout)

    def resume_spawn(self, goal_id: str, timeout: float | None = None) -> SpawnedAgent:
        """Go on waiting for a spawn that this identity began. This never starts an agent.

        Args:
            goal_id: The ``goal_id`` of the error or interrupt that ended the wait.
            timeout: Seconds for the whole call. The default is 40.

        Returns:
            The agent.

        Raises:
            ServiceError: As for ``spawn``.
        """
        return services.resume_spawn(self._sessions, goal_id, timeout)

    def list_agents(
        self, *, instance: str | None = None, timeout: float | None = None
    ) -> AgentList:
        """List the agents that the managers run. A credential needs the ``admin`` capability.

        Args:
            instance: The id of the one manager to ask. By default it asks one, and then each other
                that has an agent in the roster.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            Their agents, by name.

        Raises:
            ServiceError: The manager refused, or did not answer.
        """
        return services.list_agents(self._sessions, instance, timeout)

    def inspect_agent(self, name: str, timeout: float | None = None) -> AgentInfo:
        """Ask the manager about one of its agents.

        Args:
            name: The agent's name.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            The manager's row for it.

        Raises:
            ServiceError: With the code ``not-found``, no manager runs it.
        """
        return services.inspect_agent(self._sessions, name, timeout)

    def despawn(
        self,
        name: str,
        *,
        graceful: bool = True,
        mode: DespawnMode = "owner",
        timeout: float | None = None,
    ) -> None:
        """Have the manager stop an agent.

        Args:
            name: The agent's name.
            graceful: Whether it gets time to shut down.
            mode: ``owner`` reaches only agents that this identity spawned. ``any`` reaches the
                rest, and a credential needs the ``admin`` capability for it.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Raises:
            ServiceError: No manager runs it, or the manager refused or did not answer.
        """
        services.despawn(self._sessions, name, graceful, mode, timeout)

    # Notebooks.

    def live_roster(self, timeout: float | None = None) -> LiveView:
        """In a notebook, show the roster and keep it up to date. It ends any earlier such view.

        Args:
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            The view.

        Raises:
            UsageError: This is not a notebook.
            CotalTimeoutError: The deadline passed.
        """
        return live_views.show(
            self._sessions, partial(RosterSource, self._sessions, timeout), timeout
        )

    def live_channel(self, pattern: str, limit: int = 20, timeout: float | None = None) -> LiveView:
        """In a notebook, show a channel's newest posts as they come, without joining it.

        It ends any earlier view of the same pattern.

        Args:
            pattern: A channel, or a pattern with ``*`` or a final ``>``.
            limit: How many posts to show.
            timeout: Seconds for the whole call. The default is the endpoint's ``timeout`` option.

        Returns:
            The view.

        Raises:
            UsageError: This is not a notebook.
            CotalTimeoutError: The deadline passed.
            PermissionDeniedError: The credential may not read it.
        """
        source = partial(ChannelSource, self._sessions, pattern, limit, timeout)
        return live_views.show(self._sessions, source, timeout)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an endpoint cannot be pickled or copied; keep it in a module-level variable, "
            "which works in every process, or make one in each"
        )

    def __repr__(self) -> str:
        config = self._sessions.config
        where = f" in {self.space!r}" if config.is_complete else ""
        return f"<CotalEndpoint {config.card['name']!r}{where}, {self._sessions.describe_state()}>"

    def _repr_html_(self) -> str:
        sessions = self._sessions
        health = self.health()
        login = sessions.logins.known
        facts = {
            "id": login and login.identity.id,
            "role": login and login.identity.role,
            "space": sessions.config.is_complete and self.space,
            "state": sessions.describe_state(),
            "server": health["server"],
            "presence view": health["presence_view"],
            "channels": not sessions.config.dm_only and ", ".join(self.joined_channels()),
            "handlers": ", ".join(handler.name for handler in sessions.registrations.handlers),
            "problems": "\n".join(health["problems"]),
        }
        return markup.facts(f"Endpoint {sessions.config.card['name']}", facts)

    def _register(
        self, function: P | None, kind: HandlerKind, pattern: str, arguments: dict[str, Any]
    ) -> P | Callable[[P], P]:
        """Add a handler, or return a decorator that does. ``arguments`` are those of ``on_*``."""
        options = {key: arguments[key] for key in _HANDLER_OPTIONS if key in arguments}
        if function is None:
            return lambda decorated: handlers.add(self._sessions, decorated, kind, pattern, options)
        return handlers.add(self._sessions, function, kind, pattern, options)

    def _send(
        self,
        route: Route,
        content: str,
        mentions: tuple[str, ...],
        message_id: str | None,
        timeout: float | None,
    ) -> Receipt:
        message_id = check_message_id(message_id)
        deadline = self._sessions.deadline(timeout)
        session = self._sessions.connected(deadline)
        return session.send(route, content, mentions, deadline, message_id)

    def _task_status(
        self, operation: str, receipt: Receipt, timeout: float | None
    ) -> AnycastStatus:
        if not isinstance(receipt, Receipt):
            raise TypeError(f"give the Receipt from anycast(), not {type(receipt).__name__}")
        if receipt.message.to_service is None:
            raise ValueError("that receipt is not for a task")
        if self._sessions.complete_config().source is None:
            raise UsageError("an open mesh has no delivery daemon, so tasks have no status there")
        work = partial(
            Engine.task_status, operation=operation, seq=receipt.seq, message_id=receipt.id
        )
        return self._sessions.call("the request to the delivery daemon", work, timeout)

    def _ask(self, route: Route, content: str, returns: Any, timeout: float | None) -> Delivery:
        deadline = deadline_after(timeout, ASK_TIMEOUT)
        return self._sessions.connected(deadline).ask(route, content, deadline, returns)

    def _already_connected(self) -> Session:
        session = self._sessions.running()
        if session is None:
            self._sessions.check_not_stopped()
            raise NotConnectedError("the endpoint is not connected; call start() first")
        return session

    def _publish(self, change: Callable[[OwnPresence], OwnPresence], timeout: float | None) -> None:
        """Change the endpoint's own row, and write it if the endpoint is in the roster.

        A failed write raises, but the new state stands and the next heartbeat carries it.
        """
        deadline = self._check_may_publish(timeout)
        with self._sessions.lock:
            own = change(self._sessions.own_row.state)
            card.check_size(own.row({}, 0), "the presence row")
            self._sessions.own_row.state = own
        self._write_row(deadline)

    def _check_may_publish(self, timeout: float | None) -> float:
        """Refuse a bad timeout or a stopped endpoint before the row changes. Returns a deadline."""
        deadline = self._sessions.deadline(timeout)
        if self._sessions.running_peer() is None:
            self._sessions.check_not_stopped()
        return deadline

    def _write_row(self, deadline: float) -> None:
        session = self._sessions.running_peer()
        if session and session.features.register_presence:
            session.call("the presence write", session.engine.writer.write_when_connected, deadline)


def _write_condition(condition: object, message: str | None) -> Json:
    if isinstance(condition, Condition):
        condition = attrs.asdict(condition)
    members = dict(condition) if isinstance(condition, Mapping) else {"code": condition}
    for key in members:
        names.check_choice(key, "a condition's key", attrs.fields_dict(Condition))
    members["message"] = members.get("message") if message is None else message
    code = names.check_choice(members.get("code"), "condition.code", get_args(ConditionCode))
    written: Json = {"code": code}
    for key in ("source", "message"):
        if members.get(key) is not None:
            written[key] = names.check_text(members[key], f"condition.{key}")
    if (since := members.get("since")) is not None:
        if not is_number(since):
            raise TypeError("condition.since must be epoch milliseconds")
        written["since"] = since
    return written


def connect(
    link: str | None = None,
    *,
    name: str,
    space: str | None = None,
    servers: str | Iterable[str] | None = None,
    role: str | None = None,
    kind: PeerKind | None = "agent",
    description: str | None = None,
    tags: Iterable[str] | None = None,
    skills: Iterable[Skill | Mapping[str, str]] | None = None,
    meta: Mapping[str, Any] | None = None,
    environment: str | None = FROM_ENVIRONMENT,
    channels: Iterable[str] | None = None,
    creds: Creds | Callable[[], Creds] | None = None,
    bearer: str | Callable[[], str] | None = None,
    sentinel_creds: Creds | None = None,
    token: str | None = None,
    user: str | None = None,
    password: str | None = None,
    tls: bool | ssl.SSLContext | None = None,
    identity: str | None = None,
    owner: str | None = None,
    actor: str | None = None,
    lifecycle_uid: str | None = None,
    connection_id: str | None = None,
    consume: bool | None = None,
    register_presence: bool | None = None,
    watch_presence: bool | None = None,
    watch_channels: bool | None = None,
    read_once: bool | None = False,
    dm_only: DmOnly | None = None,
    store: str | os.PathLike[str] | None = None,
    conversation_ttl: float | None = CONVERSATION_TTL,
    timeout: float | None = DEFAULT_TIMEOUT,
    heartbeat_interval: float | None = None,
    presence_ttl: float | None = 6.0,
    ack_wait: float | None = 60.0,
    inactive_threshold: float | None = None,
    backfill_floor: int | None = None,
    converter: BaseConverter | None = None,
) -> CotalEndpoint:
    """Make an endpoint and start it. It takes the arguments of ``CotalEndpoint``.

    Under IPython, an earlier endpoint with the same servers, space and name is restarted with these
    options and no handlers, and returned. So running a cell again leaves one endpoint, whose
    conversations and spawned agents still work.

    Returns:
        The endpoint, which is a peer.

    Raises:
        TypeError: An option has the wrong type.
        ValueError: An option is out of range, or conflicts with another.
        CredentialError: The credential is unreadable, or contradicts an option.
        ConnectError: No broker would have it. The subclass says why.
        PermissionDeniedError: The credential does not allow one of its channels.
        CotalTimeoutError: The deadline passed.
    """
    endpoint = CotalEndpoint(**locals())
    return _start_in_notebook(endpoint) if ipython_shell() else endpoint.start()


def _start_in_notebook(endpoint: CotalEndpoint) -> CotalEndpoint:
    """Start a new endpoint, or restart with its options the one that a cell connected before."""
    new = endpoint._sessions
    settings = new.complete_config().settings
    key = settings.connect_options.servers, settings.space.token, settings.name
    earlier = _notebook_endpoints.get(key)
    if earlier is None:
        _notebook_endpoints[key] = endpoint.start()
        return endpoint
    sessions = earlier._sessions
    was_running = sessions.running_peer() is not None
    earlier.stop(_REPLACE_TIMEOUT)
    sessions.swap_setup(new)
    try:
        earlier.start()
    except Exception:
        sessions.swap_setup(new)
        with contextlib.suppress(CotalError):
            earlier.start() if was_running else earlier.stop()
        raise
    return earlier
