import json
import re
import uuid

import pytest

import cotal_sync
from cotal_sync import ArtifactPart, DataPart, ExtensionPart, TextPart
from tests.support import MAX_WAIT, Seen, listen, on_both_meshes
from tests.support.wire import now_ms, validate

ARTIFACT = ArtifactPart.of(b"abc", "a.txt", "text/plain")
ABC_DIGEST = "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"


@on_both_meshes
def test_each_kind_of_send_is_one_publish_of_exactly_these_bytes(mesh, proxy, wire):
    bob = mesh.connect("Bob")
    alice = mesh.connect("alice", role="planner", servers=proxy.url)
    before = now_ms()
    receipts = [
        alice.multicast("team.web", "é\n", mentions=[" @Bob ", "bob", ""]),
        alice.unicast(bob.id, "by id", reply_to="r", context_id="c"),
        alice.unicast(" BOB ", data={"n": [1, None]}),
        alice.anycast("reviewer", ""),
    ]
    subjects = [
        f"chat.{alice.id}.team.web",
        f"inst.{bob.id}.{alice.id}",
        f"inst.{bob.id}.{alice.id}",
        f"svc.reviewer.{alice.id}",
    ]
    tails = [
        '[{"kind":"text","text":"é\\n"}],"mentions":["bob"],"channel":"team.web"}',
        f'[{{"kind":"text","text":"by id"}}],"replyTo":"r","contextId":"c","to":"{bob.id}"}}',
        f'[{{"kind":"data","data":{{"n":[1,null]}}}}],"to":"{bob.id}"}}',
        '[{"kind":"text","text":""}],"toService":"reviewer"}',
    ]
    frames = [f for f in proxy.published() if re.match(r"cotal\.main\.(chat|inst|svc)", f.subject)]
    for receipt, frame, subject, tail in zip(receipts, frames, subjects, tails, strict=True):
        sent = json.loads(frame.body.partition(b"\r\n\r\n")[2])
        validate(sent)
        assert frame.subject == f"cotal.main.{subject}"
        assert frame.body.decode() == (
            f"NATS/1.0\r\nNats-Msg-Id: {receipt.id}\r\n\r\n"
            f'{{"id":"{receipt.id}","ts":{sent["ts"]},"space":"main",'
            f'"from":{{"id":"{alice.id}","name":"alice","role":"planner"}},"parts":{tail}'
        )
        assert before <= sent["ts"] <= now_ms()
        assert (str(uuid.UUID(receipt.id)), uuid.UUID(receipt.id).version) == (receipt.id, 4)
        assert (receipt.duplicate, receipt.message.id) == (False, receipt.id)
    assert [receipt.seq for receipt in receipts] == [1, 1, 2, 1]
    assert [wire.state(stream)["messages"] for stream in ("CHAT", "DM", "TASK")] == [1, 2, 1]


@on_both_meshes
def test_every_part_kind_arrives_on_every_path_and_replies_are_valid(mesh, wire):
    got = Seen()
    bob = mesh.connect("bob", role="reviewer")
    bob.on_dm(got), bob.on_task(got), bob.on_channel("general", got)
    alice = mesh.connect("alice")
    traffic = [wire.subscribe(f"cotal.main.{plane}.>") for plane in ("chat", "inst", "svc")]
    extension = ExtensionPart("com.example.chart", {"points": [1.5]})
    parts = [ARTIFACT, extension, {"kind": "text", "text": "two"}, DataPart(None)]
    content = {"data": {"k": False}, "parts": parts, "context_id": "thread"}
    receipts = {
        "channel": alice.multicast("general", "one", mentions=["bob"], **content),
        "dm": alice.unicast("bob", "one", **content),
        "anycast": alice.anycast("reviewer", "one", **content),
    }
    for delivery in got.wait(3):
        is_post = delivery.kind == "channel"
        assert delivery.message == receipts[delivery.kind].message
        assert delivery.message.parts == (
            *(TextPart("one"), DataPart({"k": False}), ARTIFACT, extension),
            *(TextPart("two"), DataPart(None)),
        )
        assert (delivery.text, delivery.data) == ("one\ntwo", {"k": False})
        assert delivery.sender == cotal_sync.Sender(alice.id, "alice", None)
        assert (delivery.channel, delivery.mentions_me) == ("general" if is_post else None, is_post)
        assert (delivery.historical, delivery.delivery_count) == (False, 1)
        reply = delivery.reply("ok").message
        assert (reply.reply_to, reply.context_id) == (delivery.id, "thread")
        assert (reply.channel, reply.to) == (("general", None) if is_post else (None, alice.id))
    for seen, count in zip(traffic, (2, 3, 1), strict=True):
        for message in seen.wait(count):
            validate(json.loads(message.data))
    assert json.loads(traffic[2][0].data)["parts"][2:4] == [
        {"kind": "artifact", "name": "a.txt", "mediaType": "text/plain"}
        | {"digest": ABC_DIGEST, "size": 3},
        {"kind": "com.example.chart", "points": [1.5]},
    ]


@on_both_meshes
def test_bad_arguments_raise_at_the_call_and_send_nothing(mesh, proxy):
    alice = mesh.connect("alice", servers=proxy.url)
    loop = []
    loop.append(loop)
    for api in (alice, alice.futures):
        for call, args, options, error, words in [
            (api.multicast, ["a b", "x"], {}, ValueError, "channel"),
            (api.multicast, ["team.*", "x"], {}, ValueError, "channel"),
            (api.multicast, ["c" * 5000, "x"], {}, ValueError, "channel"),
            (api.multicast, ["general", "x"], {"mentions": "bob"}, TypeError, "mentions"),
            (api.anycast, ["a.b", "x"], {}, ValueError, "role"),
            (api.anycast, ["r" * 5000, "x"], {}, ValueError, "role"),
            (api.ask_role, ["r\r\nPING", "x"], {}, ValueError, "role"),
            (api.unicast, [None, "x"], {}, TypeError, "to"),
            (api.unicast, ["", "x"], {}, ValueError, "to"),
            (api.unicast, ["local." + "a" * 5000, "x"], {}, ValueError, "to"),
            (api.unicast, ["local.b"], {}, ValueError, "empty"),
            (api.unicast, ["local.b", b"x"], {}, TypeError, "text"),
            (api.unicast, ["local.b"], {"data": {"a": [b""]}}, TypeError, r"data\['a'\]\[0\]"),
            (api.ask, ["local.b"], {"data": [float("nan")]}, ValueError, r"data\[0\]"),
            (api.unicast, ["local.b"], {"data": loop}, ValueError, "itself"),
            (api.unicast, ["local.b"], {"parts": [{"kind": "x"}]}, ValueError, r"parts\[0\]"),
            (api.unicast, ["local.b", "x"], {"reply_to": 7}, TypeError, "reply_to"),
            (api.unicast, ["local.b", "x"], {"timeout": -1}, ValueError, "timeout"),
            (api.ask, ["local.b", "x"], {"timeout": "3"}, TypeError, "timeout"),
        ]:
            with pytest.raises(error, match=words):
                call(*args, **options)
    alice.unicast("local.b", "good")
    assert (len(proxy.published("cotal.main.")), proxy.connections) == (1, 1)


@on_both_meshes
@pytest.mark.usefixtures("quick_misses")
def test_a_name_must_mean_exactly_one_other_peer(mesh, wire):
    twins = [mesh.connect("twin"), mesh.connect("Twin")]
    alice = mesh.connect("alice")
    with pytest.raises(cotal_sync.AmbiguousPeerError) as ambiguous:
        alice.unicast("twin", "x")
    assert {row.card.id for row in ambiguous.value.candidates} == {twin.id for twin in twins}
    for name in ("nobody", "twi", "alice"):
        with pytest.raises(cotal_sync.UnknownPeerError, match=name):
            alice.ask(name, "x")
    with pytest.raises(cotal_sync.UnknownPeerError, match="nobody"):
        alice.multicast("general", "x", mentions=["twin", "nobody"])
    assert wire.state("DM")["messages"] == wire.state("CHAT")["messages"] == 0
    assert alice.health()["open_asks"] == 0

    twins[0].stop()
    assert alice.unicast("twin", "x").message.to == twins[1].id


@on_both_meshes
@pytest.mark.mesh(config={"max_payload": 4096})
def test_the_size_limit_counts_headers_to_the_byte(mesh, proxy, wire):
    alice = mesh.connect("alice", servers=proxy.url)
    changes = listen(alice, "connection")
    alice.unicast("local.b", "")
    room = 4096 - len(proxy.published("cotal.main.inst")[0].body)
    fits = "é" * 100 + "x" * (room - 200)
    alice.unicast("local.b", fits)
    with pytest.raises(cotal_sync.MessageTooLargeError, match="4097 bytes") as refused:
        alice.unicast("local.b", fits + "x")
    assert (refused.value.size, refused.value.limit) == (4097, 4096)
    for text in (fits + "x", "x" * 10_000):
        with pytest.raises(cotal_sync.MessageTooLargeError):
            alice.futures.unicast("local.b", text).result(MAX_WAIT)
        with pytest.raises(cotal_sync.MessageTooLargeError):
            alice.ask("local.b", text)
    assert alice.unicast("local.b", "still up").seq == 3
    assert len(proxy.published("cotal.main.inst")[1].body) == 4096
    assert (proxy.connections, [c for c in changes if not c.connected]) == (1, [])
