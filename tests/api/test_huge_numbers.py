"""A peer's number that is too large for a double, which is read as an infinity, stops nothing."""

import json
import math

from tests.support import MAX_WAIT
from tests.support.wire import envelope, presence_row

PARTS = [{"kind": "data", "data": math.inf}]


def encode(value):
    return json.dumps(value).replace("Infinity", "1e999").encode()


def test_a_turn_keeps_it_in_a_reply(mesh, wire):
    asker = mesh.connect("asker")
    turn = asker.conversation("local.raw").send("How many?")
    reply = envelope(to=asker.id, replyTo=turn.id, parts=PARTS)
    wire.store(f"cotal.main.inst.{asker.id}.local.raw", encode(reply))
    assert turn.result(MAX_WAIT).data == math.inf


def test_unread_dms_that_hold_it_move_to_the_store(mesh, wire):
    mesh.peer("bob", "hello")
    asker = mesh.connect("asker")
    subject = f"cotal.main.inst.{asker.id}.local.raw"
    wire.store_many([(subject, encode(envelope(to=asker.id, parts=PARTS))) for _ in range(1100)])
    assert asker.ask("bob", "hi", timeout=MAX_WAIT).text == "hello"


def test_an_offline_row_that_holds_it_is_listed(mesh, wire):
    mesh.connect("bob")
    wire.put("presence", "local.raw", encode(presence_row(status="offline", extra=math.inf)))
    roster = mesh.endpoint("reader", read_once=True).roster()
    assert [row.card.name for row in roster] == ["bob", "raw"]
