"""A real SIGINT interrupts every call that waits, and leaves the endpoint usable."""

import inspect
import os
import signal
import sys
import threading
import time

import pytest

import cotal_sync
from tests.hosts.programs import PROMPT
from tests.support import MAX_WAIT, Seen, eventually
from tests.support.presence import row_of

LONG = {"timeout": 600}


def main_thread_is_waiting():
    frame = sys._current_frames()[threading.main_thread().ident]
    return frame.f_code.co_name in ("wait", "wait_for_room")


def interrupt(call, meanwhile=lambda: None):
    """Send SIGINT once ``call`` is waiting. ``meanwhile`` runs just before the exception."""
    sent, calling, returned = [], threading.Event(), threading.Event()

    def press_the_keys():
        calling.wait()  # Starting this thread is a wait too.
        sightings = 0
        while sightings < 3:
            if returned.wait(0.01):
                return
            sightings = sightings + 1 if main_thread_is_waiting() else 0
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    def handle(*_):
        if not returned.is_set():
            meanwhile()
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, handle)
    keyboard = threading.Thread(target=press_the_keys)
    keyboard.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            calling.set()
            call()
        return time.monotonic() - sent[0]
    finally:
        returned.set()
        keyboard.join()
        signal.signal(signal.SIGINT, before)


ON_A_PEER = {
    "multicast": lambda e, _: e.multicast("news", "hi", **LONG),
    "unicast": lambda e, _: e.unicast("echo", "hi", **LONG),
    "anycast": lambda e, _: e.anycast("builder", "hi", **LONG),
    "ask": lambda e, _: e.ask("echo", "hi", **LONG),
    "ask_role": lambda e, _: e.ask_role("builder", "hi", **LONG),
    "a future's result": lambda e, _: e.futures.ask("echo", "hi", **LONG).result(),
    "a reply": lambda e, had: had["answer"].reply("hi", **LONG),
    "anycast_status": lambda e, had: e.anycast_status(had["task"], **LONG),
    "cancel_anycast": lambda e, had: e.cancel_anycast(had["task"], **LONG),
    "wait_for_peer": lambda e, _: e.wait_for_peer("nobody", **LONG),
    "set_status": lambda e, _: e.set_status("working", **LONG),
    "set_activity": lambda e, _: e.set_activity("testing", **LONG),
    "set_condition": lambda e, _: e.set_condition("rate_limit", **LONG),
    "set_attention": lambda e, _: e.set_attention("dnd", **LONG),
    "set_channel_modes": lambda e, _: e.set_channel_modes({"news": "quiet"}, **LONG),
    "set_meta": lambda e, _: e.set_meta({"team": "tests"}, **LONG),
    "set_name": lambda e, _: e.set_name("renamed", **LONG),
    "map_role": lambda e, _: e.map_role("builder", ["hi"], **LONG),
    "batch": lambda e, _: e.batch("builder", ["hi"], **LONG).results(),
    "health": lambda e, _: e.health(connect=True, **LONG),
    "probe_liveness": lambda e, _: e.probe_liveness("delivery", **LONG),
    "join_channel": lambda e, _: e.join_channel("sport", **LONG),
    "on_channel": lambda e, _: e.on_channel("weather", Seen()),
    "leave_channel": lambda e, _: e.leave_channel("news", **LONG),
    "list_channels": lambda e, _: e.list_channels(**LONG),
    "channel_history": lambda e, _: e.channel_history("news", **LONG),
    "reconnect": lambda e, _: e.reconnect(**LONG),
}
ON_FIRST_USE = {
    "start": lambda e: e.start(**LONG),
    "receive": lambda e: e.receive(),
    "deliveries": lambda e: next(e.deliveries()),
    "roster": lambda e: e.roster(**LONG),
    "wait_for_presence_snapshot": lambda e: e.wait_for_presence_snapshot(**LONG),
    "tap": lambda e: e.tap(print, channel="quiet", **LONG),
    "activity": lambda e: e.activity("reviewer", **LONG),
    "describe_service": lambda e: e.describe_service("manager", **LONG),
    "invoke_service": lambda e: e.invoke_service("manager", "ps", **LONG),
    "spawn": lambda e: e.spawn("reviewer", **LONG),
    "resume_spawn": lambda e: e.resume_spawn("goal", **LONG),
    "list_agents": lambda e: e.list_agents(**LONG),
    "inspect_agent": lambda e: e.inspect_agent("reviewer", **LONG),
    "despawn": lambda e: e.despawn("reviewer", **LONG),
}
TESTED_ALONE = {"stop", "read_presence", "serve_liveness"}
# These need a notebook, and wait only in roster(), tap() and channel_history().
DISPLAYS = {"live_roster", "live_channel"}


def test_no_call_that_takes_a_timeout_is_left_out_here():
    methods = inspect.getmembers(cotal_sync.CotalEndpoint, inspect.isfunction)
    waiting = {name for name, f in methods if "timeout" in inspect.signature(f).parameters}
    public = {name for name in waiting if not name.startswith("_")}
    assert public <= {*ON_A_PEER, *ON_FIRST_USE, *TESTED_ALONE, *DISPLAYS}


@pytest.mark.mesh(auth=True, presence_ttl=60)
def test_every_call_on_a_stalled_link_is_interrupted(mesh, proxy, echoer):
    endpoint = mesh.connect("script", servers=proxy.url, channels=["news"])
    had = {"task": endpoint.anycast("builder", "hi"), "answer": endpoint.ask("echo", "hi")}
    for name, call in ON_A_PEER.items():
        proxy.stall()
        assert interrupt(lambda: call(endpoint, had)) < PROMPT, name  # noqa: B023
        proxy.resume()
        assert endpoint.ask("echo", name).text == name


def test_every_call_that_is_still_connecting_is_interrupted(mesh, proxy, echoer):
    def check(name, call, **options):
        endpoint = mesh.endpoint("script", servers=proxy.url, **options)
        proxy.stall()
        assert interrupt(lambda: call(endpoint)) < PROMPT, name
        proxy.resume()
        assert endpoint.ask("echo", name).text == name
        assert endpoint.start().health()["peer"]
        endpoint.stop()

    for name, call in ON_FIRST_USE.items():
        check(name, call)
    check("read_presence", lambda e: e.read_presence(**LONG), watch_presence=False)


def test_serve_liveness_is_interrupted(mesh, proxy):
    endpoint = mesh.connect("script", servers=proxy.url)
    proxy.stall()
    assert interrupt(lambda: endpoint.serve_liveness("manager", lambda: "bound", **LONG)) < PROMPT
    proxy.resume()
    endpoint.serve_liveness("manager", lambda: "bound")
    assert endpoint.probe_liveness("manager", MAX_WAIT).responder == "bound"


@pytest.mark.mesh(auth=True, daemon=False)
def test_the_wait_for_a_credential_source_is_interrupted(mesh):
    creds, available = mesh.mint("agent"), threading.Event()
    endpoint = mesh.endpoint("script", creds=lambda: available.wait() and creds.text)
    assert interrupt(lambda: endpoint.start(**LONG)) < PROMPT
    available.set()
    assert endpoint.start().id == creds.id


def test_the_wait_for_room_among_the_futures_is_interrupted(mesh, proxy):
    endpoint = mesh.connect("script", servers=proxy.url)
    proxy.stall()
    accepted = [endpoint.futures.multicast("news", "accepted", **LONG) for _ in range(10_000)]
    assert interrupt(lambda: endpoint.futures.multicast("news", "interrupted", **LONG)) < PROMPT
    proxy.resume()
    assert [future.result().seq for future in accepted] == list(range(1, 10_001))
    assert endpoint.multicast("news", "next").seq == 10_001


def test_an_interrupted_stop_goes_on_and_the_endpoint_can_start_again(mesh, echoer):
    endpoint, seen, release = mesh.connect("script"), Seen(), threading.Event()
    endpoint.on_dm(lambda dm: (seen(dm), release.wait()))
    echoer.unicast("script", "slow")
    seen.wait()
    assert interrupt(endpoint.stop) < PROMPT
    release.set()
    assert endpoint.start(MAX_WAIT).ask("echo", "back").text == "back"
    assert seen.texts == ["slow"]


def test_a_send_that_is_interrupted_before_it_is_written_is_never_sent(mesh, proxy, wire):
    endpoint = mesh.connect("script", servers=proxy.url)
    proxy.cut(refuse=True)
    eventually(lambda: endpoint.health()["state"] == "reconnecting")
    interrupt(lambda: endpoint.multicast("news", "interrupted", **LONG))
    assert endpoint.health()["pending_sends"] == 0  # Or an exit would wait for it.
    proxy.resume()
    endpoint.multicast("news", "next", timeout=MAX_WAIT)
    assert [message["parts"][0]["text"] for *_, message in wire.stored("CHAT")] == ["next"]


@pytest.mark.parametrize("call", ["unicast", "ask"])
def test_an_interrupted_wait_for_an_offline_peer_leaves_nothing_to_flush(mesh, call):
    endpoint = offline_peer_and_script(mesh)
    interrupt(lambda: getattr(endpoint, call)("gone", "interrupted", **LONG))
    assert endpoint.health()["pending_sends"] == 0


def test_a_stop_does_not_wait_for_the_unsent_question_of_an_ask_that_it_ends(mesh):
    endpoint = offline_peer_and_script(mesh)
    answer = endpoint.futures.ask("gone", "anybody?", **LONG)
    began = time.monotonic()
    endpoint.stop(timeout=MAX_WAIT + 10)
    assert time.monotonic() - began < MAX_WAIT
    assert isinstance(answer.exception(MAX_WAIT), cotal_sync.EndpointStoppedError)


def offline_peer_and_script(mesh):
    endpoint, gone = mesh.connect("script"), mesh.connect("gone")
    endpoint.wait_for_peer("gone", timeout=MAX_WAIT)
    gone.stop()
    eventually(lambda: row_of(endpoint, "gone").status == "offline")
    return endpoint


@pytest.mark.parametrize("kind", ["dm", "channel", "anycast"])
def test_a_message_that_arrives_with_the_interrupt_goes_to_the_next_receive(mesh, kind):
    endpoint = mesh.connect("script", role="builder", channels=["news"])
    sender = mesh.connect("sender")
    send, to = {
        "dm": (sender.unicast, "script"),
        "channel": (sender.multicast, "news"),
        "anycast": (sender.anycast, "builder"),
    }[kind]

    def let_a_message_reach_the_waiting_call():
        (waiter,) = endpoint._sessions.running().engine.receives.waiting
        send(to, "just in time")
        eventually(waiter.peek)

    interrupt(endpoint.receive, let_a_message_reach_the_waiting_call)
    send(to, "later")
    for text in ("just in time", "later"):
        with endpoint.receive(MAX_WAIT) as delivery:
            assert (delivery.kind, delivery.text) == (kind, text)


def test_the_answer_to_an_interrupted_ask_is_a_late_reply(mesh):
    endpoint, slow = mesh.connect("script"), mesh.connect("slow")
    slow.on_dm(questions := Seen())
    interrupt(lambda: endpoint.ask("slow", "well?", **LONG), questions.wait)
    assert endpoint.health()["open_asks"] == 0
    questions[0].reply("sorry")
    assert endpoint.receive(MAX_WAIT).text == "sorry"
