"""A stand-in for a service, whose commands are Python functions.

It shares no wire code with the calling side, so that a mistake there cannot cancel itself out.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import logging
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jsonschema import Draft202012Validator

from cotal_sync._arguments import check_function
from cotal_sync._nats import jetstream
from cotal_sync._nats.connection import Connection
from cotal_sync._session.invoking import failure_observers
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.names import Space, mint_lifecycle_uid, quoted
from cotal_sync._wire.services.values import check_command, check_endpoint
from cotal_sync.errors import ServiceError
from cotal_sync.testing._connections import BackgroundClient, Dialer

_log = logging.getLogger("cotal_sync")

#: A request's subject, after its prefix: ``ep``, or ``ep.v1`` from an issued credential.
_TAIL = (
    r"(?:one\.[^.]+|inst\.[^.]+\.[^.]+)\.(?P<command>[^.]+)\.(?:(?P<target>.+)\.)?"
    r"(?P<suffix>(?P<principal>[^.]+\.[^.]+)\.(?P<uid>[^.]+){generation}\.[\w-]{{22,64}})"
)
_RAILS = {
    "ep": re.compile(_TAIL.format(generation="")),
    "ep.v1": re.compile(_TAIL.format(generation=r"\.[0-9a-f]{32}")),
}
CommandHandler = Callable[[Any], Any]


class Request(NamedTuple):
    """A call that has passed the envelope's checks. The caller and mode are the subject's."""

    id: str
    args: Any
    principal: str
    lifecycle_uid: str
    mode: str | None
    target: Json | None


class Command(NamedTuple):
    """What a service offers under one name. ``run`` is called on a thread of its own."""

    run: Callable[[Request], Any]
    input_schema: Any
    modes: tuple[str, ...] = ()
    capability: str = "call"


def refusal(code: str, message: str, *details: Json) -> ServiceError:
    return ServiceError(message, code=code, outcome="not-executed", details=details)


def canonical(value: Any) -> bytes:
    """RFC 8785 JSON, for keys in the basic plane and numbers that need no exponent."""
    text = json.dumps(
        value, sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False
    )
    return text.encode()


def digest(value: Any) -> str:
    return "sha256:" + hashlib.sha256(canonical(value)).hexdigest()


class StandInService:
    """A stand-in for one instance of a service, made by ``LocalMesh.service``."""

    def __init__(
        self, space: Space, dialer: Dialer, name: str, commands: Mapping[str, Command]
    ) -> None:
        self.name = check_endpoint(name)
        self._space = space
        self._instance_id = mint_lifecycle_uid()
        self._epoch = 0
        self._commands = commands
        self._calls: list[tuple[str, Any]] = []
        self._token = name.replace(".", "_")
        #: The documents of its contract, by their digests.
        self._documents: dict[str, bytes] = {}
        self._declared = {key: self._declare(key, each) for key, each in commands.items()}
        cluster = {"urn": f"test.{name}", "revision": 1, "attributes": [], "events": []}
        self._cluster = self._add_document(cluster | {"commands": list(self._declared.values())})
        self._bound: tuple[Connection, asyncio.AbstractEventLoop] | None = None
        #: Its connection, which the mesh restarts and stops along with the broker.
        self._client = BackgroundClient(f"local-mesh-{name}", dialer, self._bind)

    @property
    def instance_id(self) -> str:
        """The id by which ``instance=`` addresses it."""
        return self._instance_id

    @property
    def calls(self) -> list[tuple[str, Any]]:
        """The command and the arguments of each call that reached a command, oldest first."""
        return list(self._calls)

    def stop(self) -> None:
        """Stop answering. Calls that are running go unanswered."""
        self._client.stop()

    def restart(self) -> None:
        """Answer again as a restarted instance does: with the same id, and the next epoch."""
        self._client.stop()
        self._epoch += 1
        self._client.start()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}, {len(self._calls)} calls>"

    def _incarnation(self) -> Json:
        return {"instanceId": self.instance_id, "epoch": self._epoch}

    def _declare(self, name: str, command: Command) -> Json:
        return {
            "name": name,
            "class": "ephemeral",
            "targeted": bool(command.modes),
            "capability": command.capability,
            "inputDigest": self._add_document(command.input_schema),
            "outputDigest": self._add_document({}),
        } | ({"modes": list(command.modes)} if command.modes else {})

    def _add_document(self, root: Any) -> str:
        """Add a document and its manifest to the contract, and return the manifest's digest."""
        manifest = {"v": 1, "root": digest(root), "members": []}
        self._documents |= {digest(each): canonical(each) for each in (root, manifest)}
        return digest(manifest)

    async def _bind(self, conn: Connection) -> None:
        root = self._space.root
        store = {"name": self._space.stream("EPC"), "subjects": [f"{root}.epc.>"]}
        await jetstream.ensure_stream(conn, store | {"allow_direct": True})
        for key, stored in self._documents.items():
            subject = f"{root}.epc.{key.removeprefix('sha256:')}"
            jetstream.read_answer(subject, await conn.request(subject, stored))
        self._bound = conn, asyncio.get_running_loop()
        for rail in _RAILS:
            conn.subscribe(f"{root}.{rail}.one.{self._token}.>", self._on_call, queue=self._token)
            conn.subscribe(f"{root}.{rail}.inst.{self._token}.{self.instance_id}.>", self._on_call)

    def _publish(self, subject: str, body: bytes) -> None:
        """Publish from any thread. As on a real link, what is sent while it is down is lost."""
        if self._bound:
            conn, loop = self._bound
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(conn.publish, subject, body)

    def _on_call(self, subject: str, _reply: str, _headers: bytes, body: bytes) -> None:
        rest = subject.removeprefix(f"{self._space.root}.")
        rail = "ep.v1" if rest.startswith("ep.v1.") else "ep"
        route = _RAILS[rail].fullmatch(rest.removeprefix(f"{rail}."))
        try:
            envelope = json.loads(body)
        except ValueError:
            return
        if route and isinstance(envelope, dict) and isinstance(envelope.get("id"), str):
            answering = f"{self._token}.{self.instance_id}.{self._epoch}"
            reply = f"{self._space.root}.{rail}.reply.{answering}.{route['suffix']}"
            work = (reply, route, envelope)
            threading.Thread(target=self._answer, args=work, name="stand-in", daemon=True).start()

    def _answer(self, subject: str, route: re.Match[str], envelope: Json) -> None:
        head = {"v": 1, "id": envelope["id"]}
        try:
            data = self._dispatch(route, envelope)
            body = canonical(head | {"ok": True} | ({} if data is None else {"data": data}))
        except Exception as error:
            body = canonical(head | {"ok": False, "error": self._describe_failure(error)})
        self._publish(subject, body)

    def _describe_failure(self, error: Exception) -> Json:
        if not isinstance(error, ServiceError):
            _log.exception("a command of the stand-in service %r raised", self.name)
            for observer in list(failure_observers):
                observer(self._space.name, error)
            return {"code": "internal", "message": f"the handler raised {type(error).__name__}"}
        described = {"code": error.code, "message": str(error), "outcome": error.outcome}
        return described | ({"details": list(error.details)} if error.details else {})

    def _dispatch(self, route: re.Match[str], envelope: Json) -> Any:
        name = route["command"]
        operation = envelope.get("op", {})
        if envelope.get("v") != 1:
            raise refusal("unsupported-version", "only version 1 is served")
        if (operation.get("endpoint"), operation.get("command")) != (self.name, name):
            raise refusal("op-mismatch", "the body names another command than the subject")
        if envelope.get("from", {}).get("id") != route["principal"]:
            raise refusal("sender-mismatch", "the body names another caller than the subject")
        self._check_bind(envelope.get("bind"))
        declared = {} if name == "describe" else self._declared.get(name)
        if declared is None:
            raise refusal("not-found", f"there is no command {name}")
        if any(operation.get(key) != declared.get(key) for key in ("inputDigest", "outputDigest")):
            raise refusal("contract-mismatch", "the digests are not this command's")
        if name == "describe":
            clusters = [{"digest": self._cluster, "commands": list(self._commands)}]
            descriptor = {"endpoint": self.name, "owner": "local", "protocol": {"v": 1}}
            return {"public": True, "descriptor": descriptor | {"clusters": clusters}}
        command = self._commands[name]
        args, target = envelope.get("args"), envelope.get("target")
        mode = _check_target(command, route["target"], target)
        self._calls.append((name, args))
        if problem := next(Draft202012Validator(command.input_schema).iter_errors(args), None):
            raise refusal("bad-request", f"{problem.json_path}: {problem.message}")
        caller = route["principal"], route["uid"]
        return command.run(Request(envelope["id"], args, *caller, mode, target))

    def _check_bind(self, bind: Json | None) -> None:
        if bind is not None and bind != (own := self._incarnation()):
            restarted = bind.get("instanceId") == self.instance_id
            raise refusal(
                "expired" if restarted else "failed-precondition",
                "the call is bound to another incarnation",
                {"kind": "ai.cotal.ep.bind-refused", "boundTo": bind, "servedBy": own},
            )


def _check_target(command: Command, tokens: str | None, target: Json | None) -> str | None:
    """Check that the subject's mode and owner fit the command and the body. Returns the mode."""
    mode, _, named = (tokens or "").partition(".")
    if mode not in (command.modes or ("",)):
        raise refusal("bad-request", f"the command's modes are {list(command.modes)}")
    if named != (target or {}).get("owner", ""):
        raise refusal("target-mismatch", "the body names another target than the subject")
    return mode or None


def commands_for(
    handlers: Mapping[str, CommandHandler], schemas: Mapping[str, Any] | None
) -> dict[str, Command]:
    schemas = schemas or {}
    if unknown := sorted(schemas.keys() - handlers.keys()):
        raise ValueError(f"schemas has {quoted(unknown[0])}, which is not one of the commands")
    if "describe" in handlers:
        raise ValueError("every service has describe already, so no command can take that name")
    return {
        check_command(name): _command(check_function(handler, name), schemas.get(name))
        for name, handler in handlers.items()
    }


def _command(handler: CommandHandler, schema: Any) -> Command:
    schema = {"type": "object"} if schema is None else schema
    Draft202012Validator.check_schema(schema)
    return Command(lambda request: handler(request.args), schema)
