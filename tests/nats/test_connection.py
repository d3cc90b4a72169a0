import asyncio
from time import monotonic

import pytest

from cotal_sync._nats import connection
from cotal_sync._nats.scope import poll
from cotal_sync.errors import CotalTimeoutError, NotConnectedError, PermissionDeniedError
from tests.support import MAX_WAIT
from tests.support.scripted import ScriptedSocket, on_a_loop


@on_a_loop
async def test_the_frames_of_one_burst_share_one_write():
    socket = ScriptedSocket()
    await socket.lines()
    socket.conn.publish("a", b"1")
    socket.conn.publish("b", b"22", "inbox")
    socket.conn.publish("c", b"3", headers=b"NATS/1.0\r\n\r\n")
    await asyncio.sleep(0)
    assert socket.writes == [
        b"PUB a 1\r\n1\r\nPUB b inbox 2\r\n22\r\nHPUB c 12 13\r\nNATS/1.0\r\n\r\n3\r\n"
    ]


@on_a_loop
async def test_each_request_gets_its_own_reply_refusal_or_timeout():
    socket = ScriptedSocket()
    [[_, _, sid]] = await socket.lines()
    refused, answered = (socket.conn.request("Mixed.Case", b"x", MAX_WAIT) for _ in range(2))
    ignored = socket.conn.request("other", b"x", 0.001)
    replies = [line[2] for line in await socket.lines() if line[0] == "PUB"]
    socket.refuse("Publish", "Mixed.Case")
    socket.send(replies[1], sid, "answer")
    assert (await answered).body == b"answer"
    with pytest.raises(PermissionDeniedError, match=r"publish to 'Mixed\.Case'"):
        await refused
    with pytest.raises(CotalTimeoutError, match="no answer on other"):
        await ignored
    socket.send(replies[2], sid, "late")
    assert (socket.reported, socket.conn.closed) == ([], None)

    socket.refuse("Publish", "unowned")
    assert [error.subject for error in socket.reported] == ["unowned"]


@on_a_loop
async def test_a_subscription_is_refused_at_once_or_later():
    socket, late = ScriptedSocket(), []
    refused, accepted = (
        asyncio.create_task(socket.conn.subscribe_confirmed(subject, print, late.append))
        for subject in ("no", "yes")
    )
    await socket.lines()
    socket.refuse("Subscription", "no")
    socket.feed(b"PONG\r\nPONG\r\n")
    with pytest.raises(PermissionDeniedError):
        await refused
    sid = await accepted
    socket.refuse("Subscription", "yes")
    assert [(error.operation, error.subject) for error in late] == [("subscribe", "yes")]
    assert (await socket.lines())[-1] == ["UNSUB", sid]


@on_a_loop
async def test_everything_ends_with_the_connection():
    socket, closes = ScriptedSocket(), []
    conn = socket.conn
    conn.on_close(lambda: closes.append(conn.closed))
    waiting = [conn.request("a"), conn.flush()]
    task = conn.scope.spawn(asyncio.sleep(3600))
    socket.feed(b"-ERR 'Stale Connection'\r\n")
    conn.close("a second reason")
    for future in [*waiting, conn.flush()]:
        with pytest.raises(NotConnectedError, match="Stale Connection"):
            await future
    with pytest.raises(NotConnectedError):
        conn.request("a")
    await socket.lines()
    conn.publish("after")
    assert await socket.lines() == []
    assert (socket.aborted, task.cancelled(), len(closes)) == (True, True, 1)


@on_a_loop
async def test_a_silent_broker_is_given_up_after_two_pings(monkeypatch):
    monkeypatch.setattr(connection, "_PING_INTERVAL", 0.002)
    socket = ScriptedSocket()
    assert await poll(lambda: socket.aborted, monotonic() + MAX_WAIT)
    assert (await socket.lines()).count(["PING"]) == 2
    assert socket.conn.closed == "it stopped answering pings"


@on_a_loop
async def test_a_reply_that_is_queued_behind_a_backlog_is_not_timed_out():
    socket = ScriptedSocket()
    [[_, _, sid]] = await socket.lines()
    answered, ignored = (socket.conn.request(subject, b"", 0.001) for subject in "ab")
    socket.send("snapshot", "99", "x" * 100_000)
    await asyncio.sleep(0.01)
    lines = await socket.lines()
    socket.send(next(line[2] for line in lines if line[:2] == ["PUB", "a"]), sid, "answer")
    socket.feed(b"PONG\r\n" * lines.count(["PING"]))
    assert (await answered).body == b"answer"
    with pytest.raises(CotalTimeoutError, match="no answer on b"):
        await ignored


@on_a_loop
async def test_a_request_times_out_on_a_link_that_only_brings_traffic_in(monkeypatch):
    monkeypatch.setattr(connection, "_BACKLOG_WAIT", 0.001)
    socket = ScriptedSocket()
    unanswered = socket.conn.request("a", b"", 0.001)
    socket.send("posts", "99", "x" * 100_000)
    assert await poll(unanswered.done, monotonic() + MAX_WAIT)
    assert isinstance(unanswered.exception(), CotalTimeoutError)
    assert socket.conn.closed is None
