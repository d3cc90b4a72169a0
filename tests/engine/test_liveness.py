import json
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from cotal_sync import EndpointStoppedError, Liveness, NotConnectedError, PermissionDeniedError
from tests.support import MAX_WAIT, Seen, eventually, listen, on_both_meshes

pytestmark = pytest.mark.mesh(daemon=False)

LIVE = "cotal.main.live."
ASKED = LIVE + "manager.local.raw"
UNKNOWN = Liveness("manager", "unknown")


def probe(endpoint, plane="manager"):
    return endpoint.probe_liveness(plane, MAX_WAIT)


@on_both_meshes
def test_a_probe_is_an_empty_request_with_a_new_reply_subject_beneath_it(mesh, proxy, wire):
    me = mesh.connect("me", servers=proxy.url)
    answers = {
        "manager": {"responder": "stale", "instance": "i"},
        "delivery": {"responder": "bound"},
    }
    for plane, answer in answers.items():
        body = answer | {"plane": plane}
        requests = wire.subscribe(f"{LIVE}{plane}.*.*", lambda _, body=body: body)
        assert probe(me, plane) == probe(me, plane) == Liveness(plane, **answer)
        subject = f"{LIVE}{plane}.{me.id}"
        assert [(request.subject, request.data) for request in requests] == [(subject, b"")] * 2
        tokens = {
            uuid.UUID(request.reply.removeprefix(f"{subject}.reply.")) for request in requests
        }
        assert len(tokens) == 2
    sids = [f.line.split()[2] for f in proxy.sent if f.op == "SUB" and f.subject.startswith(LIVE)]
    eventually(lambda: {f.subject.encode() for f in proxy.sent if f.op == "UNSUB"} >= set(sids))


@on_both_meshes
def test_no_responder_is_unbound(mesh):
    assert probe(mesh.connect("me")) == Liveness("manager", "unbound", None)


def test_another_plane_is_refused_with_nothing_published(mesh, proxy):
    me = mesh.connect("me", servers=proxy.url)
    for call in (me.probe_liveness, lambda plane: me.serve_liveness(plane, str)):
        with pytest.raises(ValueError, match="manager, delivery"):
            call("auth")
    me.stop()
    assert [frame for frame in proxy.sent if frame.subject.startswith(LIVE)] == []


def test_probing_and_serving_need_a_connection_and_never_make_one(mesh, proxy):
    me = mesh.endpoint("me", servers=proxy.url)
    listen(me, "warning")

    def both_raise(error):
        for call in (me.probe_liveness, lambda plane: me.serve_liveness(plane, str)):
            with pytest.raises(error):
                call("manager")

    both_raise(NotConnectedError)
    assert proxy.connections == 0
    me.start()
    proxy.cut(refuse=True)
    eventually(lambda: me.health()["state"] == "reconnecting")
    both_raise(NotConnectedError)
    me.stop()
    both_raise(EndpointStoppedError)


def test_silence_is_unknown_after_two_seconds_unless_told(mesh, wire):
    wire.subscribe(LIVE + "manager.*.*")
    me = mesh.connect("me", timeout=3600)
    began = time.monotonic()
    assert me.probe_liveness("manager") == UNKNOWN
    assert time.monotonic() - began >= 1.99
    assert me.probe_liveness("manager", timeout=0.01) == UNKNOWN


@pytest.mark.parametrize("ending", ["cut", "stop"])
def test_a_connection_that_ends_during_the_probe_is_unknown(mesh, proxy, wire, ending):
    requests = wire.subscribe(LIVE + "manager.*.*")
    me = mesh.connect("me", servers=proxy.url)
    with ThreadPoolExecutor(1) as pool:
        probing = pool.submit(me.probe_liveness, "manager", 2 * MAX_WAIT)
        requests.wait()
        proxy.cut() if ending == "cut" else me.stop()
        assert probing.result(MAX_WAIT) == UNKNOWN


@pytest.mark.mesh(auth=True)
def test_a_probe_that_the_credential_excludes_is_unknown_and_is_not_sent(mesh, proxy):
    me = mesh.connect("me", servers=proxy.url, creds=mesh.mint("observer"))
    assert probe(me) == UNKNOWN
    me.stop()
    assert proxy.published(LIVE) == []


@pytest.mark.mesh(auth=True)
@pytest.mark.violates_permissions
def test_the_brokers_refusal_makes_a_probe_unknown_and_serving_an_error(mesh, proxy):
    me = mesh.connect("me", servers=proxy.url, bearer=mesh.bearer("agent", without=[LIVE]))
    errors, probed = listen(me, "error"), threading.Event()
    # The subscription and the request are both refused. The second comes once the probe is over.
    proxy.to_client = lambda frame: b"for Publish" not in frame.line or probed.wait(MAX_WAIT)
    assert me.probe_liveness("manager", timeout=3600) == UNKNOWN
    probed.set()
    with pytest.raises(PermissionDeniedError, match=r"live\.manager\.\*\.\*"):
        me.serve_liveness("manager", lambda: "bound")
    me.stop()
    assert list(errors) == []


def test_a_malformed_or_wrong_plane_answer_is_unknown(mesh, wire):
    good = {"plane": "manager", "responder": "bound"}
    answers = [b"", b"\xff", good | {"plane": "delivery"}, good | {"instance": None}, good]
    wire.subscribe(LIVE + "manager.*.*", lambda _: answers.pop(0))
    me = mesh.connect("me")
    assert [probe(me).responder for _ in range(5)] == ["unknown"] * 4 + ["bound"]


def test_an_answer_has_three_fields_and_an_unreadable_state_is_unknown(mesh, wire):
    states, threads = ["bound", "stale", "unbound", "up", None], set()

    def read_state():
        threads.add(threading.current_thread().name)
        return states.pop(0)

    mesh.connect("me").serve_liveness("manager", read_state)
    replies = wire.subscribe(f"{ASKED}.reply.*")
    for number in range(6):
        wire.publish(ASKED, reply=f"{ASKED}.reply.{number}")
    answers = [json.loads(reply.data) for reply in replies.wait(6)]
    assert answers == [
        {"plane": "manager", "responder": verdict, "instance": answers[0]["instance"]}
        for verdict in ["bound", "stale", "unbound", "unknown", "unknown", "unknown"]
    ]
    assert "cotal-loop" not in threads


def test_the_instance_lasts_for_one_binding_and_serving_outlasts_the_connection(mesh, proxy):
    server, me = mesh.connect("server", servers=proxy.url), mesh.connect("me")
    server.serve_liveness("manager", lambda: "stale")
    first = probe(me)
    assert probe(me) == first
    server.serve_liveness("manager", lambda: "bound")
    replaced = {probe(me) for _ in range(10)}
    server.reconnect()
    reconnected = probe(me)
    proxy.cut()
    eventually(lambda: server.health()["retries"]["reconnects"] == 2)
    answers = [first, *replaced, reconnected, probe(me)]
    assert [answer.responder for answer in answers] == ["stale", "bound", "bound", "bound"]
    assert len({answer.instance for answer in answers}) == 4


def test_of_several_responders_one_answers_each_probe(mesh, wire):
    for name in ("one", "two"):
        mesh.connect(name).serve_liveness("manager", lambda: "bound")
    replies = wire.subscribe(f"{ASKED}.reply.*")
    for number in range(60):
        wire.publish(ASKED, reply=f"{ASKED}.reply.{number}")
    answered = eventually(lambda: len({reply.subject for reply in replies}) == 60 and replies[:])
    assert len(answered) == 60
    assert len({json.loads(reply.data)["instance"] for reply in answered}) == 2


def test_a_missing_or_foreign_reply_subject_gets_a_warning_and_no_answer(mesh, proxy, wire):
    server = mesh.connect("server", servers=proxy.url)
    warnings, errors = listen(server, "warning"), listen(server, "error")
    server.serve_liveness("manager", lambda: "bound")
    foreign = ["", "elsewhere", f"{LIVE}manager.local.other.reply.1", f"{ASKED}.replyx.1"]
    for reply in foreign:
        wire.publish(ASKED, reply=reply)
    warnings.wait(4)
    assert probe(mesh.connect("me")).responder == "bound"
    assert (warnings.codes, list(errors)) == (["probe-dropped"] * 4, [])
    assert len(proxy.published(LIVE)) == 1
    assert proxy.published("elsewhere") == []


def test_calls_of_read_state_never_overlap_even_across_a_reconnect(mesh, wire, cleanup):
    calls, release = Seen(), threading.Event()
    cleanup.callback(release.set)

    def read_state():
        calls(release.is_set())
        release.wait(MAX_WAIT)
        return "bound"

    server = mesh.connect("server")
    server.serve_liveness("manager", read_state)
    server.serve_liveness("delivery", lambda: "bound")
    replies = wire.subscribe(f"{ASKED}.reply.*")
    wire.publish(ASKED, reply=f"{ASKED}.reply.1")
    calls.wait()
    server.reconnect()
    wire.publish(ASKED, reply=f"{ASKED}.reply.2")
    assert probe(server, "delivery").responder == "bound"
    release.set()
    assert replies.wait()[0].subject == f"{ASKED}.reply.2"
    assert list(calls) == [False, True]
