import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import cotal_sync
from tests.support import MAX_WAIT, Seen, echo, eventually, listen, numbers, on_both_meshes
from tests.support.messaging import lasting, send_all, verdicts


@on_both_meshes
def test_receive_gives_what_no_handler_claims(mesh, wire):
    bob, alice = mesh.connect("bob", role="r", channels=["general"]), mesh.connect("alice")
    with pytest.raises(TimeoutError):
        bob.receive(0.01)
    alice.unicast("bob", "dm"), alice.anycast("r", "task"), alice.multicast("general", "post")
    got = {}
    for _ in range(3):
        with bob.receive(MAX_WAIT) as delivery:
            got[delivery.kind] = delivery.text
    assert got == {"dm": "dm", "anycast": "task", "channel": "post"}
    eventually(lambda: wire.is_drained(bob) and wire.state("TASK")["messages"] == 0)

    claimed = bob.on_dm(Seen())
    alice.unicast("bob", "claimed"), alice.multicast("general", "unclaimed")
    assert (bob.receive(MAX_WAIT).text, claimed.wait()[0].text) == ("unclaimed", "claimed")


def test_only_the_first_verdict_counts(mesh, proxy):
    bob = mesh.connect("bob", servers=proxy.url)
    bob.unicast(bob.id, "x")
    with pytest.raises(KeyError), bob.receive(MAX_WAIT) as first:
        raise KeyError
    second = bob.receive(MAX_WAIT)
    first.ack()
    second.working()
    second.ack(), second.nak(), second.ack()
    bob.stop()
    second.ack()
    assert (second.id, second.delivery_count) == (first.id, 2)
    sent = [frame.body for frame in proxy.published("$JS.ACK.DM")]
    assert sent == [b'-NAK {"delay":250000000}', b"+WPI", b"+ACK"]
    with pytest.raises(cotal_sync.EndpointStoppedError):
        second.reply("too late")


@on_both_meshes
def test_a_loop_acknowledges_as_it_moves_on_and_hands_back_on_leaving(mesh, proxy):
    bob = mesh.connect("bob", servers=proxy.url)
    send_all(bob, bob.id, numbers(2))
    for delivery in bob.deliveries():
        if delivery.text == "1":
            break
    for delivery in bob.deliveries():
        delivery.ack()
        break
    assert (delivery.text, delivery.delivery_count) == ("1", 2)
    assert list(bob.deliveries(idle_timeout=0.01)) == []
    bob.stop()
    assert verdicts(proxy) == [b"+ACK", b"-NAK", b"+ACK"]


def test_stop_ends_a_loop_and_fails_a_receive(mesh):
    bob = mesh.connect("bob")
    deliveries = bob.deliveries()
    with ThreadPoolExecutor(2) as pool:
        loop, receive = pool.submit(list, deliveries), pool.submit(bob.receive)
        bob.stop()
        assert loop.result(MAX_WAIT) == []
        assert isinstance(receive.exception(MAX_WAIT), cotal_sync.EndpointStoppedError)


@on_both_meshes
def test_receives_that_keep_timing_out_lose_and_repeat_nothing(mesh):
    bob, alice = mesh.connect("bob", **lasting(mesh, "r")), mesh.connect("alice")
    got, finished = Seen(), threading.Event()

    def poll():
        while not finished.is_set():
            for delivery in bob.deliveries(idle_timeout=0.001):
                got((delivery.kind, delivery.text))

    with ThreadPoolExecutor(2) as pool:
        polls = [pool.submit(poll) for _ in range(2)]
        try:
            for text in numbers(40):
                alice.unicast(bob.id, text), alice.anycast("r", text)
                got.wait(2 * int(text) + 2)
        finally:
            finished.set()
    assert [poll.result() for poll in polls] == [None, None]
    assert sorted(got) == sorted((kind, n) for kind in ("dm", "anycast") for n in numbers(40))


def test_500_deliveries_left_unacknowledged_bring_a_warning(mesh, wire):
    bob = mesh.connect("bob")
    warnings = listen(bob, "warning")
    send_all(bob, bob.id, numbers(501))
    assert [bob.receive(MAX_WAIT).text for _ in range(501)] == numbers(501)
    eventually(lambda: warnings.codes == ["inbox-crowded"], timeout=20)  # Not the 30 s check-up.


def test_listeners_accumulate_and_a_failing_one_becomes_an_error(mesh):
    alice = mesh.connect("alice")
    errors, joins = listen(alice, "error"), Seen()

    @alice.on("presence")
    def broken(event):
        if event.presence.card.name != "alice":
            raise LookupError(event.presence.card.name)

    alice.on("presence", lambda event: joins((event.type, event.presence.card.name)))
    mesh.connect("bob")
    assert errors.wait()[0].args == ("bob",)
    alice.off(broken)
    mesh.connect("carol")
    eventually(lambda: {("join", "bob"), ("join", "carol")} <= set(joins))
    alice.stop()
    assert {error.args for error in errors} == {("bob",)}


def test_errors_and_warnings_are_logged_when_nobody_listens(mesh, caplog):
    bob = mesh.connect("bob")
    bob.on_dm(lambda dm: 1 / 0, max_attempts=1)
    bob.unicast(bob.id, "x")
    eventually(lambda: len(caplog.records) == 2)
    error, warning = caplog.records
    assert (error.name, error.levelname) == ("cotal_sync", "ERROR")
    assert error.exc_info[0] is ZeroDivisionError
    assert warning.levelname == "WARNING" and "after 1 attempt" in warning.getMessage()


def test_no_user_code_runs_on_the_loop_thread_and_all_of_it_may_ask(mesh, proxy, wire):
    mesh.connect("oracle").on_dm(echo)
    alice, ran = mesh.connect("alice", role="r", servers=proxy.url), Seen()

    def asking(what):
        return lambda _: ran((alice.ask("oracle", what).text, threading.current_thread().name))

    alice.on_dm(asking("dm")), alice.on_task(asking("task"))
    alice.on_channel("general", asking("post"))
    alice.on("error", asking("listener"))
    proxy.stall("down")
    alice.futures.unicast(alice.id, "x").add_done_callback(asking("callback"))
    proxy.resume()
    alice.anycast("r", "x")
    wire.post("general")
    wire.publish("cotal.main.chat.local.raw.general", b"not JSON")
    assert dict(ran.wait(5)) == dict.fromkeys(("dm", "task", "post"), "cotal-handler") | {
        "listener": "cotal-events",
        "callback": "cotal-callback",
    }
