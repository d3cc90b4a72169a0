"""``LocalMesh``: a throw-away broker, with its credentials, endpoints and stand-ins."""

from __future__ import annotations

import base64
import contextlib
import os
import shutil
import signal
import ssl
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from cotal_sync._nats.client import BrokerLogin
from cotal_sync._nats.tls import Tls
from cotal_sync._notebook.shell import CellRun, current_cell
from cotal_sync._wire import activity, jsontext, names, registry
from cotal_sync._wire.credentials import parse_creds
from cotal_sync._wire.names import Space
from cotal_sync.endpoint import CotalEndpoint
from cotal_sync.errors import BadMessageError, BrokerUnreachableError, UsageError
from cotal_sync.testing._agent import AgentTurn, Script, StandInAgent
from cotal_sync.testing._authority import Authority, Bearer, KeyPair, Minted
from cotal_sync.testing._broker import HOST, Broker, find_server, free_port
from cotal_sync.testing._connections import BackgroundClient, Dialer
from cotal_sync.testing._daemon import StandInDaemon
from cotal_sync.testing._peers import Answer, ScriptedPeer
from cotal_sync.testing._profiles import Holder
from cotal_sync.testing._provisioner import Provisioner
from cotal_sync.testing._services import (
    CommandHandler,
    Goal,
    StandInManager,
    StandInService,
    commands_for,
)

_PORT_TRIES = 3
_STOP_TIMEOUT = 2.0
_HOLDER_OPTIONS = ("role", "owner", "actor", "lifecycle_uid")
_AGENT_META = {"connector": "stand-in", "model": "script"}

#: The running meshes that notebook cells have started.
_started_by_cell: dict[LocalMesh, CellRun] = {}


class LocalMesh:
    """A real nats-server on a free loopback port, running from now until ``stop()``.

    With ``auth=True`` it enforces Cotal's credentials, and unless ``daemon=False`` it runs a
    stand-in for Cotal's delivery daemon. ``ack_wait`` and ``presence_ttl`` apply to what it
    provisions and to the endpoints that it makes. ``config`` adds nats-server settings.
    The broker also ends when this process does, however that happens, and in a notebook when the
    cell that started it starts a mesh again.
    """

    def __init__(
        self,
        space: str = "main",
        *,
        auth: bool = False,
        daemon: bool = True,
        token: str | None = None,
        user: str | None = None,
        password: str | None = None,
        ack_wait: float = 60,
        presence_ttl: float = 6,
        port: int | None = None,
        config: Mapping[str, Any] | None = None,
        server: str | None = None,
    ) -> None:
        logins = [auth, token is not None, user is not None]
        if sum(logins) > 1 or (user is None) != (password is None):
            raise ValueError("give at most one of auth=True, a token, and a user with a password")
        self.space = names.check_space(space)
        self.auth = auth
        self._space = Space(space)
        self._owner_pid = os.getpid()
        self._secrets = {"token": token, "user": user, "password": password}
        self._timings = {"ack_wait": ack_wait, "presence_ttl": presence_ttl}
        self._provisioner = Provisioner(self._space, presence_ttl, ack_wait)
        self._authority = Authority(self._space.token) if auth else None
        self._endpoints: list[CotalEndpoint] = []
        self._agents: list[StandInAgent] = []
        #: By name: the notebook execution that last started peers of that name, and those peers.
        self._cell_peers: dict[str, tuple[int, list[CotalEndpoint]]] = {}
        #: Those peers' creds, by name, position among peers of that name, and identity options.
        self._cell_creds: dict[tuple[Any, ...], Minted] = {}
        self._clients: dict[str, BackgroundClient] = {}
        self._goals: dict[str, Goal] = {}
        program = server or find_server()
        cell = current_cell()
        freed_port = _stop_earlier_runs(cell) if cell else 0
        self._folder = Path(tempfile.mkdtemp(prefix="cotal-mesh-"))
        self._store = self._folder / "store.db"
        settings = self._login_config() | dict(config or {})
        self._broker = Broker(self._folder, port or freed_port, settings, program)
        try:
            self._launch(tries=1 if port else _PORT_TRIES)
            if auth and daemon:
                self.start_daemon()
        except BaseException:
            self.stop()
            raise
        if cell:
            _started_by_cell[self] = cell

    @property
    def port(self) -> int:
        """The broker's port, which a restart keeps."""
        return self._broker.port

    @property
    def pid(self) -> int | None:
        """The broker's process id, or None while it is down."""
        return self._broker.pid

    @property
    def url(self) -> str:
        """The broker's address, for any NATS client."""
        return f"nats://{HOST}:{self.port}"

    @property
    def link(self) -> str:
        """The join link. It holds the token or password, if there is one."""
        login = ":".join(quote(part, safe="") for part in self._secrets.values() if part)
        return f"cotal://{login and login + '@'}{HOST}:{self.port}/{quote(self.space, safe='')}"

    @property
    def admin_creds(self) -> str:
        """The text of a creds file that may do anything in the space."""
        return self._require_auth().admin_creds

    def endpoint(self, name: str, **options: Any) -> CotalEndpoint:
        """Make an endpoint that is not started, and that stops with this mesh.

        With auth and no credential given, it gets an agent's for its role and every channel.

        Args:
            name: Its display name.
            options: Any of the options of ``CotalEndpoint``.

        Returns:
            The endpoint.
        """
        given: dict[str, Any] = {**self._timings, **options, "name": name}
        given.setdefault("store", self._store)
        if isinstance(bearer := given.get("bearer"), Bearer):
            given.setdefault("sentinel_creds", bearer.sentinel_creds)
        if self.auth and not given.keys() & {"creds", "bearer"}:
            given["creds"] = self._mint_for(given)
        endpoint = CotalEndpoint(self.link, **given)
        self._endpoints.append(endpoint)
        return endpoint

    def connect(self, name: str, **options: Any) -> CotalEndpoint:
        """Make an endpoint as ``endpoint()`` does, and start it.

        In a notebook it replaces the peers of this name that an earlier execution of a cell
        started, as do ``peer()`` and ``agent()``.

        Args:
            name: Its display name.
            options: Any of the options of ``CotalEndpoint``.

        Returns:
            The endpoint, which is a peer.
        """
        return self._peer_endpoint(name, options).start()

    def peer(
        self,
        name: str,
        answer: Answer = None,
        *,
        channels: Iterable[str] = (),
        progress: Iterable[str] = (),
        delay: float = 0,
        **options: Any,
    ) -> ScriptedPeer:
        """Start a peer that records its DMs, its role's tasks and some channels' posts.

        Args:
            name: Its display name.
            answer: What it answers DMs and tasks with: a text, a list of answers to use in turn, or
                a function of the delivery. None is silence, an exception fails the message with
                its text, and any other answer that is not text goes as data.
            channels: The channels whose posts it records.
            progress: Texts that it sends as progress as soon as it starts on a DM or a task.
            delay: Seconds that it then takes to answer.
            options: Any of the options of ``CotalEndpoint``.

        Returns:
            The peer.
        """
        return ScriptedPeer(self._peer_endpoint(name, options), answer, channels, progress, delay)

    def agent(
        self,
        name: str,
        script: Callable[[AgentTurn], object] | None = None,
        *,
        old_connector: bool = False,
        ignores_note: bool = False,
        events: bool = False,
        **options: Any,
    ) -> StandInAgent:
        """Start a stand-in for an LLM agent, which replies and shows its turns as a connector does.

        Args:
            name: Its display name.
            script: A function of an ``AgentTurn``, called for each DM or task. A string that it
                returns is said last. A dict is sent as data, as is any value that was asked for
                with ``returns=``. The default says ``on it``, then ``answer to: <the text>``.
            old_connector: Whether it ties no DM to a message, and can write only to peers that
                have a roster row.
            ignores_note: Whether it plays a model that marks no reply, even when reminded.
            events: Whether it publishes its runs, and what its script writes and the tools that it
                uses, for ``activity()``.
            options: Any of the options of ``CotalEndpoint``, such as ``role``.

        Returns:
            The agent.
        """
        switch = {activity.SWITCH: "on" if events else "off"}
        options["meta"] = _AGENT_META | switch | dict(options.get("meta") or {})
        # A connector reads the roster when it needs to, and has a new address on every run.
        options.setdefault("watch_presence", False)
        if not self.auth:
            options.setdefault("actor", os.urandom(16).hex())
        endpoint = self._peer_endpoint(name, options)
        agent = StandInAgent(endpoint, script, old_connector, ignores_note, events)
        self._agents.append(agent)
        return agent

    def service(
        self,
        name: str,
        commands: Mapping[str, CommandHandler],
        *,
        schemas: Mapping[str, Any] | None = None,
    ) -> StandInService:
        """Start a stand-in for a service. A second of the same name is another instance of it.

        Args:
            name: Its endpoint name.
            commands: For each command, a function from the arguments to the reply's data. It
                refuses a call by raising ``ServiceError(message, code=..., outcome=...)``.
            schemas: For any of the commands, the JSON Schema that its arguments must fit. The
                default is any object.

        Returns:
            The service, which is answering.
        """
        offered = commands_for(commands, schemas or {})
        service = StandInService(self._space, self._admin(), name, offered)
        self._start(service.instance_id, service._client)
        return service

    def manager(self, personas: Mapping[str, Script | None]) -> StandInManager:
        """Start a stand-in for Cotal's manager, which spawns stand-in agents.

        Args:
            personas: For each persona, its agents' script, as for ``agent()``.

        Returns:
            The manager, which is answering.
        """
        manager = StandInManager(self._space, self._admin(), personas, self.agent, self._goals)
        self._start(manager.instance_id, manager._client)
        return manager

    def mint(self, profile: str = "agent", *, ttl: float | None = None, **rights: Any) -> Minted:
        """Write a creds file.

        Args:
            profile: ``agent``, ``observer``, ``dm-reader`` or ``provisioner``.
            ttl: Seconds until it expires, or None for never.
            rights: Any of ``role``, ``read`` and ``post`` (lists of channel patterns), ``owner``,
                ``actor``, ``lifecycle_uid``, ``provision=False`` to make no inbox, and ``without``:
                the starts of permission rows to leave out, as an older issuer would. For calling
                services: ``capabilities`` (``spawn``, ``admin``), ``services`` (each one's list of
                commands), and ``issued=True`` for a credential like those that a manager gives.

        Returns:
            The file, which can be given as ``creds``.

        Raises:
            UsageError: The mesh has no auth.
        """
        key = KeyPair("user")
        holder = self._provision(profile, "local", key.public, **rights)
        path = self._folder / f"{key.public}.creds"
        minted = Minted(self._require_auth(), key, holder, path)
        minted.renew(ttl)
        return minted

    def bearer(self, profile: str = "agent", *, ttl: float = 900, **rights: Any) -> Bearer:
        """Make a source of bearers for a signed-in user's agent.

        Args:
            profile: As for ``mint``.
            ttl: Seconds for which each bearer is valid.
            rights: As for ``mint``.

        Returns:
            A function that can be given as ``bearer``.

        Raises:
            UsageError: The mesh has no auth.
        """
        authority = self._require_auth()
        dialer = self._dialer(authority.callout_creds)
        self._start("callout", BackgroundClient("callout", dialer, authority.serve_callout))
        owner = "u_" + base64.b32encode(os.urandom(17)).decode()[:26].lower()
        return Bearer(authority, self._provision(profile, owner, "agent", **rights), ttl)

    def set_channel(self, channel: str | None, **settings: Any) -> None:
        """Write a channel's entry in the registry.

        Args:
            channel: The channel, or None for the defaults of all channels.
            settings: The members of its ``ChannelConfig``.

        Raises:
            ValueError: A setting is not valid.
        """
        key = registry.DEFAULTS_KEY if channel is None else names.check_channel(channel)
        config = registry.ChannelConfig(**settings)
        entry = registry.write_entry(config)
        try:
            registry.read_entry(jsontext.dump(entry))
        except BadMessageError as error:
            raise ValueError(f"that is no valid registry entry: {error}") from None
        self._admin().run(lambda conn: self._provisioner.put(conn, "channels", key, entry))

    def start_daemon(self) -> None:
        """Run the stand-in for the delivery daemon. It remembers what it knew before a stop."""
        self._require_auth()
        bind = StandInDaemon(self._space).bind
        self._start("daemon", BackgroundClient("daemon", self._admin(), bind))

    def stop_daemon(self) -> None:
        """Leave the mesh without a delivery daemon."""
        if "daemon" in self._clients:
            self._clients["daemon"].stop()

    def kill(self) -> None:
        """End the broker with SIGKILL. Its store stays, for ``restart()``."""
        self._broker.kill()

    def restart(self) -> None:
        """Start the broker again on the same port and store, killing it first if it is running."""
        if not self._folder.exists():
            raise UsageError("this mesh was stopped and its store deleted; make a new one")
        running = [client for client in self._clients.values() if client.thread]
        self._broker.kill()
        for client in running:
            client.stop()
        self._launch(tries=1)
        for client in running:
            client.start()

    def freeze(self) -> None:
        """Suspend the broker: its connections stay open, and nothing moves."""
        self._broker.signal(signal.SIGSTOP)

    def thaw(self) -> None:
        """Undo ``freeze()``."""
        self._broker.signal(signal.SIGCONT)

    def log(self) -> str:
        """Read the broker's log.

        Returns:
            The text of the log so far.
        """
        return self._broker.log()

    def permission_violations(self) -> list[str]:
        """List what the broker has refused.

        Returns:
            The log's line for each.
        """
        return [line for line in self.log().splitlines() if " Violation - " in line]

    def stop(self) -> None:
        """Stop the endpoints that this mesh made, end the broker and delete its store."""
        if os.getpid() != self._owner_pid:
            return
        _started_by_cell.pop(self, None)
        self.thaw()
        with contextlib.ExitStack() as steps:
            steps.callback(shutil.rmtree, self._folder, ignore_errors=True)
            steps.callback(self._broker.kill)
            for client in self._clients.values():
                steps.callback(client.stop)
            while self._endpoints:
                steps.callback(self._endpoints.pop(0).stop, _STOP_TIMEOUT)
            while self._agents:
                steps.callback(self._agents.pop(0).stop)

    def __enter__(self) -> LocalMesh:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<LocalMesh {self.space!r} at {self.url}>"

    def _mint_for(self, options: Mapping[str, Any]) -> Minted:
        who = {key: options.get(key) for key in _HOLDER_OPTIONS}
        return self.mint("agent", ttl=None, read=[">"], post=[">"], **who)

    def _peer_endpoint(self, name: str, options: dict[str, Any]) -> CotalEndpoint:
        """An endpoint to start. In a notebook, it replaces those of an earlier execution."""
        if (cell := current_cell()) is None:
            return self.endpoint(name, **options)
        number, known = self._cell_peers.get(name, (cell.number, []))
        peers = known if number == cell.number else []
        earlier = known if number != cell.number else []
        if self.auth and not options.keys() & {"creds", "bearer"}:
            # Reuse the creds, since new creds are a new identity with no stored answers.
            key = name, len(peers), *map(options.get, _HOLDER_OPTIONS)
            if key not in self._cell_creds:
                self._cell_creds[key] = self._mint_for(options)
            options = options | {"creds": self._cell_creds[key]}
        endpoint = self.endpoint(name, **options)  # First, so that a bad option stops nothing.
        for agent in self._agents:
            if agent.endpoint in earlier:
                agent.stop()
        for peer in earlier:
            peer.stop(_STOP_TIMEOUT)
        self._cell_peers[name] = cell.number, [*peers, endpoint]
        return endpoint

    def _start(self, key: str, client: BackgroundClient) -> None:
        """Start a client, or the earlier client with this key. It restarts with the broker."""
        self._clients.setdefault(key, client).start()

    def _login_config(self) -> dict[str, Any]:
        if self._authority:
            return self._authority.broker_config()
        login = {key: value for key, value in self._secrets.items() if value}
        return {"authorization": login} if login else {}

    def _launch(self, tries: int) -> None:
        for tries_left in reversed(range(tries)):
            self._broker.port = self._broker.port or free_port()
            try:
                self._broker.start()
                break
            except BrokerUnreachableError:
                if not tries_left:
                    raise
                self._broker.port = 0  # Another process may have taken the port.
        if self.auth:
            self._admin().run(self._provisioner.set_up_space)

    def _provision(self, profile: str, owner: str, actor: str, /, **rights: Any) -> Holder:
        self._require_auth()
        provision = rights.pop("provision", True)
        given = {key: value for key, value in rights.items() if value is not None}
        holder = Holder(profile, given.pop("owner", owner), given.pop("actor", actor), **given)
        if provision and profile in ("agent", "dm-reader"):
            self._admin().run(lambda conn: self._provisioner.set_up_agent(conn, holder))
        return holder

    def _require_auth(self) -> Authority:
        if self._authority is None:
            raise UsageError("that needs LocalMesh(auth=True)")
        return self._authority

    def _admin(self) -> Dialer:
        return self._dialer(self._authority.admin_creds if self._authority else None)

    def _dialer(self, creds: str | None) -> Dialer:
        tls: bool | ssl.SSLContext = False
        if "tls" in self._broker.config:
            # We started this broker on loopback ourselves, so its certificate needs no check.
            tls = ssl.create_default_context()
            tls.check_hostname = False
            tls.verify_mode = ssl.CERT_NONE
        login: dict[str, Any] = self._secrets
        if creds:
            credential = parse_creds(creds)
            assert credential.key
            login = {"jwt": credential.jwt, "sign": credential.key.sign}
        return Dialer(self.url, BrokerLogin("local-mesh", Tls(tls), **login))


def _stop_earlier_runs(cell: CellRun) -> int:
    """Stop the meshes that earlier runs of a cell started, and give the port of the first, or 0.

    A new mesh on that port has the same link, so ``connect()`` replaces its earlier endpoints.
    """
    earlier = [
        mesh
        for mesh, origin in list(_started_by_cell.items())
        if origin.key == cell.key and origin.number != cell.number
    ]
    for mesh in earlier:
        mesh.stop()
    return earlier[0].port if earlier else 0
