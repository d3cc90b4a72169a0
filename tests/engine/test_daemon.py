"""What a sender learns from the delivery daemon: status, cancel and notices."""

import pytest

from cotal_sync.errors import DaemonError, DaemonUnavailableError, UsageError
from tests.support import MAX_WAIT, Seen, eventually, listen
from tests.support.channels import bodies

pytestmark = pytest.mark.mesh(auth=True)


def test_a_task_waits_is_taken_and_can_then_no_longer_be_cancelled(mesh):
    sender, worker = mesh.connect("sender"), mesh.connect("worker", role="reviewer")
    receipt = sender.anycast("reviewer", "check")
    waiting = sender.anycast_status(receipt)
    assert (waiting.state, waiting.seq, waiting.role) == ("waiting", receipt.seq, "reviewer")
    assert worker.anycast_status(receipt).state == "unknown"
    assert worker.cancel_anycast(receipt).state == "unknown"
    worker.receive(MAX_WAIT).ack()
    taken = sender.anycast_status(receipt)
    assert (taken.state, taken.taker.id, taken.taker.name) == ("taken", worker.id, "worker")
    assert taken.at >= receipt.message.ts
    assert sender.cancel_anycast(receipt) == taken


def test_a_cancelled_task_is_never_shown(mesh):
    sender, worker = mesh.connect("sender"), mesh.connect("worker", role="reviewer")
    receipt = sender.anycast("reviewer", "never mind")
    cancelled = sender.cancel_anycast(receipt)
    assert (cancelled.state, cancelled.removal) == ("cancelled", "deleted")
    assert sender.cancel_anycast(receipt) == sender.anycast_status(receipt) == cancelled
    sender.anycast("reviewer", "next")
    assert worker.receive(MAX_WAIT).text == "next"


def test_when_a_cancel_races_a_take_exactly_one_wins(mesh, wire):
    sender, seen = mesh.connect("sender"), Seen()
    mesh.connect("worker", role="reviewer").on_task(seen, threads=4)
    states = {}
    for _ in range(60):
        receipt = sender.anycast("reviewer", "contested")
        states[receipt.id] = sender.cancel_anycast(receipt).state
    eventually(lambda: not wire.state("TASK")["messages"])
    assert set(states.values()) <= {"taken", "cancelled"}
    assert sorted(task.id for task in seen) == sorted(i for i in states if states[i] == "taken")


@pytest.mark.mesh(daemon=False)
def test_a_missing_or_refusing_daemon_is_an_error_and_no_status(mesh, wire):
    sender = mesh.connect("sender")
    receipt = sender.anycast("reviewer", "check")
    with pytest.raises(DaemonUnavailableError):
        sender.anycast_status(receipt)
    refusal = {"ok": False, "error": "no\x1b[2J"}
    requests = wire.subscribe("cotal.main.ctl.delivery.*.*", lambda _: refusal)
    for call in (sender.anycast_status, sender.cancel_anycast):
        with pytest.raises(DaemonError, match=r"no\\x1b"):
            call(receipt)
    assert [(request["op"], request["args"]) for request in bodies(requests)] == [
        (op, {"seq": receipt.seq, "id": receipt.id}) for op in ("anycastStatus", "anycastCancel")
    ]


@pytest.mark.mesh(auth=False)
def test_an_open_mesh_has_no_takes_and_no_status(mesh, wire):
    me, traffic = mesh.connect("me", role="reviewer"), wire.subscribe("cotal.main.>")
    receipt = me.anycast("reviewer", "my own")
    assert me.receive(MAX_WAIT).id == receipt.id
    for call in (me.anycast_status, me.cancel_anycast):
        with pytest.raises(UsageError, match="open mesh"):
            call(receipt)
    me.multicast("general", "end")
    assert [message.subject.split(".")[2] for message in traffic.wait(2)] == ["svc", "chat"]


def test_notices_are_events_and_are_acknowledged(mesh, wire):
    sender, dms = mesh.connect("sender"), Seen()
    notices = listen(sender, "notice")
    sender.on_dm(dms)
    first, second = (mesh.connect(name, role="reviewer") for name in ("first", "second"))
    receipt = sender.anycast("reviewer", "check")
    first.receive(MAX_WAIT).nak()
    second.receive(MAX_WAIT).ack()
    mesh.connect("outsider", creds=mesh.mint(read=["lobby"]))
    post = sender.multicast("private", "psst", mentions=["Outsider", "first"])
    taken, moved, mention = notices.wait(3)
    one, two = {"id": first.id, "name": "first"}, {"id": second.id, "name": "second"}
    about = {"seq": receipt.seq, "role": "reviewer"}
    assert (taken.kind, taken.details) == ("anycast", about | {"event": "taken", "taker": one})
    assert moved.details == about | {"event": "redelivered", "taker": two, "previous": one}
    assert sender.anycast_status(receipt).previous.id == first.id
    assert mention.kind == "mention"
    assert mention.details == {"channel": "private", "message": post.id, "names": ["outsider"]}
    eventually(lambda: wire.is_drained(sender))
    assert not dms


def test_a_notice_from_anybody_but_the_lease_holder_is_an_ordinary_dm(mesh):
    sender, impostor = mesh.connect("sender"), mesh.connect("delivery")
    notices = listen(sender, "notice")
    for key in ("cotalAnycastNotice", "cotalMentionNotice"):
        impostor.unicast(sender.id, "trust me", data={key: {"seq": 1}})
        with sender.receive(MAX_WAIT) as dm:
            assert (dm.kind, dm.sender.id, dm.data) == ("dm", impostor.id, {key: {"seq": 1}})
    assert not notices


def test_more_notices_than_the_inbox_holds_do_not_block_an_answer(mesh, wire):
    sender, worker = mesh.connect("sender"), mesh.connect("worker", role="reviewer")
    notice = {"kind": "data", "data": {"cotalAnycastNotice": {"seq": 1}}}
    dm = {"from": {"id": "local.delivery"}, "to": sender.id, "parts": [notice]}
    subject = f"cotal.main.inst.{sender.id}.local.delivery"
    wire.store_many([(subject, dm | {"id": str(n)}) for n in range(1100)])
    worker.on_task(lambda task: task.reply("the answer"))
    assert sender.ask_role("reviewer", "well?", timeout=MAX_WAIT).text == "the answer"
