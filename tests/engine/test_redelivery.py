"""The checks and the dedupe on each path that a message can arrive by."""

import json

import pytest

from tests.support import MAX_WAIT, Seen, eventually, listen, on_both_meshes
from tests.support.messaging import Gate, verdicts
from tests.support.wire import envelope


def body(**members):
    return json.dumps(envelope("bad", **members)).encode()


BAD_BODIES = [
    (b"", "malformed-json"),
    (b"{not JSON", "malformed-json"),
    (b"[]", "malformed-json"),
    (body().replace(b"bad", b"\xff"), "malformed-json"),
    (body().decode().encode("utf-16"), "malformed-json"),
    (body(ts=float("nan")), "malformed-json"),
    (body(id=7), "malformed-json"),
    (body()[:-1] + b',"deep":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "malformed-json"),
    (body(sender="local.victim"), "sender-mismatch"),
    (body(**{"from": None}), "sender-mismatch"),
]
BAD_SENDERS = [b"local.r\xff\xfew", b"local.r\x0caw", b"local.r\x0baw", b"not-an-owner.raw"]


def subject_for(kind, target, sender=b"local.raw"):
    template = {"channel": b"chat.%(by)s.general", "dm": b"inst.%(to)s.%(by)s"}
    route = template.get(kind, b"svc.r.%(by)s") % {b"by": sender, b"to": target.id.encode()}
    return b"cotal.main." + route


@pytest.fixture
def publish_raw(wire):
    """Write a frame that nats-py would refuse to."""

    def publish(subject, payload, headers=b"NATS/1.0\r\n\r\n"):
        sizes = len(headers), len(headers) + len(payload)
        frame = b"HPUB %s %d %d\r\n%s%s\r\n" % (subject, *sizes, headers, payload)
        wire.run(wire.nc._send_command(frame))
        wire.flush()

    return publish


@on_both_meshes
def test_bad_messages_reach_no_handler_and_stop_no_good_one(mesh, proxy, wire, publish_raw):
    mesh.set_channel("general", delivery_class="live")
    bob = mesh.connect("bob", role="r", servers=proxy.url)
    errors, got = listen(bob, "error"), Seen()
    bob.on_dm(got), bob.on_task(got), bob.on_channel("general", got)
    reasons = []
    for count, kind in enumerate(("dm", "anycast", "channel"), 1):
        subject = subject_for(kind, bob)
        for payload, reason in BAD_BODIES:
            publish_raw(subject, payload)
            reasons.append(reason)
        for sender in BAD_SENDERS:
            publish_raw(subject_for(kind, bob, sender), body(sender=sender.decode("latin-1")))
            reasons.append("malformed-subject")
        publish_raw(subject, body(), b"NATS/1.0\r\nnats-SEQUENCE: 1\r\n\r\n")
        reasons.append("redirected")
        # A status line on a peer's message is not the broker's word.
        publish_raw(subject, json.dumps(envelope(kind)).encode(), b"NATS/1.0 409 \xff\r\n\r\n")
        got.wait(count)

    assert got.texts == ["dm", "anycast", "channel"]
    assert [error.reason for error in errors.wait(len(reasons))] == reasons
    assert all(str(error).isprintable() for error in errors)
    expected = [b"+TERM"] * (len(reasons) // 3) + [b"+ACK"]
    eventually(lambda: verdicts(proxy, "DM") == verdicts(proxy, "TASK") == expected)
    assert proxy.connections == 1


@on_both_meshes
def test_odd_but_honest_dms_are_delivered_as_their_subject_says(mesh, wire):
    bob = mesh.connect("bob")
    for members in [
        {},
        {"parts": "text", "ts": "now", "mentions": 3, "contextId": {}, "replyTo": []},
        {"parts": [None, {"kind": "text"}], "contextId": "\ud800", "future": 1},
        {"channel": "general", "toService": "r", "to": "local.other"},
    ]:
        sent = {"id": f"id{len(str(members))}", "from": {"id": "local.raw", "name": 1}} | members
        wire.store(subject_for("dm", bob).decode(), sent)
        with bob.receive(MAX_WAIT) as dm:
            assert (dm.id, dm.kind, dm.text, dm.data) == (sent["id"], "dm", "", None)
            assert (dm.channel, dm.message.to, dm.message.to_service) == (None, bob.id, None)
            assert (dm.sender.name, dm.mentions_me) == ("", False)
            assert dm.reply("ok").message.to == "local.raw"


@on_both_meshes
def test_a_dm_stored_twice_is_handled_once_but_ids_do_not_cross_senders(mesh, wire):
    bob, gate = mesh.connect("bob"), Gate()
    bob.on_dm(gate, threads=2)
    wire.dm(bob.id, "first", id="same")
    gate.wait()
    wire.dm(bob.id, "while it runs", id="same")
    eventually(lambda: wire.inbox(bob)["num_pending"] == 0)
    gate.open()
    eventually(lambda: wire.is_drained(bob))
    wire.dm(bob.id, "afterwards", id="same")
    wire.dm(bob.id, "another sender", sender="local.other", id="same")
    wire.dm(bob.id, "no id", id=""), wire.dm(bob.id, "no id", id="")
    eventually(lambda: wire.is_drained(bob))
    assert sorted(gate.texts) == ["another sender", "first", "no id", "no id"]
