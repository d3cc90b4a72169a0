import contextlib
import functools
import re
import threading
import time

import pytest

import cotal_sync
from tests.support import MAX_WAIT, Seen, eventually, listen, numbers, on_both_meshes
from tests.support.messaging import Gate, lasting, send_all, verdicts


@on_both_meshes
def test_a_message_is_acknowledged_only_when_its_handler_returns(mesh, proxy, wire):
    alice = mesh.connect("alice")
    bob, gate = mesh.connect("bob", role="r", servers=proxy.url), Gate()
    bob.on_dm(gate), bob.on_task(gate)
    alice.unicast(bob.id, "dm"), alice.anycast("r", "task")
    gate.wait(2)
    bob.unicast("local.other", "follows any ack")
    assert verdicts(proxy, "DM") == verdicts(proxy, "TASK") == []
    gate.open()
    eventually(lambda: wire.is_drained(bob) and wire.state("TASK")["messages"] == 0)
    assert verdicts(proxy, "DM") == verdicts(proxy, "TASK") == [b"+ACK"]


@on_both_meshes
def test_a_handler_that_raises_is_retried_with_a_growing_delay(mesh, proxy, wire):
    alice = mesh.connect("alice")
    bob, counts = mesh.connect("bob", role="r", servers=proxy.url), {"dm": [], "anycast": []}
    errors = listen(bob, "error")

    def flaky(delivery):
        counts[delivery.kind].append(delivery.delivery_count)
        if delivery.delivery_count < 3:
            raise (KeyError if delivery.delivery_count == 1 else SystemExit)

    bob.on_dm(flaky), bob.on_task(flaky)
    alice.unicast(bob.id, "dm"), alice.anycast("r", "task")
    expected = [b'-NAK {"delay":250000000}', b'-NAK {"delay":500000000}', b"+ACK"]
    eventually(lambda: verdicts(proxy, "DM") == verdicts(proxy, "TASK") == expected)
    assert counts == {"dm": [1, 2, 3], "anycast": [1, 2, 3]}
    assert sorted(type(e).__name__ for e in errors.wait(4)) == ["KeyError"] * 2 + ["SystemExit"] * 2


@on_both_meshes
def test_max_attempts_counts_our_failures_and_not_the_brokers_deliveries(mesh, wire):
    bob, counts = mesh.connect("bob"), []
    warnings, _ = listen(bob, "warning"), listen(bob, "error")
    receipt = bob.unicast(bob.id, "poison")
    for _ in range(3):
        bob.receive(MAX_WAIT).nak()

    @bob.on_dm(max_attempts=2)
    def fail(dm):
        counts.append(dm.delivery_count)
        raise ValueError

    assert warnings.wait_for_code("max-attempts").message_id == receipt.id
    eventually(lambda: wire.is_drained(bob))
    assert (counts, bob.health()["drops"]["given_up"]) == ([4, 5], 1)


def test_a_handlers_own_verdict_wins(mesh, proxy):
    bob = mesh.connect("bob", servers=proxy.url)
    errors = listen(bob, "error")

    @bob.on_dm
    def settle(dm):
        if dm.delivery_count == 1:
            dm.nak(0.01)
        else:
            dm.ack()
            raise ValueError

    bob.unicast(bob.id, "x")
    errors.wait()
    bob.stop()
    assert verdicts(proxy) == [b'-NAK {"delay":10000000}', b"+ACK"]


@on_both_meshes
def test_several_threads_keep_each_senders_order(mesh):
    bob, senders = mesh.connect("bob"), [mesh.connect(f"s{n}") for n in range(3)]
    together, handled = threading.Barrier(3, timeout=MAX_WAIT), Seen()
    for text in numbers(30):
        for sender in senders:
            sender.unicast(bob.id, text)

    @bob.on_dm(threads=4, max_attempts=1)
    def handle(dm):
        if dm.text == "0":
            together.wait()
        time.sleep(0.003 * (int(dm.text) % 2))
        handled(dm)

    handled.wait(90)
    for sender in senders:
        assert [dm.text for dm in handled if dm.sender.id == sender.id] == numbers(30)


def test_around_wraps_each_call_and_can_fail_it(mesh, wire):
    bob, steps = mesh.connect("bob"), Seen()
    errors = listen(bob, "error")

    @contextlib.contextmanager
    def transaction():
        steps("begin")
        yield
        steps("commit")
        if len(steps) == 3:
            raise OSError("the commit failed")

    bob.on_dm(lambda dm: steps(dm.text), around=transaction)
    bob.unicast(bob.id, "work")
    assert steps.wait(6) == ["begin", "work", "commit"] * 2
    assert str(errors.wait()[0]) == "the commit failed"
    eventually(lambda: wire.is_drained(bob))


def test_a_second_dm_handler_is_refused_whatever_its_name_until_the_first_is_removed(mesh):
    bob, calls = mesh.connect("bob"), Seen()

    def make_handler(version):
        return lambda dm: calls((version, dm.text))

    first = bob.on_dm(make_handler(1))
    with pytest.raises(cotal_sync.UsageError, match=r"is the DM handler already.*off\(\)"):
        bob.on_dm(make_handler(2))
    bob.on_dm(first, threads=2)
    bob.unicast(bob.id, "a")
    assert calls.wait(1) == [(1, "a")]
    bob.off(first)
    bob.unicast(bob.id, "b")
    assert bob.receive(MAX_WAIT).text == "b"


def test_channel_handlers_that_share_a_name_all_run_and_one_registered_twice_runs_once(mesh):
    bob, boxes = mesh.connect("bob"), [Seen() for _ in range(6)]
    for box in boxes[:2]:
        bob.on_channel("news", box.__call__)
        bob.on_channel("news", box.__call__)
    for box in boxes[2:4]:
        bob.on_channel("news", functools.partial(Seen.__call__, box))
    for box in boxes[4:]:
        bob.on_channel("news", lambda post, box=box: box(post))
    alice = mesh.endpoint("alice")
    alice.multicast("news", "a"), alice.multicast("news", "b")
    assert [[post.text for post in box.wait(2)] for box in boxes] == [["a", "b"]] * 6


def test_a_failed_registration_leaves_the_earlier_one(mesh):
    bob, texts = mesh.connect("bob"), Seen()

    def handle(post):
        texts(post.text)

    bob.on_channel("news", handle)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cotal_sync._session.channels.join", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            bob.on_channel("news", handle, threads=4)
    mesh.endpoint("alice").multicast("news", "still handled")
    assert texts.wait() == ["still handled"]


def test_each_delivery_of_a_post_has_data_of_its_own(mesh):
    bob, seen = mesh.connect("bob"), Seen()
    listen(bob, "error")

    def make_handler():
        def change_and_fail_once(post):
            seen(list(post.data["rows"]))
            post.data["rows"].append("changed")
            assert post.message.data == {"rows": [1, "changed"]}
            if post.delivery_count == 1:
                raise RuntimeError("once more")

        return change_and_fail_once

    bob.on_channel("news", make_handler()), bob.on_channel("news", make_handler())
    mesh.endpoint("alice").multicast("news", data={"rows": [1]})
    assert seen.wait(4) == [[1]] * 4


def generator(*_):
    yield


async def async_generator(*_):
    yield


async def coroutine_function(*_):
    pass


@pytest.mark.parametrize("deferred", [generator, async_generator, coroutine_function])
def test_a_decorated_function_that_would_never_run_is_an_error_wherever_it_is_called(
    mesh, deferred
):
    bob, calls = mesh.connect("bob"), Seen()
    errors = listen(bob, "error")

    @functools.wraps(deferred)
    def decorated(*args):
        calls(args[0] if args else None)
        return deferred(*args)

    def complaints(about):
        return eventually(lambda: [e for e in errors if re.match(f"{about}.*never runs", str(e))])

    bob.on_dm(decorated)
    bob.unicast(bob.id, "must not be acknowledged")
    assert [call.delivery_count for call in calls.wait(2)[:2]] == [1, 2]
    assert complaints("the handler")
    bob.tap(decorated, channel="news")
    bob.multicast("news", "x")
    assert complaints("the tap's handler")
    bob.serve_liveness("manager", decorated)
    assert bob.probe_liveness("manager", MAX_WAIT).responder == "unknown"
    assert complaints("read_state")
    bob.on("connection", decorated)
    bob.reconnect()
    assert complaints("a listener")


@pytest.mark.parametrize("inbox", ["minted", "lasting"])
def test_off_keeps_what_was_queued_for_the_next_handler(mesh, wire, inbox):
    bob, gate = mesh.connect("bob", **lasting(mesh) if inbox == "lasting" else {}), Gate()
    bob.on_dm(gate, threads=5)
    send_all(bob, bob.id, numbers(5))
    eventually(lambda: gate and bob.health()["queue_depth"] == 5)
    bob.off(gate)
    gate.open()
    successor = bob.on_dm(Seen())
    eventually(lambda: wire.is_drained(bob))
    assert (gate.texts, sorted(successor.texts)) == (["0"], numbers(4, 1))


def test_bad_handlers_and_options_are_refused():
    async def coroutine(dm):
        pass

    inert = cotal_sync.CotalEndpoint("cotal://127.0.0.1:1/main", name="inert")
    for call, error, words in [
        (lambda: inert.on_dm("text"), TypeError, "callable"),
        (lambda: inert.on_dm(lambda: None), TypeError, "must take 1 argument"),
        (lambda: inert.on("error", lambda a, b: None), TypeError, "must take 1 argument"),
        (lambda: inert.tap(lambda message: None), TypeError, "must take 2 argument"),
        (lambda: inert.on_dm(coroutine), TypeError, "async def"),
        (lambda: inert.on_dm(print, threads=0), ValueError, "threads"),
        (lambda: inert.on_dm(print, max_attempts=True), TypeError, "max_attempts"),
        (lambda: inert.on_dm(print, max_hold=-1), ValueError, "max_hold"),
        (lambda: inert.on_dm(print, replay=True), TypeError, "keyword argument 'replay'"),
        (lambda: inert.on_dm(print, around=contextlib.nullcontext()), TypeError, "around"),
        (lambda: inert.on_task(print), cotal_sync.UsageError, "needs a role"),
        (lambda: inert.on_channel("a b", print), ValueError, "channel"),
        (lambda: inert.on("message", print), ValueError, "late-reply"),
        (lambda: inert.receive(-1), ValueError, "timeout"),
        (lambda: inert.deliveries("soon"), TypeError, "idle_timeout"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert inert.health()["state"] == "idle"


def test_a_handler_that_returns_a_coroutine_has_not_handled_anything(mesh):
    async def work(dm):
        pass

    bob = mesh.connect("bob")
    errors, _ = listen(bob, "error"), listen(bob, "warning")
    bob.on_dm(lambda dm: work(dm))
    bob.unicast(bob.id, "x")
    assert "returned a coroutine" in str(errors.wait(2)[1])
