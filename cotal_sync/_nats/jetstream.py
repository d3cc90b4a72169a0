"""JetStream's API calls. nats-py's helpers use subjects that Cotal does not grant."""

from __future__ import annotations

import asyncio
import base64
import json
import math
import re
from datetime import datetime
from typing import Any

import msgspec

from cotal_sync._nats import subjects
from cotal_sync._nats.connection import REQUEST_TIMEOUT, Connection, Response
from cotal_sync._nats.frames import parse_headers, status_of
from cotal_sync.errors import BrokerError, CotalError, CotalTimeoutError, NotConnectedError

Json = dict[str, Any]

#: NATS's "no responders" status. JetStream has no error code for it, so the status serves as one.
NO_RESPONDERS = 503
UNAVAILABLE = 10008
CONSUMER_NOT_FOUND = 10014
MESSAGE_NOT_FOUND = 10037
STREAM_NOT_FOUND = 10059
CONSUMER_EXISTS = 10148
TOO_MANY_CONSUMERS = 10026
STORE_FAILED = 10077
#: The stream is still replicating an earlier message with this id.
DUPLICATE_IN_PROGRESS = 10158
#: The stream's queue of messages to store is full.
TOO_MANY_REQUESTS = 10167
_NOT_LEADER = 10009
_STREAM_OFFLINE = 10118
_CONSUMER_OFFLINE = 10119
_TRANSIENT = (
    *(NO_RESPONDERS, UNAVAILABLE, DUPLICATE_IN_PROGRESS, TOO_MANY_REQUESTS),
    *(_NOT_LEADER, _STREAM_OFFLINE, _CONSUMER_OFFLINE),
)

_CONSUMER_LIMIT = (
    "; the stream has as many consumers as the broker allows, and every inbox, watch and history "
    "read takes one. Stop endpoints that are not needed, or raise the limit: it is the stream's or "
    "the account's max_consumers, or else the broker's jetstream.limits.default_max_consumers"
)

_DESCRIBING = ("$JS.API.STREAM.INFO.", "$JS.API.CONSUMER.INFO.")
_SAFE_TO_REPEAT = (*_DESCRIBING, "$JS.API.STREAM.MSG.GET.")
#: Seconds without an answer after which a read is sent to a cluster again.
REPEAT_AFTER = 0.5
#: The seconds allowed for each attempt to create a consumer in a cluster. The last attempt is
#: limited only by the request's own timeout.
CREATE_TIMEOUTS = 1.0, 1.0, 2.0, math.inf

_parse = msgspec.json.Decoder().decode


def has_code(error: BaseException, *codes: int) -> bool:
    return isinstance(error, BrokerError) and error.err_code in codes


def is_clustered(conn: Connection) -> bool:
    return bool(conn.info.get("cluster"))


def is_transient(error: CotalError) -> bool:
    """Whether an error is temporary, so that the same request is worth retrying."""
    lost = isinstance(error, NotConnectedError | CotalTimeoutError)
    shutting_down = has_code(error, STORE_FAILED) and "store is closed" in str(error)
    return lost or shutting_down or has_code(error, *_TRANSIENT)


def read_answer(subject: str, reply: Response) -> Json:
    """The body of an API reply or a publish ack, or BrokerError."""
    if reply.headers and status_of(reply.headers) == 503:
        raise nothing_listens(subject)
    try:
        answer = _parse(reply.body)
    except (msgspec.DecodeError, ValueError, RecursionError):
        answer = None
    if type(answer) is not dict:
        raise BrokerError(f"the answer on {subject} did not come from JetStream")
    if type(error := answer.get("error")) is dict:
        # A stream that has just lost its leader answers with status 503 and no ``err_code``.
        code = error.get("err_code", UNAVAILABLE if error.get("code") == 503 else None)
        remedy = _CONSUMER_LIMIT if code == TOO_MANY_CONSUMERS else ""
        raise BrokerError(
            f"the broker refused {subject}: {error.get('description')!r}{remedy}", err_code=code
        )
    return answer


def nothing_listens(subject: str) -> BrokerError:
    leaf = "; a leaf node needs default_js_domain if its hub has a JetStream domain"
    return BrokerError(
        f"nothing listens on {subject}; check that the broker runs with JetStream (-js), that "
        "the space is set up, and that no node of its cluster is down"
        + (leaf if subject.startswith("$JS.API.") else ""),
        err_code=NO_RESPONDERS,
    )


async def api(
    conn: Connection, subject: str, body: Json | None = None, timeout: float = REQUEST_TIMEOUT
) -> Json:
    """Call the JetStream API. A description that does not come from a leader is an error."""
    payload = json.dumps(body).encode() if body else b""
    if is_clustered(conn) and subject.startswith(_SAFE_TO_REPEAT):
        reply = await request_repeatedly(conn, subject, payload, timeout)
    else:
        reply = await conn.request(subject, payload, timeout)
    answer = read_answer(subject, reply)
    if subject.startswith(_DESCRIBING):
        check_leader(answer)
    return answer


def check_leader(info: Json, *, is_in_cluster: bool = False) -> None:
    """Raise a transient error unless a stream's or consumer's description is from its leader.

    During an election any replica answers, however far behind it is, and names no leader. A node
    that has just restarted describes a consumer as all zeros, with no ``cluster`` member. A single
    broker omits that member too, so the caller says whether the consumer ``is_in_cluster``.
    """
    if (is_in_cluster or "cluster" in info) and not info.get("cluster", {}).get("leader"):
        name = info.get("name") or info["config"]["name"]
        raise BrokerError(
            f"{name} has no leader; check that most of the cluster's nodes are up",
            err_code=UNAVAILABLE,
        )


def is_behind(stream: Json, reached: int) -> bool:
    """Whether a read that ended at the sequence ``reached`` was served by an outdated replica.

    Any replica may serve a Direct Get or host a consumer, even one that is cut off from its leader.
    ``stream`` is the leader's description, and ``reached`` is 0 if the read found nothing.
    """
    state = stream["state"]
    is_replicated = stream["config"]["num_replicas"] > 1
    return bool(is_replicated and (state["messages"] or reached) and reached < state["last_seq"])


def are_replicas_current(stream: Json) -> bool:
    return all(replica["current"] for replica in stream.get("cluster", {}).get("replicas", ()))


def leader_age(stream: Json) -> float:
    """The seconds since the stream's leader was elected, or infinity if it needs no election."""
    since = stream.get("cluster", {}).get("leader_since")
    return read_time(stream["ts"]) - read_time(since) if since else math.inf


async def store(conn: Connection, subject: str, body: bytes, headers: bytes) -> Json:
    """Publish a message that has an id, so that a copy of it is harmless. Returns the ack."""
    reply = await request_repeatedly(conn, subject, body, REQUEST_TIMEOUT, headers)
    return read_answer(subject, reply)


async def request_repeatedly(
    conn: Connection, subject: str, payload: bytes, timeout: float, headers: bytes = b""
) -> Response:
    """Send a request again and again, and return the first answer.

    A cluster never answers a request that reaches a dead node, or that arrives in an election.
    """
    copies = [conn.request(subject, payload, timeout, headers=headers)]
    try:
        while not await conn.answers_within(REPEAT_AFTER, *copies):
            copies.append(conn.request(subject, payload, timeout, headers=headers))
        return next(copy for copy in copies if copy.done()).result()
    finally:
        for copy in copies:
            copy.cancel()


async def is_answered(conn: Connection, request: asyncio.Future[Any], timeout: float) -> bool:
    """Wait for a request's answer. In a cluster, return False if none comes within ``timeout``.

    For some seconds after a node has died, a cluster still assigns new consumers to it. Requests
    about those consumers get no answer until the node is back.
    """
    if not is_clustered(conn):
        await asyncio.wait([request])
    elif not await conn.answers_within(timeout / 2, request):
        # The broker has now read the request, however slow the link is.
        await asyncio.wait([request], timeout=timeout / 2)
    return request.done()


async def find(conn: Connection, subject: str, body: Json | None = None) -> Json | None:
    """Like ``api``, with None for a stream, consumer or message that does not exist."""
    try:
        return await api(conn, subject, body)
    except BrokerError as error:
        if has_code(error, STREAM_NOT_FOUND, CONSUMER_NOT_FOUND, MESSAGE_NOT_FOUND):
            return None
        raise


async def next_message(conn: Connection, stream: str, subject: str, after: int) -> Json | None:
    """A stream's first message on a subject after a sequence, from the stream's leader."""
    request = {"seq": after + 1, "next_by_subj": subject}
    found = await find(conn, subjects.message_get(stream), request)
    return found["message"] if found else None


async def last_message(conn: Connection, stream: str, subject: str) -> Json | None:
    """A stream's last message on a subject, from the stream's leader."""
    found = await find(conn, subjects.message_get(stream), {"last_by_subj": subject})
    return found["message"] if found else None


async def ensure_stream(conn: Connection, config: Json) -> Json:
    """Create a stream if it is missing. One that exists is never changed."""
    describe = subjects.stream_info(config["name"])
    create = subjects.stream_create(config["name"]), config
    return await find(conn, describe) or await _create(conn, create, describe)


def create_request(stream: str, config: Json) -> tuple[str, Json]:
    """The subject and the body of the request that creates a consumer."""
    name = config.get("name") or config["durable_name"]
    subject = subjects.consumer_create(stream, name, config["filter_subject"])
    return subject, {"stream_name": stream, "action": "create", "config": config}


async def ensure_consumer(conn: Connection, stream: str, config: Json) -> Json:
    """Create a durable that was found missing."""
    describe = subjects.consumer_info(stream, config["durable_name"])
    return await _create(conn, create_request(stream, config), describe)


async def _create(conn: Connection, request: tuple[str, Json], describe: str) -> Json:
    """Create a stream or a consumer, or describe it if another process has just done so."""
    try:
        return await api(conn, *request)
    except BrokerError:
        if info := await find(conn, describe):
            return info
        raise


async def list_consumers(conn: Connection, stream: str) -> list[Json]:
    consumers: list[Json] = []
    while True:
        page = await api(conn, subjects.consumer_list(stream), {"offset": len(consumers)})
        consumers += page["consumers"] or ()
        if not page["consumers"] or len(consumers) >= page["total"]:
            return consumers


def is_tombstone(headers: bytes) -> bool:
    if b"KV-Operation" not in headers and b"Nats-Marker-Reason" not in headers:
        return False
    fields = parse_headers(headers)
    return (
        fields.get("KV-Operation") in ("DEL", "PURGE")
        or fields.get("Nats-Marker-Reason") == "MaxAge"
    )


async def read_key(conn: Connection, stream: str, subject: str) -> bytes | None:
    """A bucket's current value for one key, from the stream's leader."""
    stored = await last_message(conn, stream, subject)
    if stored is None:
        return None
    headers = base64.b64decode(stored.get("hdrs", ""))
    return None if is_tombstone(headers) else base64.b64decode(stored.get("data", ""))


def read_time(text: str) -> float:
    """Epoch seconds from one of the broker's timestamps, which carry nanoseconds."""
    fraction = re.search(r"\.\d+", text)
    whole = re.sub(r"\.\d+", "", text).replace("Z", "+00:00")
    return datetime.fromisoformat(whole).timestamp() + (float(fraction[0]) if fraction else 0)
