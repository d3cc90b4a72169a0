"""``activity()``, against frames that are published by hand on a real broker."""

import json
import threading

import pytest

from cotal_sync import CotalEndpoint, CotalTimeoutError, PermissionDeniedError, UsageError
from cotal_sync._engine.channels.taps import Taps
from cotal_sync.testing import _profiles
from tests.support import MAX_WAIT, eventually, on_both_meshes
from tests.support.events import Publisher, delta, event, finish, start, tool, tool_result


@pytest.fixture
def claude(mesh, wire):
    return Publisher(mesh, wire)


@pytest.fixture
def events(mesh, claude):
    with mesh.endpoint("me").activity("claude") as events:
        yield events


def take(events, ends=1):
    """The events up to the end of so many runs."""
    taken = []
    while sum(each.type == "run_end" for each in taken) < ends:
        more = events.poll(MAX_WAIT)
        assert more, taken
        taken += more
    return taken


def brief(events):
    return [(each.type, each.text or each.tool or each.outcome) for each in events]


def texts(events):
    return [each.text for each in events if each.type == "text"]


@on_both_meshes
def test_a_run_is_given_step_by_step_and_leaves_nothing_on_the_broker(claude, events, wire):
    claude.send(
        start(),
        event("TEXT_MESSAGE_START", messageId="u", role="user"),
        delta("why?", "u"),
        event("TEXT_MESSAGE_END", messageId="u"),
        event("REASONING_MESSAGE_START", messageId="t", role="reasoning"),
        event("REASONING_MESSAGE_CONTENT", messageId="t", delta="hmm"),
        event("TEXT_MESSAGE_START", messageId="m1"),
        delta("Look"),
        delta("whole", "m2"),
    )
    claude.send(
        delta("ing"),
        event("TEXT_MESSAGE_END", messageId="m1"),
        event("TEXT_MESSAGE_END", messageId="m2"),
        tool("Read"),
        event("TOOL_CALL_END", toolCallId="c1"),
        tool("Bash", "c2"),
        tool("Grep", "c3"),
    )
    claude.send(tool_result("c2", isError=True), tool_result("c1"), finish())
    taken = take(events)
    assert brief(taken) == [
        ("run_start", None),
        ("prompt", "why?"),
        ("reasoning", "hmm"),
        *(("text", text) for text in ("Look", "whole", "ing")),
        *(("message", text) for text in ("Looking", "whole")),
        *(("tool_start", name) for name in ("Read", "Bash", "Grep")),
        *(("tool_end", name) for name in ("Bash", "Read", "Grep")),
        ("run_end", "finished"),
    ]
    assert [each.call.is_error for each in taken[-4:-1]] == [True, False, False]
    assert {(each.run_id, each.ts) for each in taken} == {("r1", 1790000000000)}
    assert {each["name"] for each in wire.consumers("CHAT")} <= {"fanout"}  # The daemon's.


def test_each_run_ends_once_with_its_own_outcome(claude, events):
    claude.send(start())
    claude.send(delta("last"), finish("r1"), start("r2"), delta("next"), runId="r2")
    claude.send(event("RUN_ERROR", message="run failed"), runId="r2")
    claude.send(start("r3"), finish("r3", outcome={"type": "interrupt"}), runId="r3")
    claude.send(start("r4"), runId="r4")
    claude.send(finish("r5"), runId="r5")
    taken = take(events, 5)
    assert [(each.run_id, each.text) for each in taken if each.text] == [
        ("r1", "last"),
        ("r2", "next"),
    ]
    assert {each.run_id: each.outcome for each in taken if each.outcome} == {
        "r1": "finished",
        "r2": "failed",
        "r3": "interrupted",
        "r4": "lost",
        "r5": "finished",
    }


def test_only_the_agents_own_frames_count(claude, events, wire):
    forged = claude.post(delta("forged"), sender="local.other", seq=1)
    wire.store(f"cotal.main.chat.local.other.events.{claude.id}", forged)
    wire.store(claude.subject, forged)
    wire.publish(claude.subject, claude.post(delta("x"), seq=1), headers={"Nats-Stream": "DM_main"})
    claude.send(delta("own"), finish())
    assert brief(take(events)) == [("text", "own"), ("run_end", "finished")]


def test_what_cannot_be_read_is_reported_and_ends_nothing(claude, events, wire):
    claude.send(start())
    wire.store(claude.subject, b"{")
    wire.post(f"events.{claude.id}", "no frame", sender=claude.id)
    claude.send(finish(), protocol="ag-ui/9", seq=2)
    claude.send(seq=2)
    claude.send(finish(), seq="2")
    claude.send(finish(), protocol="\ud800", seq=2)
    odd_key = delta("lost") | {"\ud800": 1}
    claude.send(event("NEW"), delta(7), {"type": ["RUN_FINISHED"]}, odd_key, delta("ok"), finish())
    assert [each.type for each in take(events)] == [
        "run_start",
        *["unreadable"] * 10,
        "text",
        "run_end",
    ]


def test_an_unknown_event_neither_ends_a_run_nor_opens_one(claude, events):
    claude.send(start(), event("SUBAGENT_STARTED", runId="child"), delta("a"))
    claude.send(finish(), event("CUSTOM", name="usage"))
    claude.send(start("r2"), finish("r2"), runId="r2")
    ends = [(each.run_id, each.outcome) for each in take(events, 2) if each.outcome]
    assert ends == [("r1", "finished"), ("r2", "finished")]


def test_it_begins_with_the_open_run_or_with_all_of_history(mesh, claude):
    me = mesh.endpoint("me")
    claude.send(delta("start dropped"), finish(), seq=40)
    with me.activity("claude") as events:
        assert events.poll() == []
    claude.send(start("r2"), delta("open"), runId="r2", seq=41)
    with me.activity(claude.id) as events, me.activity("claude", replay=True) as replayed:
        claude.send(start("r2"), delta("open"), runId="r2", seq=41)
        claude.send(finish("r2"), runId="r2", seq=42)
        assert texts(take(events)) == ["open"]
        assert texts(take(replayed, 2)) == ["start dropped", "open"]


def test_a_jump_is_a_gap_unless_the_epoch_is_new(claude, events):
    claude.send(delta("a"), seq=1)
    claude.send(delta("b"), finish(), seq=4)
    claude.send(delta("c"), finish("r2"), runId="r2", epoch="e2", seq=1)
    assert brief(take(events, 2))[:5] == [
        ("text", "a"),
        ("gap", "2 frame(s) were missed"),
        ("text", "b"),
        ("run_end", "finished"),
        ("text", "c"),
    ]


@pytest.mark.parametrize("more_follows", [True, False])
def test_frames_of_an_outage_come_from_history(mesh, claude, proxy, cleanup, more_follows):
    me = cleanup.enter_context(CotalEndpoint(f"cotal://127.0.0.1:{proxy.port}/main", name="me"))
    events = me.activity("claude")
    claude.send(delta("before"))
    assert texts(events.poll(MAX_WAIT)) == ["before"]
    proxy.cut(refuse=True)
    eventually(lambda: me.health()["state"] != "connected")
    claude.send(delta("during"), *([] if more_follows else [finish()]))
    proxy.resume()
    eventually(lambda: me.health()["state"] == "connected")
    if more_follows:
        claude.send(finish())
    assert brief(take(events)) == [("text", "during"), ("run_end", "finished")]


def test_a_reader_that_falls_behind_is_told_and_still_sees_the_end(claude, events, wire):
    claude.send(start())
    assert events.poll(MAX_WAIT)
    posts = [claude.post(delta(str(n))) for n in range(2500)] + [claude.post(finish())]
    wire.store_many([(claude.subject, post) for post in posts])
    taken = take(events)
    missed = sum(int(each.text.split()[0]) for each in taken if each.type == "gap")
    assert missed and len(texts(taken)) + missed == 2500


@on_both_meshes
def test_payloads_join_their_call_whichever_comes_first(claude, events):
    def arguments(text, call="c1"):
        return event("TOOL_CALL_ARGS", toolCallId=call, delta=text)

    cut = json.dumps({"cotalPayloadCut": True, "originalBytes": 9}, separators=(",", ":"))
    for _ in range(2):
        claude.send_payload(arguments('{"path":'), arguments('"a.py"}'), seq=1)
    claude.send(tool("Read"), tool("Write", "c2"), tool_result())
    result = event("TOOL_CALL_RESULT", toolCallId="c1", content="gone", cotal={"isError": True})
    claude.send_payload(result, arguments(cut, "c2"), seq=2)
    claude.send(finish())
    claude.send(tool("Read"), finish("r2"), runId="r2")
    read, write, again = (each.call for each in take(events, 2) if each.type == "tool_start")
    assert (read.arguments, read.result, read.is_error) == ('{"path":"a.py"}', "gone", True)
    assert (write.arguments, write.is_cut, read.is_cut) == ("", True, False)
    assert (again.id, again.arguments) == ("c1", "")


def test_a_run_that_a_dead_agent_left_open_ends_and_so_does_the_loop(claude, events):
    claude.send(start(), tool("Bash"))
    claude.endpoint.stop()
    assert brief(events)[-2:] == [("tool_end", "Bash"), ("run_end", "lost")]
    assert events.closed


@pytest.mark.parametrize("end", ["close", "stop"])
def test_another_thread_can_end_the_loop(mesh, claude, end):
    me = mesh.endpoint("me")
    events = me.activity("claude")
    threading.Timer(0.05, events.close if end == "close" else me.stop).start()
    assert list(events) == []


def test_a_timeout_in_the_look_up_names_the_agent(mesh):
    gone = mesh.connect("claude")
    me = mesh.connect("me")
    me.wait_for_peer("claude")
    gone.stop()
    eventually(lambda: me.roster()[0].status == "offline")
    for call in (me.activity, lambda name, **options: me.conversation(name).send("hi", **options)):
        with pytest.raises(CotalTimeoutError, match="waiting for 'claude' to be online"):
            call("claude", timeout=0.5)


def test_a_read_once_endpoint_sees_the_agent_leave(mesh, claude):
    with mesh.endpoint("me", read_once=True).activity("claude") as events:
        claude.endpoint.stop()
        assert events.poll(MAX_WAIT) == []
        assert events.closed


def test_an_agent_whose_events_are_off_is_refused(mesh, wire):
    Publisher(mesh, wire, meta={"ai.cotal.events": "off"})
    with pytest.raises(UsageError, match="--no-events"):
        mesh.endpoint("me").activity("claude")


@pytest.mark.mesh(auth=True)
def test_a_credential_needs_a_grant_and_the_error_names_one_that_works(mesh, claude):
    with pytest.raises(PermissionDeniedError, match=r"--allow-subscribe 'events\.local\.>'"):
        mesh.endpoint("me", creds=mesh.mint(read=["general"])).activity("claude")
    claude.send(start())
    for rights in ({"read": ["events.local.>"]}, {"profile": "observer"}):
        with mesh.endpoint("me", creds=mesh.mint(**rights)).activity("claude") as events:
            assert brief(events.poll()) == [("run_start", None)]


@pytest.mark.mesh(auth=True)
@pytest.mark.violates_permissions  # A bearer does not list its grants, so the broker refuses.
def test_a_bearer_with_no_grant_is_refused_and_stays_connected(mesh, claude):
    me = mesh.endpoint("me", bearer=mesh.bearer(owner="u_" + "a" * 26))
    with pytest.raises(PermissionDeniedError, match=f"events.{claude.id}.*cotal actor grant"):
        me.activity(claude.id)
    assert me.unicast(claude.id, "still here").seq


@pytest.mark.mesh(auth=True)
def test_a_person_may_read_only_the_exact_subject_of_their_own_agent(mesh, wire, monkeypatch):
    table = json.loads(json.dumps(_profiles.profiles()))
    for group in table["agent"]["pub_allow"] + table["agent"]["sub_allow"]:
        if group["when"] == "ledger:interactive":
            group["when"] = "always"
    monkeypatch.setattr(_profiles, "profiles", lambda: table)
    owner = "u_" + "a" * 26
    claude = Publisher(mesh, wire, bearer=mesh.bearer(owner=owner))
    claude.send(start())
    me = mesh.endpoint("me", bearer=mesh.bearer(owner=owner, actor="person"))
    with me.activity("claude") as events:
        claude.send(finish())
        assert brief(take(events)) == [("run_start", None), ("run_end", "finished")]


@pytest.mark.mesh(auth=True)
def test_the_events_go_on_after_the_creds_are_minted_again(mesh, claude):
    creds = mesh.mint(read=["events.>"])
    me = mesh.connect("me", creds=creds.path)
    with me.activity("claude") as events:
        fresh = mesh.mint(read=["events.>"])
        fresh.path.replace(creds.path)
        eventually(lambda: me.id == fresh.id)
        claude.send(delta("new creds"), finish())
        assert texts(take(events)) == ["new creds"]


@pytest.mark.mesh(auth=True)
def test_a_tap_that_times_out_after_a_new_mint_is_made_again(mesh, claude, monkeypatch):
    creds = mesh.mint(read=["events.>"])
    me = mesh.connect("me", creds=creds.path)
    add, failures = Taps.add, [CotalTimeoutError("the tap timed out")]

    async def fail_once(*arguments):
        if failures:
            raise failures.pop()
        await add(*arguments)

    with me.activity("claude") as events:
        monkeypatch.setattr(Taps, "add", fail_once)
        fresh = mesh.mint(read=["events.>"])
        fresh.path.replace(creds.path)
        eventually(lambda: me.id == fresh.id)
        claude.send(start(), finish())
        take(events)  # History may give this run, but only a tap can give the next.
        claude.send(delta("live"), finish("r2"), runId="r2")
        assert (texts(take(events)), failures) == (["live"], [])
