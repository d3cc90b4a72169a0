"""The ``doctor`` command."""

from __future__ import annotations

import os
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict

from cotal_sync import errors
from cotal_sync._nats import jetstream, subjects
from cotal_sync._notebook.markup import age
from cotal_sync._wire.jsontext import Json
from cotal_sync.cli import output, queues, target
from cotal_sync.cli.queues import INBOX_READERS, ONLOOKERS, Probe, Problem
from cotal_sync.types import Plane

_EXPIRING_SOON = 7 * 86400
_TOLERATED_SKEW = 2.0
#: From nats-server 2.15, the cap on a stream's consumers. No API tells whether it was changed.
_DEFAULT_MAX_CONSUMERS = 1000
_NEARLY_FULL = 0.8
_MOST_LISTED = 5
_MOST_COUNTED = 1000
_PROBE_TIMEOUT = 5.0
_MINT_AGAIN = "have the credential minted again, by a current issuer"
_MINT_LASTING = "run `cotal auth mint` again, with --provision and --no-expiry"
_READ_INBOX = "run a program that handles its DMs; `cotal-sync queues` shows the figures"
_QUEUE_REMEDIES: dict[Problem, str] = {
    "blocked": "have its holder acknowledge what it has taken, or restart that holder",
    "unheld": "start a peer that holds it, or check the role's spelling",
    "not-taken": "check that its holder has a handler for these messages, and is not stuck",
}
_SET_UP = "check the space's name (--space), or set the space up with `cotal up`"
_FIND_DEAD_NODE = (
    "in a cluster, look for a node that is down: a stream with one replica stops with its node; "
    "otherwise check the broker's log and the network, or try a longer --timeout"
)
_REMEDIES: dict[type[errors.CotalError], str] = {
    errors.CredentialExpiredError: _MINT_LASTING,
    errors.CredentialError: "give --creds a whole file that was minted for this space",
    errors.AuthenticationError: "give this mesh's --creds, or a link with its token or password",
    errors.TlsError: "check the broker's certificate, and that cotals:// is right for this mesh",
    errors.BrokerTooOldError: "upgrade nats-server to 2.12 or later",
    errors.BrokerUnreachableError: "check the host and port, or start a mesh: `cotal-sync up`",
    errors.PermissionDeniedError: _MINT_AGAIN,
    errors.StoreError: "mend it, or name another with --store or COTAL_SYNC_STORE",
    errors.BrokerError: "run nats-server with JetStream (-js), and set the space up",
    errors.CotalError: "check the broker's log and the network, or try a longer --timeout",
}


class Finding(Struct, frozen=True):
    """The outcome of one check. Each warning and each failure comes with a remedy."""

    #: ok, warn, fail or skip
    status: str
    detail: str
    remedy: str | None = None


def doctor(args: Namespace) -> int:
    """Check a mesh and a credential, and say how to mend what is wrong."""
    rows = []
    for name, finding in _examine(args):
        detail = output.explain(finding.detail)
        rows.append({"check": name, **asdict(finding), "detail": detail})
        if not args.json:
            output.show(f"{finding.status:<4}  {name:<10}  {detail}")
            if finding.remedy:
                output.show(f"{'':<18}remedy: {finding.remedy}")
    healthy = all(row["status"] != "fail" for row in rows)
    output.report(args, {"ok": healthy, "checks": rows}, "")
    return 0 if healthy else 1


def _examine(args: Namespace) -> Iterator[tuple[str, Finding]]:
    try:
        with target.reader(args) as endpoint:
            yield from _run_checks(Probe(endpoint, args))
    except errors.CredentialError as error:
        yield "credential", _failure(error)


def _run_checks(probe: Probe) -> Iterator[tuple[str, Finding]]:
    checks: dict[str, Callable[[Probe], Finding]] = {
        "credential": _credential,
        "grants": _grants,
        "broker": _broker,
        "clock": _clock,
        "consumers": _consumers,
        "inbox": _inbox,
        "tasks": _tasks,
        "queues": _queues,
        "presence": _presence,
        "store": _store,
        "turns": _turns,
        "manager": partial(_plane, "manager"),
        "delivery": partial(_plane, "delivery"),
    }
    failed: set[str] = set()
    for name, check in checks.items():
        needs = ("credential", "broker", "store") if name == "turns" else ("credential", "broker")
        obstacle = next((each for each in needs if each in failed), None)
        try:
            finding = Finding("skip", f"the {obstacle} check failed") if obstacle else check(probe)
        except errors.CotalError as error:
            finding = _failure(error)
        if finding.status == "fail":
            failed.add(name)
        yield name, finding


def _failure(error: errors.CotalError) -> Finding:
    # "No responders" is transient in a cluster, but more often it means that JetStream is off.
    if jetstream.is_transient(error) and not jetstream.has_code(error, jetstream.NO_RESPONDERS):
        return Finding("fail", str(error), _FIND_DEAD_NODE)
    remedy = next(remedy for kind, remedy in _REMEDIES.items() if isinstance(error, kind))
    return Finding("fail", str(error), remedy)


def _credential(probe: Probe) -> Finding:
    credential = probe.credential
    connect_options = probe.config.settings.connect_options
    if credential is None:
        if connect_options.token:
            return Finding("ok", "a token")
        return Finding("ok", "a password" if connect_options.user else "none")
    who = f"{'bearer' if probe.is_bearer else 'creds'} of {probe.identity.id}"
    if not probe.may_subscribe(f"_INBOX_{probe.identity.connection_id}.>"):
        return Finding("fail", f"{who}, which may not receive the broker's replies", _MINT_AGAIN)
    if credential.expires_at is None:
        return Finding("ok", f"{who}, with no expiry")
    left = credential.expires_at - time.time()
    if left <= 0:
        remedy = "sign in again" if probe.is_bearer else _MINT_LASTING
        return Finding("fail", f"{who}, expired {age(-left)} ago", remedy)
    if left < _EXPIRING_SOON and not probe.is_bearer:
        remedy = f"{_MINT_LASTING}; a running endpoint picks the new file up"
        return Finding("warn", f"{who}, expiring in {age(left)}", remedy)
    return Finding("ok", f"{who}, expiring in {age(left)}")


def _grants(probe: Probe) -> Finding:
    grants = probe.grants
    space = probe.space
    me = probe.identity.id
    if probe.credential is None:
        return Finding("skip", "only creds and bearers have them")
    if probe.is_bearer:
        return Finding("ok", f"{grants.profile}; only the broker knows a bearer's channels")
    rights = {"roles": grants.roles, "read": grants.read, "post": grants.post}
    listed = (f"{what}: {', '.join(values or ()) or 'none'}" for what, values in rights.items())
    detail = "; ".join(filter(None, (grants.profile, *listed)))
    needs = {
        "send DMs": space.delivery_subject("dm", me, "*.*"),
        "send tasks": space.delivery_subject("anycast", me, "*"),
        "call the delivery daemon": space.control_subject(me),
        **{f"take {role} tasks": space.take_subject(role, me) for role in grants.roles},
    }
    lacks = [what for what, subject in needs.items() if not probe.may_publish(subject)]
    if lacks and probe.is_agent:
        return Finding("fail", f"{detail}; but it may not {' or '.join(lacks)}", _MINT_AGAIN)
    return Finding("ok", detail)


def _broker(probe: Probe) -> Finding:
    target.connect(probe.endpoint)
    health = probe.endpoint.health()
    return Finding("ok", f"nats-server {health['server_version']} at {health['server']}")


def _clock(probe: Probe) -> Finding:
    for subject in _visible_streams(probe):
        asked = time.time()
        info = probe.info(subject)
        answered = time.time()
        if info and "ts" in info:
            # The broker read its clock at some moment between our two readings.
            stamp = jetstream.read_time(info["ts"])
            ahead = min(max(stamp, asked), answered) - stamp
            if abs(ahead) <= _TOLERATED_SKEW:
                return Finding("ok", f"within {_TOLERATED_SKEW:g} s of the broker's")
            detail = f"{age(abs(ahead))} {'ahead of' if ahead > 0 else 'behind'} the broker's"
            remedy = "synchronise both clocks, with NTP: expiries and other peers' rosters use them"
            return Finding("warn", detail, remedy)
    return Finding("skip", "no stream can be asked for the broker's time")


def _consumers(probe: Probe) -> Finding:
    infos = [info for info in map(probe.info, _visible_streams(probe)) if info]
    if not infos:
        return Finding("skip", "no stream can be asked for its consumers")
    fullest = max(infos, key=lambda info: info["state"]["consumer_count"] / _consumer_cap(info))
    count = fullest["state"]["consumer_count"]
    cap = _consumer_cap(fullest)
    detail = f"{count} on {fullest['config']['name']}"
    if count < cap * _NEARLY_FULL:
        return Finding("ok", f"{detail}, which is the fullest stream")
    if fullest["config"]["max_consumers"] > 0:
        remedy = "raise the stream's max_consumers, or stop endpoints that are not needed"
        return Finding("fail" if count >= cap else "warn", f"{detail}, which allows {cap}", remedy)
    if count > cap:
        return Finding("ok", f"{detail}, so the broker's default cap of {cap} is lifted")
    remedy = "set jetstream.limits.default_max_consumers to -1 in the broker's configuration"
    return Finding("warn", f"{detail}; by default nats-server 2.15 and later allow {cap}", remedy)


def _consumer_cap(info: Json) -> int:
    return max(int(info["config"]["max_consumers"]), 0) or _DEFAULT_MAX_CONSUMERS


def _visible_streams(probe: Probe) -> list[str]:
    """The subjects that describe those of the space's streams that the credential may see."""
    space = probe.space
    public = [space.stream("CHAT"), *map(space.bucket_stream, ("presence", "channels"))]
    profiles = dict.fromkeys(public, ONLOOKERS) | {space.stream("DM"): (), space.stream("TASK"): ()}
    asks = {subjects.stream_info(stream): allowed for stream, allowed in profiles.items()}
    return [subject for subject, allowed in asks.items() if probe.may_publish(subject, allowed)]


def _provisioning_remedy(probe: Probe) -> str:
    if probe.is_bearer:
        return "ask the mesh's operator to provision it"
    return "mint the credential with --provision"


def _queues(probe: Probe) -> Finding:
    found, unseen = queues.read_queues(probe)
    # Do not warn of DMs with no inbox: a caller that read its DMs and left looks the same.
    judged = [queue for queue in found if queue.problem != "no-inbox"]
    remarks = [unseen] if unseen else []
    if others := len(found) - len(judged):
        remarks.append(f"`cotal-sync queues` lists {others} address(es) with DMs but no inbox")
    if not judged:
        return Finding("skip", "; ".join(["there is no queue or inbox to be seen", *remarks]))
    busy = [queue for queue in judged if queue.waiting or queue.in_flight]
    stuck = [queue for queue in busy if queue.problem in _QUEUE_REMEDIES]
    if not stuck:
        return Finding("ok", "; ".join([f"nothing is stuck in {len(judged)} queue(s)", *remarks]))
    stuck.sort(key=lambda queue: queue.problem != "blocked")
    details = [
        f"{queue.kind} {queue.name}: {queue.waiting} waiting, {queues.NOTES[queue.problem]}"
        for queue in stuck[:_MOST_LISTED]
    ]
    if len(stuck) > _MOST_LISTED:
        details.append(f"and {len(stuck) - _MOST_LISTED} more")
    worst = stuck[0].problem
    remedy = f"{_QUEUE_REMEDIES[worst]}; `cotal-sync queues` shows each"
    return Finding("fail" if worst == "blocked" else "warn", "; ".join(details + remarks), remedy)


def _inbox(probe: Probe) -> Finding:
    stream = probe.space.stream("DM")
    if probe.credential is None:
        if probe.info(subjects.stream_info(stream)) is None:
            return Finding("warn", f"nobody has used the space {probe.space.name!r} yet", _SET_UP)
        return Finding("ok", "on an open mesh, each endpoint makes its own")
    name = probe.identity.consumer("dm")
    needs = subjects.consumer_info(stream, name), subjects.next_message(stream, name)
    allowed = all(probe.may_publish(subject, INBOX_READERS) for subject in needs)
    if not (allowed and probe.identity.lifecycle_uid):
        if probe.is_agent:
            return Finding("fail", "the credential may not read an inbox", _MINT_AGAIN)
        return Finding("skip", "this credential has no inbox")
    info = probe.info(subjects.consumer_info(stream, name))
    if info is None:
        return Finding("fail", "it does not exist", _provisioning_remedy(probe))
    detail = f"{info['num_pending']} waiting, {info['num_ack_pending']} unacknowledged"
    if queues.is_blocked(info):
        return Finding("fail", f"{detail}, so the broker delivers no more", _READ_INBOX)
    return Finding("ok", detail)


def _tasks(probe: Probe) -> Finding:
    role = probe.identity.role
    if role is None or probe.credential is None:
        return Finding("skip", "there is no credential with a role")
    subject = subjects.consumer_info(probe.space.stream("TASK"), f"svc_{role}")
    if not probe.may_publish(subject):
        return Finding("fail", f"the credential does not hold the role {role}", _MINT_AGAIN)
    info = probe.info(subject)
    if info is None:
        return Finding("fail", f"{role} has no queue", _provisioning_remedy(probe))
    return Finding("ok", f"{role}: {info['num_pending']} waiting, {info['num_ack_pending']} taken")


def _presence(probe: Probe) -> Finding:
    bucket = probe.space.bucket_stream("presence")
    readable = probe.may_publish(subjects.stream_info(bucket), ONLOOKERS)
    if probe.is_agent and not (readable and probe.may_write_row):
        what = "write its row" if readable else "read the roster"
        return Finding("fail", f"the credential may not {what}", _MINT_AGAIN)
    if not readable:
        return Finding("skip", "this credential does not read the roster")
    info = probe.info(subjects.stream_info(bucket))
    if info is None:
        return Finding("fail" if probe.credential else "warn", "it has no bucket", _SET_UP)
    rows = info["state"]["messages"]
    ttl = info["config"]["max_age"] / 1e9
    remedy = "delete the bucket and set the space up again"
    if not ttl:
        return Finding("warn", f"{rows} row(s), which never expire", remedy)
    detail = f"{rows} row(s), each kept for {ttl:g} s"
    if not info["config"].get("allow_direct"):
        return Finding("warn", f"{detail}; the bucket refuses single reads", remedy)
    if probe.is_agent and not probe.may_publish(subjects.direct_get(bucket)):
        return Finding("warn", f"{detail}; the credential allows no single read", _MINT_AGAIN)
    return Finding("ok", detail)


def _store(probe: Probe) -> Finding:
    """Check the store, without creating one that does not exist yet."""
    location = probe.config.store
    if location.kind == "file":
        if not location.address:
            return Finding("fail", "this user has no home folder", _REMEDIES[errors.StoreError])
        path = Path(location.address)
        nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
        folder = path.parent if nearest == path else nearest
        # SQLite also writes its journal beside the file.
        if not (folder.is_dir() and all(os.access(each, os.W_OK) for each in (nearest, folder))):
            detail = f"{location} cannot be written, because of {str(nearest)!r}"
            return Finding("fail", detail, _REMEDIES[errors.StoreError])
        if nearest != path:
            detail = f"{location} does not exist, and will be created when it is needed"
            remedy = "if your application has made its store, check --store and COTAL_SYNC_STORE"
            return Finding("ok", detail) if location.is_default else Finding("warn", detail, remedy)
    if failed := len(probe.endpoint.failed(_MOST_COUNTED)):
        count = f"{failed}{' or more' if failed == _MOST_COUNTED else ''}"
        remedy = "list them with `cotal-sync failed`, and retry or discard them"
        return Finding("warn", f"{location} has {count} failed message(s)", remedy)
    return Finding("ok", f"{location} has no failed messages")


def _turns(probe: Probe) -> Finding:
    if not probe.is_agent:
        return Finding("skip", "this credential asks no questions")
    report = probe.turns()
    stalls = report.stalls
    detail = queues.describe_turns(probe, report.counts)
    if not stalls:
        return Finding("ok", detail)
    details = [detail, *(stall.detail for stall in stalls[:_MOST_LISTED])]
    remedies = dict.fromkeys(stall.remedy for stall in stalls)
    remedy = "; ".join([*remedies, "`cotal-sync conversations` lists them"])
    return Finding("fail", "; ".join(details), remedy)


def _plane(plane: Plane, probe: Probe) -> Finding:
    subject = probe.space.liveness_subject(plane, probe.identity.id)
    if not (probe.may_publish(subject) and probe.may_subscribe(f"{subject}.reply.*")):
        if probe.is_agent:
            return Finding("warn", "the credential may not probe it", _MINT_AGAIN)
        return Finding("skip", "this credential does not probe")
    timeout = min(_PROBE_TIMEOUT, probe.config.settings.timeout)
    state = probe.endpoint.probe_liveness(plane, timeout).responder
    if state == "bound":
        return Finding("ok", "bound")
    if state == "unknown":
        return Finding("warn", "unknown: it may be up or down", "try again, and read its log")
    if plane == "manager":
        remedy = "start Cotal's manager if you spawn agents; messages flow without it"
        return Finding("warn", state, remedy)
    if probe.credential is None:
        return Finding("ok", f"{state}; an open mesh needs no delivery daemon")
    remedy = "start the delivery daemon" if state == "unbound" else "restart the delivery daemon"
    return Finding("fail", f"{state}, so no task is taken and no post is kept for members", remedy)
