"""The stand-in daemon, seen through plain nats-py. The shapes are those of upstream's source."""

import re

import pytest

from tests.support import eventually, numbers
from tests.support.channels import ask_daemon, control, flood, wait_for_copies
from tests.support.wire import envelope, validate

pytestmark = pytest.mark.mesh(auth=True)

A, B = {"id": "local.a", "name": "a"}, {"id": "local.b", "name": "b"}


def copied(wire):
    return [frame["msg"]["parts"][0]["text"] for _, _, frame in wire.stored("DLV")]


def test_it_holds_the_lease_and_answers_probes_and_bad_requests(mesh, wire):
    lease = wire.get("delivery", "lease.0")
    assert (lease["holder"], lease["ready"], type(lease["since"])) == ("local.delivery", True, int)
    probe = ask_daemon(wire, "cotal.main.live.delivery.local.a", b"")
    assert probe == {"plane": "delivery", "responder": "bound", "instance": probe["instance"]}
    subject = "cotal.main.ctl.delivery.local.a"
    astray = wire.subscribe("elsewhere")
    wire.publish(subject, {"op": "anycastTakes", "from": A}, reply="elsewhere")
    assert control(wire, "local.a", "anycastTakes") == {"ok": True, "data": {"takes": True}}
    assert not astray
    assert "not supported on the delivery control service" in control(wire, "local.a", "x")["error"]
    for body in (
        b"\xff",
        [],
        {"op": "anycastTakes", "from": B},
        {"op": "anycastStatus", "from": A},
    ):
        assert ask_daemon(wire, subject, body)["ok"] is False


def test_takes_status_and_cancel(mesh, wire):
    epoch = wire.api("STREAM.INFO.TASK_main")["created"]
    for seq in (1, 2):
        wire.store("cotal.main.svc.r.local.raw", envelope(id=f"task{seq}", toService="r"))

    def take(holder=A, role="r", **changes):
        body = {"from": holder, "seq": 1, "id": "task1", "count": 1, "epoch": epoch} | changes
        reply = ask_daemon(wire, f"cotal.main.take.{role}.{holder['id']}", body)
        return reply.get("code", reply)

    def ask(op, seq, caller="local.raw", **args):
        return control(wire, caller, op, seq=seq, **args)["data"]

    for wrong in (
        {"epoch": "x"},
        {"id": "x"},
        {"role": "x"},
        {"count": 0},
        {"seq": "1"},
        {"from": B},
    ):
        assert take(**wrong) == "mismatch"
    assert take(seq=9) == "gone"
    assert ask("anycastStatus", 1) == {"state": "waiting", "seq": 1, "role": "r"}
    assert take() == take() == {"ok": True}
    assert take(B) == "taken"
    assert take(count=2) == take(B, count=3) == {"ok": True}
    assert take(count=2) == "taken"
    status = ask("anycastCancel", 1)
    assert status == {
        "state": "taken",
        "seq": 1,
        "role": "r",
        "taker": B,
        "previous": A,
        "at": status["at"],
    }
    unknown = {"state": "unknown", "seq": 2}
    assert ask("anycastCancel", 2, "local.a") == ask("anycastCancel", 2, id="x") == unknown
    assert ask("anycastCancel", 2) == {
        "state": "cancelled",
        "seq": 2,
        "role": "r",
        "removal": "deleted",
    }
    assert take(seq=2, id="task2") == "cancelled"

    eventually(lambda: wire.state("DM")["messages"] == 2)
    notices, key = wire.stored("DM"), re.sub(r"[\W_]", "", epoch)
    assert [notice["id"] for _, _, notice in notices] == [f"anycast.{key}.1.{n}" for n in (1, 3)]
    for subject, headers, notice in notices:
        validate(notice)
        assert subject == "cotal.main.inst.local.raw.local.delivery"
        assert f"Nats-Msg-Id: {notice['id']}\r\n".encode() in headers


def test_a_member_gets_a_frame_for_each_post_of_others_within_its_membership(mesh, wire):
    member = mesh.mint(read=["team.>"])
    uid = member.lifecycle_uid

    def join(channel, caller=member.id):
        return control(wire, caller, "durableJoin", channel=channel)

    def leave(channel, generation):
        arguments = {"channel": channel, "generation": generation, "lifecycleUid": uid}
        return control(wire, member.id, "durableLeave", **arguments)

    assert not any(join(channel)["ok"] for channel in ("other", "team.*", ">", ""))
    assert not join("team.a", "local.unknown")["ok"]
    mesh.set_channel("team.live", delivery_class="live")
    wire.post("team.a", "before")
    assert (
        join("team.a") == join("team.a") == {"ok": True, "data": {"durable": True, "generation": 1}}
    )
    join("team.>")
    post = wire.post("team.a", "inside", to="local.x")
    wire.post("team.a", "own", sender=member.id)
    wire.store("cotal.main.chat.local.raw.team.a", envelope("forged", "local.boss"))
    wire.store("cotal.main.chat.local.raw.team.a", b"junk")
    wire.post("team.a", "no owner", sender="UAQGWOEV.team")
    wire.store("cotal.main.chat.local.raw.team.a", envelope("redirected"), {"Nats-Sequence": "1"})
    wire.post("team.live", "live class")
    wire.post("team.b", "odd id", id="a\r\nb")
    assert not leave("team.>", 2)["ok"]
    assert leave("team.>", 1) == {"ok": True, "data": {"channel": "team.>"}}
    assert leave("team.z", 1)["data"] == {"channel": "team.z", "alreadyLeft": True}
    wire.post("team.b", "after")
    wire.post("team.a", "end")
    wait_for_copies(wire, 3)
    assert copied(wire) == ["inside", "odd id", "end"]
    assert join("team.>")["data"]["generation"] == 2

    subject, headers, frame = wire.stored("DLV")[0]
    del post["to"]
    assert subject == f"cotal.main.dlv.{member.id}.{uid}"
    assert frame == {"version": 1, "channel": "team.a", "msg": post}
    assert set(headers.decode().split("\r\n")[1:-2]) == {
        "Cotal-Delivery-Frame: 1",
        "Cotal-Delivery-Limit: 1000",
        f"Nats-Msg-Id: {post['id']}:{member.id}:{uid}",
    }
    listed = control(wire, member.id, "listMemberships", lifecycleUid="z" * 26, channel="team.a")
    row = {"channel": "team.a", "generation": 1, "activated": True, "lifecycleUid": uid}
    assert listed["data"] == {"memberships": [row]}


def test_a_narrowed_acl_or_an_oversized_frame_stops_only_that_copy(mesh, wire):
    member = mesh.mint(read=["a", "b"])
    for channel in "ab":
        control(wire, member.id, "durableJoin", channel=channel)
    wire.put("acl", f"{member.id}.{member.lifecycle_uid}", {"allowSubscribe": ["b"]})
    wire.post("a", "revoked")
    wire.post("b", "x" * (2**20 - 250))
    wire.post("b", "allowed")
    wait_for_copies(wire, 1)
    assert copied(wire) == ["allowed"]


def test_no_post_is_lost_or_copied_twice_across_restarts(mesh, make_wire):
    wire, member = make_wire(mesh), mesh.mint(read=["a"])
    control(wire, member.id, "durableJoin", channel="a")
    flood(wire, "a", numbers(100))
    mesh.stop_daemon()
    flood(wire, "a", numbers(100, 100))
    mesh.start_daemon()
    flood(wire, "a", numbers(100, 200))
    mesh.restart()
    wire = make_wire(mesh)
    wire.post("a", "300")
    wait_for_copies(wire, 301)
    assert copied(wire) == numbers(301)
