"""What the broker holds, read with plain nats-py."""

import asyncio
import base64
import contextlib
import json
import time
from types import SimpleNamespace
from typing import NamedTuple

import nats.errors

from tests.faults import plan
from tests.faults.history import Heartbeat
from tests.faults.processes import RunAborted
from tests.support.cluster import ELECTION
from tests.support.wire import Wire

PRESENCE = "KV_cotal_presence_main"
BUCKETS = (PRESENCE, "KV_cotal_channels_main")

_PAGE = {"batch": 4000, "max_bytes": 16 * 1024 * 1024, "no_wait": True}
_STALL_TIMEOUT = 30
_SOON = 10
# Gone already, or there already: what the repeat of a request that had worked is told.
_DONE_BEFORE = (10014, 10037, 10058, 10059)


class StoredDm(NamedTuple):
    """One message of the DM stream."""

    seq: int
    #: A numbered message's number, or the message id of a reply or a notice.
    key: int | str
    acknowledged: bool


class StoredReply(NamedTuple):
    """A DM that replies to the question numbered ``answers``."""

    seq: int
    answers: int
    last: bool


class StreamContents(NamedTuple):
    """What the broker holds at the end of a run."""

    #: Every DM that was ever stored, since the DM stream keeps them.
    dms: list[StoredDm]
    replies: list[StoredReply]
    #: The numbers of the tasks that are still queued. The queue deletes acknowledged ones.
    queued_tasks: list[int]
    #: How many tasks the queue has ever stored.
    tasks_stored: int
    #: The same for posts, of which the broker keeps only the newest.
    posts_stored: int
    #: The watches and history reads that outlive their endpoints, and are not set to expire soon.
    leftover_consumers: list[str]


class Auditor:
    """The runner's own connection, which may do anything. It notes each heartbeat in a journal."""

    def __init__(self, mesh, journal):
        urls = getattr(mesh, "urls", mesh.url)
        creds = mesh.admin_creds if mesh.auth else None
        self._wire = Wire(SimpleNamespace(url=urls, auth=mesh.auth, admin_creds=creds))

        def note(message):
            row = json.loads(message.data)
            peer = row["card"]["id"]
            ahead = row["ts"] / 1000 - time.time()
            delay = plan.SKEW.get(peer.removeprefix("local."), 0) - ahead
            journal.note(Heartbeat(peer, row["status"], time.monotonic(), round(ahead), delay))

        self._wire.subscribe("$KV.cotal_presence_main.>", note)

    @property
    def connected(self):
        return self._wire.nc.is_connected

    def close(self):
        self._wire.close()

    def api(self, operation, body=None, timeout=1):
        """Make a JetStream request, again and again while the cluster has no leader for it."""
        deadline = time.monotonic() + ELECTION
        payload = json.dumps(body).encode() if body else b""
        answer = None
        while time.monotonic() < deadline:
            with contextlib.suppress(nats.errors.Error):
                request = self._wire.nc.request(f"$JS.API.{operation}", payload, timeout)
                answer = json.loads(self._wire.run(request).data)
                if "error" not in answer or answer["error"].get("err_code") in _DONE_BEFORE:
                    return answer
            time.sleep(0.1)
        raise RunAborted(f"{operation} did not work in {ELECTION} s: {answer}")

    def tell(self, operation):
        """Make a JetStream request without waiting for its answer."""
        self._wire.run(self._wire.nc.publish(f"$JS.API.{operation}", reply="_INBOX.unread"))

    def consumer_names(self, stream):
        return self.api(f"CONSUMER.NAMES.{stream}").get("consumers") or []

    def wait_until_drained(self, ack_wait, deadline):
        """Give up early if the backlog stands still, and leave the verdict to the checker."""
        backlog = None
        moved = time.monotonic()
        while backlog != 0 and time.monotonic() < min(deadline, moved + ack_wait + _STALL_TIMEOUT):
            # In the order in which messages move, so that none slips between two reads.
            consumers = [*self._durables("CHAT"), *self._durables("DLV"), *self._durables("TASK")]
            consumers += self._inboxes().values()
            left = sum(info["num_pending"] + info["num_ack_pending"] for info in consumers)
            if left != backlog:
                backlog = left
                moved = time.monotonic()
            time.sleep(0.2)

    def read(self):
        floors = {to: info["ack_floor"]["stream_seq"] for to, info in self._inboxes().items()}
        dms = []
        replies = []
        for seq, envelope in self._scan_dms():
            values = _values(envelope)
            key = next((data["number"] for data in values if "number" in data), envelope["id"])
            dms.append(StoredDm(seq, key, seq <= floors.get(envelope["to"], 0)))
            replies += [StoredReply(seq, v["answers"], v["last"]) for v in values if "answers" in v]
        return StreamContents(
            dms=dms,
            replies=replies,
            queued_tasks=list(self._queued_tasks()),
            tasks_stored=self._last_seq("TASK"),
            posts_stored=self._last_seq("CHAT"),
            leftover_consumers=self._leftover_consumers(),
        )

    def _last_seq(self, stream):
        return self.api(f"STREAM.INFO.{stream}_main")["state"]["last_seq"]

    def _durables(self, stream):
        names = self.consumer_names(f"{stream}_main")
        infos = (self.api(f"CONSUMER.INFO.{stream}_main.{name}") for name in names)
        return [info for info in infos if "durable_name" in info.get("config", ())]

    def _inboxes(self):
        return {
            plan.address(worker): info
            for info in self._durables("DM")
            for worker in plan.HANDLERS
            if info["name"].startswith(f"dm_local-{worker}-")
        }

    def _leftover_consumers(self):
        # A cluster with no leader when one expires looks again only after half a minute or more.
        return [
            f"{stream}.{info['name']}"
            for stream in (*BUCKETS, "CHAT_main")
            for info in self.api(f"CONSUMER.LIST.{stream}", timeout=10).get("consumers") or ()
            if not 0 < info["config"].get("inactive_threshold", 0) <= _SOON * 10**9
            if info["name"] != "fanout"  # The delivery daemon's, which is still running.
        ]

    def _scan_dms(self):
        config = {
            "name": "audit",
            "ack_policy": "none",
            "inactive_threshold": 600 * 10**9,
            "num_replicas": 1,
            "mem_storage": True,
        }
        request = {"stream_name": "DM_main", "config": config}
        left = self.api("CONSUMER.CREATE.DM_main.audit", request)["num_pending"]
        while left > 0:
            messages = self._wire.run(_pull_page(self._wire.nc))
            left -= len(messages)
            for message in messages:
                yield int(message.reply.split(".")[-4]), json.loads(message.data)

    def _queued_tasks(self):
        query = {"seq": 1, "next_by_subj": "cotal.main.svc.>"}
        while row := self.api("STREAM.MSG.GET.TASK_main", query).get("message"):
            query["seq"] = row["seq"] + 1
            yield _values(json.loads(base64.b64decode(row["data"])))[0]["number"]


def _values(envelope):
    """The value of each data part. One DM can hold several reports of progress."""
    return [part["data"] for part in envelope["parts"] if part["kind"] == "data"]


async def _pull_page(nc):
    messages = []
    ended = asyncio.Event()

    async def collect(message):
        # A status has no reply subject, and ends a page that is not full.
        if message.reply:
            messages.append(message)
        if not message.reply or len(messages) == _PAGE["batch"]:
            ended.set()

    inbox = nc.new_inbox()
    subscription = await nc.subscribe(inbox, cb=collect)
    await nc.publish("$JS.API.CONSUMER.MSG.NEXT.DM_main.audit", json.dumps(_PAGE).encode(), inbox)
    await ended.wait()
    await subscription.unsubscribe()
    return messages
