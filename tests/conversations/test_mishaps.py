"""Turns that meet something unusual, and must still end with their own answer."""

import asyncio
import contextlib
import json
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import cotal_sync
from cotal_sync._store import turns
from cotal_sync._turns import follower, passes
from tests.conversations.scripts import Paused, Puppet, texts
from tests.support import MAX_WAIT, Seen, eventually, listen, numbers, on_both_meshes


def test_a_wait_keeps_its_timeout_while_another_thread_is_held_up_in_until(mesh, caller):
    mesh.agent("claude", script := Paused())
    testing, finish = threading.Event(), threading.Event()

    def until(reply):
        testing.set()
        return finish.wait(MAX_WAIT)

    turn = caller().conversation("claude", until=until).send("?")
    assert testing.wait(MAX_WAIT)
    with pytest.raises(cotal_sync.NoReplyError):
        turn.result(timeout=0.1)
    finish.set()
    assert turn.result(MAX_WAIT).text == "on it"
    script.go.set()


def test_until_tests_the_replies_of_a_retry(mesh, caller):
    def handle(dm):
        calls(dm)
        if len(calls) < 2:
            raise KeyError
        dm.reply("yes")

    calls = Seen()
    mesh.connect("bob").on_dm(handle, max_attempts=1)
    chat = caller().conversation("bob", until=lambda reply: reply.text == "yes")
    assert chat.ask("?", retries=1, timeout=MAX_WAIT).text == "yes"


@on_both_meshes
def test_a_message_id_that_is_used_again_after_a_delete_gets_its_own_answer(mesh, caller):
    mesh.agent("claude")
    chat = caller().conversation("claude", id="user-5")
    chat.ask("old", message_id="1")
    chat.delete()
    turn = chat.send("new", message_id="1")
    assert texts(turn.stream(MAX_WAIT)) == ["on it", "answer to: new"]


def test_unmarked_dms_about_other_things_do_not_fail_a_turn_that_is_put_aside(mesh, caller):
    agent = Puppet(mesh)
    turn = caller().conversation("claude").send("?")
    agent.say("about something else")
    agent.heard.wait(2)  # It reads this reminder, and says nothing since it is not ready.
    agent.endpoint.set_status("working"), agent.endpoint.set_status("idle")
    time.sleep(1.5)
    assert not turn.done()
    agent.say("about something else again")
    agent.say(f"[{agent.code(3)} done] yes")
    assert turn.result(MAX_WAIT).text == "yes"


def test_an_answer_nested_too_deeply_to_store_stops_no_other_turn(mesh, caller):
    mesh.agent("deep", lambda turn: "[" * 99 + "]" * 99), mesh.agent("claude")
    web = caller()
    with pytest.raises(cotal_sync.DataMismatchError):
        web.ask("deep", "?", returns=list, timeout=MAX_WAIT)
    assert web.ask("claude", "?", timeout=MAX_WAIT).text == "answer to: ?"


def test_a_schema_that_cannot_be_checked_stops_no_other_turn(mesh, caller):
    pydantic = pytest.importorskip("pydantic")

    class Person(pydantic.BaseModel):
        name: str = pydantic.Field(pattern=r"^\p{L}+$")  # Python's re has no \p.

    mesh.agent("claude", lambda turn: '{"name": "Zoë"}')
    web = caller()
    assert web.ask("claude", "?", returns=Person, timeout=MAX_WAIT).value == Person(name="Zoë")


def test_a_bare_done_mark_never_makes_another_holders_progress_the_result(mesh, caller):
    first, web = Puppet(mesh, "first", role="r"), caller()
    web.wait_for_peer("first")
    turn = web.conversation(role="r").send("?", retries=1)
    code = first.code()
    second = Puppet(mesh, "second", role="r")
    first.endpoint.set_condition("overloaded")
    second.say(f"[{code}] the answer")
    first.say(f"[{code}] back at work")
    second.say(f"[{code} done]")
    assert turn.result(MAX_WAIT).text == "the answer"


def test_an_ask_that_repeats_a_send_and_times_out_leaves_the_question_queued(mesh, caller):
    agent, web = mesh.agent("claude", script := Paused()), caller()
    web.conversation("claude").send("first")
    chat = web.conversation("claude", id="1")
    chat.send("second", message_id="a")
    with pytest.raises(cotal_sync.NoReplyError):
        chat.ask("second", message_id="a", timeout=0.1)
    script.go.set()
    assert texts(agent.wait(2, MAX_WAIT)) == ["first", "second"]


def test_a_send_that_repeats_an_ask_which_timed_out_queues_the_question(mesh, caller):
    agent, web = mesh.agent("claude", script := Paused()), caller()
    web.conversation("claude").send("first")
    chat = web.conversation("claude", id="1")
    with pytest.raises(cotal_sync.NoReplyError):
        chat.ask("second", message_id="a", timeout=0.3)
    chat.send("second", message_id="a")
    script.go.set()
    assert texts(agent.wait(2, MAX_WAIT)) == ["first", "second"]


def test_threads_that_begin_a_conversation_together_share_it(mesh, caller):
    chat = caller().conversation("local.silent")
    with ThreadPoolExecutor(4) as pool:
        sent = set(pool.map(chat.send, numbers(4)))
    assert set(chat.turns) == sent


def test_a_condition_nested_too_deeply_to_store_still_fails_the_turn(mesh, wire, caller):
    agent = Puppet(mesh)
    turn = caller().conversation("claude").send("?")
    detail = json.loads("[" * 98 + "]" * 98)
    row = wire.get("presence", agent.endpoint.id)
    row["condition"] = {"code": "failed", "since": 1, "detail": detail}
    # The agent's own heartbeat writes over the row, so it is put again at each look.
    eventually(lambda: wire.put("presence", agent.endpoint.id, row) and turn.done())
    assert turn.error.condition.code == "failed"


def test_the_retry_of_a_long_ask_keeps_its_place_in_the_conversation(
    mesh, caller, skip_ahead, tmp_path
):
    def handle(dm):
        heard(dm)
        if len(heard) == 1:
            go.wait(MAX_WAIT)
            raise KeyError
        dm.reply("yes")

    def is_known_to_be_waited_for():
        with contextlib.closing(sqlite3.connect(tmp_path / "store.db", timeout=MAX_WAIT)) as store:
            query = "SELECT 1 FROM cotal_turns WHERE wanted_until > ?"
            return store.execute(query, [time.time()]).fetchall()

    heard, go = Seen(), threading.Event()
    mesh.connect("bob").on_dm(handle, max_attempts=1)
    chat = caller(store=tmp_path / "store.db").conversation("bob")
    with ThreadPoolExecutor() as pool:
        pool.submit(chat.ask, "first", retries=1, timeout=2 * MAX_WAIT)
        heard.wait()
        chat.send("second")
        skip_ahead(20)
        eventually(is_known_to_be_waited_for)
        go.set()
    assert texts(heard.wait(3)) == ["first", "first", "second"]


def test_a_change_that_follows_a_delete_is_news_to_other_processes(mesh, caller, store_location):
    web = caller(store=store_location)
    kept, deleted = (web.conversation("local.silent", id=name).send("?") for name in "ab")
    store = web._sessions.running().store
    last_seen = max(store.read(lambda tx: turns.changed_since(tx, None)).values())
    deleted.conversation.delete()
    kept.cancel()
    assert list(store.read(lambda tx: turns.changed_since(tx, last_seen))) == [kept.id]


@pytest.mark.mesh(auth=True)
@pytest.mark.parametrize("by_database", [False, True])
def test_a_dm_that_cannot_be_recorded_is_a_plain_dm_and_stops_no_turn(
    mesh, caller, store_location, monkeypatch, by_database
):
    def put_reply(tx, turn_id, seq, envelope):
        store_reply(tx, turn_id, seq, envelope)
        if "poison" in json.dumps(envelope):
            tx.execute("INSERT INTO cotal_rests (scope) VALUES (NULL)") if by_database else 1 / 0

    store_reply = turns.put_reply
    monkeypatch.setattr(turns, "put_reply", put_reply)
    bob, web = mesh.connect("bob"), caller(store=store_location)
    warnings = listen(web, "warning")
    turn = web.conversation("bob").send("?")
    question = bob.receive(MAX_WAIT)
    question.reply("poison"), question.reply("good")
    assert turn.result(MAX_WAIT).text == "good"
    assert [reply.text for reply in turn.replies()] == ["good"]
    assert web.receive(MAX_WAIT).text == "poison"
    warnings.wait_for_code("store-failed")


def test_a_question_that_cannot_be_sent_holds_up_no_other(mesh, caller, monkeypatch):
    def content_of(tx, turn_id):
        return 1 / 0 if "poison" in (content := read_content(tx, turn_id)) else content

    read_content = turns.content_of
    monkeypatch.setattr(turns, "content_of", content_of)
    mesh.agent("claude")
    web = caller()
    stuck = web.conversation("claude").send("poison")
    assert web.conversation("claude").ask("good", timeout=MAX_WAIT).text == "answer to: good"
    assert (stuck.state, stuck.attempts) == ("queued", 0)


def test_a_queued_question_that_the_broker_refuses_fails_and_holds_up_no_other(mesh, caller):
    mesh.agent("claude", script := Paused())
    chat = caller().conversation("claude")
    first = chat.send("first")
    # The text and the note fit the broker's limit, but not with the rest of the envelope.
    refused, last = chat.send("x" * (2**20 - 300)), chat.send("last")
    script.go.set()
    with pytest.raises(cotal_sync.NotSentError, match="the broker's limit"):
        refused.result(MAX_WAIT)
    assert first.result(MAX_WAIT) and last.result(MAX_WAIT)


def test_a_send_that_the_broker_refuses_leaves_no_turn(mesh, caller):
    mesh.agent("claude")
    chat = caller().conversation("claude", id="1")
    with pytest.raises(cotal_sync.MessageTooLargeError):
        chat.send("x" * (2**20 - 300))
    assert chat.turns == []
    assert chat.ask("next", timeout=MAX_WAIT).text == "answer to: next"


def test_a_turn_is_never_saved_in_a_form_that_cannot_be_read(mesh, caller):
    def spoil(tx):
        record = turns.get(tx, turn.id)
        record.last_ts = "soon"
        turns.save(tx, record)

    web = caller()
    turn = web.conversation("local.silent").send("?")
    with pytest.raises(ValueError, match="last_ts"):
        web._sessions.running().store.write(spoil)
    assert web.turn(turn.id).state == "sent"


def test_a_message_id_gives_no_other_question_the_first_ones_answer(mesh, caller):
    mesh.agent("claude")
    chat = caller().conversation("claude", id="1")
    first = chat.send("first", message_id="a")
    with pytest.raises(cotal_sync.UsageError, match="another question"):
        chat.send("second", message_id="a")
    assert chat.turns == [first] == [chat.send("first", message_id="a")]


def test_a_stream_that_begins_while_the_store_fails_gets_the_replies_so_far(
    mesh, caller, background, monkeypatch
):
    def run(store, given):
        if turn.id in given.to_check.keys() - given.to_report and not first_reply:
            first_reply(background(next, turn.stream(MAX_WAIT)))
            watches.wait(2)
            raise cotal_sync.StoreError("the regular check of the watched turns has failed")
        return run_pass(store, given)

    first_reply, watches = Seen(), Seen()
    run_pass, watch = passes.run, follower.Follower.watch
    monkeypatch.setattr(follower.Follower, "watch", lambda *args: watches(watch(*args)))
    monkeypatch.setattr(follower, "WANTED_FOR", 0.3)  # So that check comes often.
    bob = mesh.connect("bob")
    turn = caller().conversation("bob").send("?")
    question = bob.receive(MAX_WAIT)
    question.progress("on it")
    eventually(turn.replies)
    monkeypatch.setattr(passes, "run", run)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(turn.result, MAX_WAIT)
        assert first_reply.wait()[0].result(MAX_WAIT / 2).text == "on it"
        question.reply("done")
    assert result.result().text == "done"


def test_ctrl_c_withdraws_a_send_while_a_queued_question_waits_for_the_broker(
    mesh, caller, proxy, cleanup
):
    # A shell starts a background job with SIGINT ignored, and Python then installs no handler.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    cleanup.callback(signal.signal, signal.SIGINT, previous)
    bob, web = mesh.connect("bob"), caller(servers=proxy.url, timeout=MAX_WAIT)
    errors, drops = listen(web, "error"), listen(web, "connection")
    chat = web.conversation(bob.id)
    first, second = chat.send("first"), chat.send("second")
    proxy.to_broker = lambda frame: b"second" not in frame.body
    first.cancel()
    eventually(lambda: any(b"second" in frame.body for frame in proxy.sent))
    drops.clear()
    proxy.cut(refuse=True)
    drops.wait()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        web.unicast(bob.id, "interrupted")
    proxy.to_broker = lambda frame: True
    proxy.resume()
    eventually(lambda: second.state == "sent")
    web.unicast(bob.id, "last")
    assert [bob.receive(MAX_WAIT).text for _ in range(3)] == ["first", "second", "last"]
    assert not errors


def test_a_wait_that_ends_while_the_follower_is_held_up_has_no_more_sent(
    mesh, caller, cleanup, monkeypatch
):
    async def look_for(peers):
        is_held.set()
        while not may_go_on.is_set():
            await asyncio.sleep(0.01)

    is_held, may_go_on = threading.Event(), threading.Event()
    cleanup.callback(may_go_on.set)
    proceed = threading.Semaphore(1)
    cleanup.callback(proceed.release, 3)
    agent = mesh.agent("claude", lambda turn: proceed.acquire(timeout=MAX_WAIT) and "ok", role="l")
    web, sibling = caller(), caller()
    web.wait_for_peer("claude")
    answers = web.batch("l", list("abc")).as_completed(MAX_WAIT)
    next(answers)
    agent.wait(2)
    monkeypatch.setattr(web._sessions.running().engine.agents, "look_for", look_for)
    assert is_held.wait(MAX_WAIT)
    answers.close()
    proceed.release(3)
    sibling.ask_role("l", "later", timeout=MAX_WAIT)
    assert agent.texts == ["a", "b", "later"]


def test_a_wait_ends_though_the_clock_went_back_and_the_newest_turn_was_deleted(
    mesh, caller, skip_ahead
):
    bob, web = mesh.connect("bob"), caller()
    turn = web.conversation("bob").send("?")
    question = bob.receive(MAX_WAIT)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(turn.result, MAX_WAIT)
        skip_ahead(1000)
        newest = web.conversation("bob")
        newest.send("later")
        skip_ahead(-1000)
        newest.delete()
        time.sleep(0.3)  # The wait has begun by now.
        question.reply("yes")
        assert result.result(MAX_WAIT / 2).text == "yes"
