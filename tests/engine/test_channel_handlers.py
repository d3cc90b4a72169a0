"""Who gets a post, and what happens when nobody keeps up."""

import threading

from tests.support import MAX_WAIT, Seen, eventually, listen, numbers
from tests.support.channels import flood, receive_until, settled
from tests.support.wire import envelope

BOUND = 10_000


def test_a_later_handler_gets_its_waiting_matches_first(mesh, wire):
    me, seen = mesh.connect("me", channels=["a", "b"]), Seen()
    for channel, text in [("a", "0"), ("b", "for receive"), ("a", "1")]:
        wire.post(channel, text)
    eventually(lambda: me.health()["unclaimed"] == 3)
    me.on_channel("a", seen)
    wire.post("a", "2")
    assert settled(seen, wire, "a") == numbers(3)
    assert me.receive(MAX_WAIT).text == "for receive"


def test_replays_go_to_handlers_that_ask_for_them_or_else_to_receive(mesh, wire):
    mesh.connect("poster").multicast("a", "old a")
    wire.post("b", "old b")
    me, asking, plain = mesh.endpoint("me", channels=["end"]), Seen(), Seen()
    me.on_channel("a", asking, replay=True)
    me.on_channel("a", plain)
    me.on_channel("b", plain)
    me.start()
    wire.post("a", "new")
    assert settled(asking, wire, "a") == ["old a", "new"]
    assert settled(plain, wire, "a") == ["new"]
    wire.post("end", "end")
    assert [(d.text, d.historical) for d in receive_until(me, "end")] == [("old b", True)]


def test_unclaimed_posts_are_bounded_and_the_oldest_go(mesh, wire):
    me = mesh.connect("me", channels=["general"])
    warnings = listen(me, "warning")
    flood(wire, "general", numbers(BOUND + 50))
    eventually(lambda: me.health()["drops"]["posts"] == 50)
    assert me.health()["unclaimed"] == BOUND
    assert me.receive(MAX_WAIT).text == "50"
    warnings.wait_for_code("posts-dropped")
    assert warnings.codes.count("posts-dropped") == 1


def test_a_stuck_handler_has_a_bounded_queue_and_its_overflow_is_counted(mesh, wire, cleanup):
    me, seen, gate = mesh.connect("me"), Seen(), threading.Event()
    cleanup.callback(gate.set)
    listen(me, "warning")
    me.on_channel("general", lambda post: (gate.wait(), seen(post)))
    flood(wire, "general", numbers(BOUND + 50))
    eventually(lambda: me.health()["drops"]["posts"] == 50)
    assert me.health()["queue_depth"] == BOUND
    gate.set()
    seen.wait(BOUND)
    assert settled(seen, wire, "general") == numbers(BOUND)


def test_large_posts_are_bounded_by_their_bytes(mesh, wire):
    me = mesh.connect("me", channels=["general"])
    listen(me, "warning")
    for _ in range(70):
        wire.post("general", "x" * 1_000_000)
    eventually(lambda: me.health()["drops"]["posts"] == 3)
    assert me.health()["unclaimed"] == 67


def test_only_the_handler_that_raised_gets_the_post_again(mesh, wire):
    me, steady, attempts = mesh.connect("me"), Seen(), []
    errors, warnings = listen(me, "error"), listen(me, "warning")

    def failing(post):
        attempts.append(post.delivery_count)
        raise RuntimeError("not now")

    me.on_channel("general", steady)
    me.on_channel("general", failing, max_attempts=2)
    wire.post("general", "once")
    warnings.wait_for_code("max-attempts")
    assert attempts == [1, 2]
    assert [str(error) for error in errors] == ["not now"] * 2
    me.off(failing)
    assert settled(steady, wire, "general") == ["once"]


def test_a_post_that_is_handed_back_is_received_again(mesh, wire):
    me = mesh.connect("me", channels=["general"])
    post = wire.post("general")
    me.receive(MAX_WAIT).nak()
    assert me.receive(MAX_WAIT).id == post["id"]


def test_removing_a_handler_leaves_its_queue_to_receive(mesh, wire, cleanup):
    me, gate = mesh.connect("me"), threading.Event()
    cleanup.callback(gate.set)
    started = Seen()
    handler = me.on_channel("general", lambda post: (started(post), gate.wait()))
    flood(wire, "general", numbers(4))
    eventually(lambda: started and me.health()["queue_depth"] == 4)
    me.off(handler)
    assert [me.receive(MAX_WAIT).text for _ in range(3)] == numbers(3, 1)


def test_dedupe_is_by_sender_and_id_and_never_by_an_empty_id(mesh, wire):
    me, seen = mesh.connect("me"), Seen()
    me.on_channel("general", seen)
    for text, sender, message_id in [
        ("first", "local.a", "x"),
        ("repeat", "local.a", "x"),
        ("another sender", "local.b", "x"),
        ("empty", "local.a", ""),
        ("empty", "local.a", ""),
    ]:
        wire.post("general", text, sender, id=message_id)
    assert settled(seen, wire, "general") == ["first", "another sender", "empty", "empty"]


def test_the_subject_decides_the_sender_the_kind_and_the_channel(mesh, wire):
    me, seen = mesh.connect("me"), Seen()
    errors = listen(me, "error")
    me.on_channel(">", seen)
    subject = "cotal.main.chat.local.raw.general"
    wire.publish(subject, envelope("forged", "local.boss"))
    wire.publish("cotal.main.chat.UAQGWOEV.team.backend", envelope("no owner", "UAQGWOEV.team"))
    wire.publish(subject, envelope("mislabelled", channel="admin", to=me.id, novelty=[1]))
    assert settled(seen, wire, "general") == ["mislabelled"]
    assert (seen[0].kind, seen[0].channel, seen[0].message.to) == ("channel", "general", None)
    assert [error.reason for error in errors.wait(2)] == ["sender-mismatch", "malformed-subject"]


def test_removing_a_slow_handler_gives_no_other_handler_a_post_twice(mesh, wire, cleanup):
    me, quick, gate = mesh.connect("me"), Seen(), threading.Event()
    cleanup.callback(gate.set)
    me.on_channel("general", quick)
    slow = me.on_channel("general", lambda post: gate.wait())
    flood(wire, "general", numbers(4))
    quick.wait(4)
    eventually(lambda: me.health()["queue_depth"] == 4)
    me.off(slow)
    assert settled(quick, wire, "general") == numbers(4)
