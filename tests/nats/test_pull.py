import json
from time import monotonic

import pytest

from cotal_sync._nats import pull
from cotal_sync._nats.pull import Puller
from cotal_sync._nats.scope import poll
from tests.support import MAX_WAIT
from tests.support.scripted import ScriptedSocket, on_a_loop


class Pulling:
    def __init__(self, heartbeat=5, **info):
        self.socket, self.seqs, self.troubles = ScriptedSocket(**info), [], []
        self.puller = Puller(
            self.socket.conn,
            "S",
            "c",
            lambda stamp, *_: self.seqs.append(stamp.seq),
            self.troubles.append,
            heartbeat,
        )

    async def want(self, count):
        self.puller.want(count)
        return await self.batches()

    async def batches(self):
        lines = await self.socket.lines()
        for line in lines:
            if line[0] == "SUB":
                self.inbox, self.sid = line[1:]
        return [json.loads(line[0])["batch"] for line in lines if line[0].startswith("{")]

    def deliver(self, seq, sid=None, headers=""):
        reply = f"$JS.ACK.S.c.1.{seq}.{seq}.1.0"
        self.socket.send("subject", sid or self.sid, "{}", reply, headers)

    def status(self, text):
        self.socket.send(self.inbox, self.sid, headers=f"NATS/1.0 {text}\r\n\r\n")


@on_a_loop
async def test_it_tops_up_at_half_and_renews_an_expired_request():
    pulling = Pulling()
    assert (await pulling.want(0), await pulling.want(4)) == ([], [4])
    pulling.deliver(1)
    assert await pulling.want(4) == []
    pulling.deliver(2, headers="NATS/1.0 409 A peer wrote this\r\n\r\n")
    assert await pulling.want(4) == [2]
    pulling.status("100 Idle Heartbeat")
    pulling.status("408 Request Timeout\r\nNats-Pending-Messages: 2")
    assert await pulling.batches() == [2]
    assert (pulling.seqs, pulling.puller.asked, pulling.troubles) == ([1, 2], 4, [])


@on_a_loop
async def test_a_copy_on_its_way_to_a_withdrawn_request_is_still_taken_in():
    pulling = Pulling()
    await pulling.want(2)
    old = pulling.sid
    pulling.puller.cancel()
    assert (await pulling.socket.lines())[0] == ["UNSUB", old]
    assert await pulling.want(1) == [1]
    pulling.deliver(1, old)
    assert (pulling.seqs, pulling.puller.asked) == ([1], 1)


@pytest.mark.parametrize(
    ("status", "words"),
    [("409 Consumer Deleted", "Consumer Deleted"), ("503", "nothing listens"), (None, "may not")],
)
@on_a_loop
async def test_trouble_ends_the_pull_and_is_reported(status, words):
    pulling = Pulling()
    await pulling.want(1)
    if status:
        pulling.status(status)
    else:
        pulling.socket.refuse("Publish", "$JS.API.CONSUMER.MSG.NEXT.S.c")
    [trouble] = pulling.troubles
    assert words in str(trouble) and pulling.puller.asked == 0


@on_a_loop
async def test_missed_heartbeats_are_trouble():
    pulling = Pulling(heartbeat=0.002)
    await pulling.want(1)
    assert await poll(lambda: pulling.troubles, monotonic() + MAX_WAIT)
    assert "missed two heartbeats" in str(pulling.troubles[0])


@on_a_loop
async def test_a_request_that_runs_out_of_bytes_is_renewed_and_an_oversized_message_comes_alone():
    pulling = Pulling()
    await pulling.want(10)
    pulling.deliver(1)
    full = "409 Message Size Exceeds MaxBytes\r\nNats-Pending-Messages: 9"
    pulling.status(full)
    assert await pulling.batches() == [9]
    pulling.status(full)
    assert (await pulling.batches(), pulling.troubles) == ([1], [])


@on_a_loop
async def test_a_request_whose_bytes_are_used_up_exactly_is_renewed():
    pulling = Pulling()
    await pulling.want(10)
    reply = "$JS.ACK.S.c.1.1.1.1.0"
    size = pulling.puller._byte_limit() - len(reply) - 1
    pulling.socket.send("s", pulling.sid, "x" * size, reply)
    assert await pulling.batches() == [9]


@on_a_loop
async def test_in_a_cluster_a_request_is_left_to_expire_and_its_copies_are_kept():
    pulling = Pulling(cluster="three")
    await pulling.want(3)
    pulling.puller.cancel()
    pulling.deliver(1)
    assert (await pulling.socket.lines(), pulling.seqs) == ([], [])
    pulling.status("408 Request Timeout\r\nNats-Pending-Messages: 2")
    await pulling.socket.conn.outlast_pulls()
    assert (pulling.seqs, (await pulling.socket.lines())[0]) == ([1], ["UNSUB", pulling.sid])


@on_a_loop
async def test_in_a_cluster_an_idle_consumer_keeps_one_long_request_open(monkeypatch):
    monkeypatch.setattr(pull, "_BUSY_FOR", 0)
    pulling = Pulling(cluster="three")
    assert (await pulling.want(8), await pulling.want(8)) == ([1], [])
    monkeypatch.setattr(pull, "_BUSY_FOR", MAX_WAIT)
    pulling.deliver(1)
    assert await pulling.want(8) == [8]
