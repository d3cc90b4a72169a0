"""Scripted presence rows, and ways to see and disturb an endpoint's presence traffic."""

import json
import uuid

from tests.support import Seen, eventually
from tests.support.wire import presence_row

STREAM = "KV_cotal_presence_main"
ROWS = "$KV.cotal_presence_main."
CREATE = f"$JS.API.CONSUMER.CREATE.{STREAM}."
DIRECT_GET = f"$JS.API.DIRECT.GET.{STREAM}"

#: Options for an endpoint that only looks, and for one that writes only when it is told to.
ONLOOKER = {"register_presence": False, "consume": False}
NO_BEATS = {"heartbeat_interval": 3600, "presence_ttl": 7200}


def make_bucket(wire, operation="CREATE", **changes):
    """A presence bucket whose rows never expire, whatever TTL the endpoints judge them by."""
    config = {"name": STREAM, "subjects": [ROWS + ">"], "storage": "memory", "allow_direct": True}
    config |= {"max_msgs_per_subject": 1, "allow_rollup_hdrs": True}
    assert "error" not in wire.api(f"STREAM.{operation}.{STREAM}", config | changes)


def put_row(wire, key, name=None, **members):
    return wire.put("presence", key, presence_row(key, name, **members))


def put_delivered_row(wire, key, **members):
    """Write a row, and wait until the watches have it. The next could otherwise overwrite it."""
    seq = put_row(wire, key, **members)

    def reached():
        return [info["delivered"]["stream_seq"] for info in wire.consumers("KV_cotal_presence")]

    eventually(lambda: min(reached()) >= seq)


def beat_until(wire, key, check):
    """Write a peer's row again and again, as a running peer does, until ``check()`` holds."""
    return eventually(lambda: put_row(wire, key) and check())


def statuses(roster):
    return {row.card.name: row.status for row in roster}


def row_of(endpoint, name):
    return next((row for row in endpoint.roster() if row.card.name == name), None)


def transitions(events):
    return [(event.type, event.presence.card.name) for event in events]


def drain_events(wire, events):
    """The ``presence`` events of everything written so far, proved complete by a sentinel."""
    name = f"end_{uuid.uuid4().hex}"
    put_row(wire, f"local.{name}")
    eventually(lambda: ("join", name) in transitions(events))
    return [pair for pair in transitions(events) if not pair[1].startswith("end_")]


def written_rows(proxy):
    bodies = [frame.body.rpartition(b"\r\n\r\n")[2] for frame in proxy.published(ROWS)]
    return list(map(json.loads, bodies))


def delete_consumers(wire):
    for consumer in wire.consumers("KV_cotal_presence"):
        wire.api(f"CONSUMER.DELETE.{STREAM}.{consumer['name']}")


def is_entry(frame):
    return frame.subject.startswith(ROWS)


class HeldReplies:
    """Keeps back the replies to the next ``count`` requests whose subjects start with a prefix.

    The first ``skip`` of those requests are answered as usual.
    """

    def __init__(self, proxy, wire, prefix, count=1, skip=0):
        self._wire = wire
        self._prefix = prefix
        self._count = count
        self._skip = skip
        self._inboxes = []
        self.replies = Seen()
        proxy.to_broker = self._note_request
        proxy.to_client = self._hold_reply

    def _note_request(self, frame):
        if self._count and frame.op == "PUB" and frame.subject.startswith(self._prefix):
            self._skip -= 1
            if self._skip < 0:
                self._count -= 1
                self._inboxes.append(frame.line.decode().split()[2])
        return True

    def _hold_reply(self, frame):
        if held := frame.subject in self._inboxes:
            self.replies(frame)
        return not held

    def release(self, body=None):
        """Send the first reply on after all, or ``body`` in its place."""
        reply = self.replies.wait()[0]
        self._inboxes.remove(reply.subject)
        self._wire.publish(reply.subject, reply.body if body is None else body)
