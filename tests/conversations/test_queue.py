"""Which question goes when, and to whom, with nobody polling."""

import contextlib
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError
from datetime import datetime, timezone

import pytest

import cotal_sync
from tests.conversations.scripts import Deferring, Paused, Puppet, texts
from tests.support import MAX_WAIT, Seen, echo, eventually, numbers, on_both_meshes


@on_both_meshes
def test_the_queue_moves_while_nobody_polls(mesh, caller, store_location):
    agent, web = mesh.agent("claude"), caller(store=store_location)
    for text in numbers(6):
        web.conversation("claude", id=str(int(text) % 2)).send(text)
    assert texts(agent.wait(6)) == numbers(6)


def test_reading_a_turn_is_enough_to_move_another_processs_queue(mesh, caller):
    agent, gone = mesh.agent("claude", script := Paused()), caller()
    for text in "abc":
        gone.conversation("claude", id=text).send(text)
    gone.stop()
    script.go.set()
    assert [chat.id for chat in caller().conversations(state="queued")] == ["c", "b"]
    assert texts(agent.wait(3)) == list("abc")


def test_a_busy_agent_and_a_long_conversation_keep_nothing_from_a_free_agent(mesh, caller):
    mesh.agent("busy", script := Paused(), role="r")
    web = caller(store=":memory:")
    chat = web.conversation(role="r")
    for text in numbers(600):
        chat.send(text)
    waiting = [web.futures.ask("busy", text) for text in numbers(100)]
    late = web.futures.ask("busy", "late", timeout=1)
    mesh.agent("free", role="r")
    assert web.futures.ask("free", "?").result(MAX_WAIT).text == "answer to: ?"
    assert web.conversation(role="r").ask("!", timeout=MAX_WAIT).sender.name == "free"
    assert isinstance(late.exception(MAX_WAIT), cotal_sync.CotalTimeoutError)
    assert not any(ask.done() for ask in waiting)
    web.stop(), script.go.set()
    assert {type(ask.exception(MAX_WAIT)) for ask in waiting} == {cotal_sync.EndpointStoppedError}


@pytest.mark.parametrize("stamp", [1e300, -1, "now", None])
def test_a_reply_with_an_odd_stamp_starves_nobody(mesh, wire, caller, stamp):
    agent, web = Puppet(mesh), caller()
    first = web.conversation("claude").send("a")
    asker = agent.heard.wait()[0].sender.id
    wire.dm(asker, f"[{agent.code()}] on it", sender=agent.endpoint.id, ts=stamp)
    eventually(first.replies)
    web.conversation("claude").send("b")
    assert agent.heard.wait(2)[1].text.startswith("b")


def test_a_roles_question_goes_to_its_least_busy_holder(mesh, caller):
    script = Deferring()
    agents, web = [mesh.agent(name, script, role="r") for name in ("ann", "ben")], caller()
    for number in range(4):
        web.conversation(role="r").send("?")
        script.requests.wait(number + 1)
        eventually(lambda: {row.status for row in web.roster()} == {"idle"})
    assert [len(agent.received) for agent in agents] == [2, 2]


@on_both_meshes
def test_a_future_is_cancelled_only_if_its_question_never_goes(mesh, caller):
    agent, web = mesh.agent("claude", script := Paused()), caller()
    sent, queued, last = (web.futures.ask("claude", text) for text in "abc")
    eventually(lambda: web.health()["turns"]["queued"] == 2)
    assert (sent.cancel(), queued.cancel()) == (False, True)
    script.go.set()
    assert texts([sent.result(MAX_WAIT), last.result(MAX_WAIT)]) == ["answer to: a", "answer to: c"]
    assert agent.texts == ["a", "c"]
    with pytest.raises(CancelledError):
        queued.result(0)


@on_both_meshes
def test_cancel_says_whether_a_task_can_still_run(mesh, caller):
    web = caller()
    turn = web.conversation(role="r").send("cancelled")
    is_withdrawn = turn.cancel()
    assert (is_withdrawn, turn.state) == (mesh.auth, "cancelled")
    worker = mesh.peer("worker", "ok", role="r")
    web.ask_role("r", "wanted")
    assert worker.texts == (["wanted"] if is_withdrawn else ["cancelled", "wanted"])


def test_an_agent_that_has_failed_rests_while_the_others_work(mesh, caller):
    script = Paused()
    mesh.agent("good", script, role="r")
    limited = mesh.agent("limited", lambda turn: turn.fail("rate_limit"), role="r")
    web = caller()
    turns = [web.conversation(role="r").send(text) for text in numbers(8)]
    eventually(lambda: web.health()["turns"]["failed"] == 2)
    time.sleep(3)  # Its first rest was shorter than this.
    assert len(limited.received) == 2
    script.go.set()
    eventually(lambda: all(turn.done() for turn in turns))
    assert [turn.state for turn in turns].count("done") == 6


@on_both_meshes
def test_a_retry_goes_to_another_holder_with_the_same_mark(mesh, caller):
    first, web = Puppet(mesh, "first", role="r"), caller()
    web.wait_for_peer("first")
    turn = web.conversation(role="r", id="1").send("?", retries=1)
    code = first.code()
    second = Puppet(mesh, "second", role="r")
    first.endpoint.set_condition("overloaded")
    assert second.code() == code
    assert (turn.attempts, turn.peer.name, turn.ended_at) == (2, "second", None)
    first.say(f"[{code} done] the first answer wins")
    assert turn.result(MAX_WAIT).text == "the first answer wins"
    second.say(f"[{code} done] too late")
    eventually(lambda: len(turn.replies()) == 2)
    assert (turn.result().sender.name, turn.peer.name, turn.error) == ("first", "first", None)
    assert turn.created_at < turn.ended_at <= datetime.now(timezone.utc)


def test_retries_ask_a_python_peer_again_after_an_exception_but_not_a_refusal(mesh, caller):
    def handle(dm):
        calls(dm)
        if dm.text == "refused":
            dm.fail("no")
        elif len(calls) < 2:
            raise KeyError
        else:
            dm.reply("yes")

    calls = Seen()
    mesh.connect("bob").on_dm(handle, max_attempts=1)
    chat = caller().conversation("bob")
    assert chat.ask("flaky", retries=1).text == "yes"
    refused = chat.send("refused", retries=3)
    eventually(refused.done)
    assert (type(refused.error), refused.attempts, len(calls)) == (cotal_sync.RemoteError, 1, 3)


def test_questions_queued_for_a_name_go_to_the_agent_that_has_it_now(mesh, caller):
    old, web = mesh.agent("claude", script := Paused()), caller()
    turns = [web.conversation("claude", id=text).send(text) for text in "abc"]
    turns.append(web.conversation(old.id).send("for the old one"))
    script.began.wait()
    web.stop(), old.stop(), script.go.set()
    new, web = mesh.agent("claude"), caller()
    sent, *queued, by_id = (web.turn(turn.id) for turn in turns)
    for turn in (sent, by_id):
        with pytest.raises(cotal_sync.PeerFailedError, match="the agent 'claude' is offline"):
            turn.result(MAX_WAIT)
    assert texts(turn.result(MAX_WAIT) for turn in queued) == ["answer to: b", "answer to: c"]
    assert new.texts == ["b", "c"]


@on_both_meshes
def test_a_follow_up_is_not_stranded_in_the_inbox_of_a_holder_that_has_left(mesh, caller):
    old = mesh.connect("old", role="r")
    old.on_task(echo), old.on_dm(lambda dm: dm.nak(60))
    chat = caller().conversation(role="r")
    chat.ask("first")
    new = mesh.peer("new", "from the new holder", role="r")
    turn = chat.send("follow-up")
    assert turn.peer.id == old.id
    old.stop()
    assert turn.result(MAX_WAIT).text == chat.ask("more").text == "from the new holder"
    assert [message.kind for message in new.received] == ["anycast", "dm"]


def test_a_send_with_a_message_id_is_safe_to_repeat(mesh, caller, store_location):
    agent = mesh.agent("claude")
    webs = [caller(store=store_location) for _ in range(4)]
    turns = []

    def send(web):
        turns.append(web.conversation("claude", id="1").send("?", message_id="request-1"))

    threads = [threading.Thread(target=send, args=(web,)) for web in webs]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    other = webs[0].conversation("claude", id="2").send("other", message_id="request-1")
    other.result(MAX_WAIT), agent.stop()
    send(webs[0])
    assert (len(turns), len(set(turns)), agent.texts) == (5, 1, ["?", "other"])


def test_conversations_and_turns_are_found_again(mesh, caller, store_location):
    mesh.agent("claude", lambda turn: turn.fail() if turn.text == "bad" else "ok")
    web = caller(store=store_location)
    chat = web.conversation("claude", id="long")
    turns = [chat.send(text) for text in numbers(5)]
    turns[-1].result(MAX_WAIT)
    failed = web.conversation("claude", id="failed").send("bad")
    eventually(failed.done)
    web.conversation(role="nobody", id="open").send("?")

    def ids(**options):
        return [each.id for each in web.conversations(**options)]

    assert (ids(), ids(limit=1)) == (["open", "failed", "long"], ["open"])
    assert [ids(state=s) for s in ("done", "failed", "sent")] == [["long"], ["failed"], ["open"]]
    assert web.turn(turns[2].id).conversation == chat
    assert (chat.turns[-1], chat.turns[-2:], chat.turns[1]) == (turns[-1], turns[-2:], turns[1])
    assert (len(chat.turns), list(reversed(chat.turns))) == (5, turns[::-1])
    for call in (lambda: web.turn("none"), lambda: web.turn("\0\ud800")):
        with pytest.raises(cotal_sync.UsageError, match="no turn"):
            call()
    with pytest.raises(ValueError, match="state"):
        web.conversations(state="open")


def test_delete_leaves_no_text_and_ends_a_wait(mesh, caller, tmp_path, background):
    agent, web = mesh.agent("claude", script := Paused()), caller()
    chat = web.conversation("claude", id="secret-id")
    turns = [chat.send("secret " * size) for size in (2000, 1)]
    waiting = background(turns[1].result)
    script.began.wait()
    assert not caller().conversation(role="support", id="secret-id").delete()
    assert caller().conversation("claude", id="secret-id").delete()
    assert isinstance(waiting.exception(MAX_WAIT), cotal_sync.UsageError)
    script.go.set()
    assert web.ask("claude", "other").text == "answer to: other"
    assert (chat.turns, len(agent.received)) == ([], 2)
    assert not any(b"secret" in file.read_bytes() for file in (tmp_path / "web").iterdir())


def test_any_identitys_conversations_expire_by_their_own_ttl(mesh, tmp_path, skip_ahead):
    mesh.agent("claude")
    store = tmp_path / "store.db"
    jobs = [mesh.endpoint(f"job-{ttl}", store=store, conversation_ttl=ttl) for ttl in (1, 1000)]
    for job in jobs:
        job.ask("claude", "?")
    skip_ahead(2)
    mesh.endpoint("service", store=store, conversation_ttl=0.01).ask("claude", "?")
    assert [len(job.conversations()) for job in jobs] == [0, 1]


@on_both_meshes
def test_two_stores_with_one_identity_each_get_only_their_own_replies(mesh, caller, tmp_path):
    mesh.agent("claude")
    webs = [caller(store=tmp_path / f"{name}.db") for name in ("ann", "ben")]
    turns = {text: webs[int(text) % 2].conversation("claude").send(text) for text in numbers(10)}
    for text, turn in turns.items():
        assert turn.result(MAX_WAIT).text == f"answer to: {text}"
        eventually(lambda turn=turn: len(turn.replies()) == 2)
        assert texts(turn.replies()) == ["on it", f"answer to: {text}"]


@on_both_meshes
@pytest.mark.parametrize("fate", ["deleted", "restored"])
def test_a_store_that_was_lost_gives_nobody_an_earlier_answer(mesh, caller, tmp_path, fate):
    mesh.agent("claude", script := Deferring())
    web, folder = caller(), tmp_path / "web"
    web.conversation("claude", id="before the backup").send("0")
    script.requests.wait()[0].finish("for 0")
    eventually(lambda: web.conversations(state="done"))
    web.stop()
    shutil.copytree(folder, tmp_path / "backup")
    web = caller()
    web.conversation("claude", id="1").send("ann's question", message_id="a")
    forgotten = script.requests.wait(2)[1]
    web.stop()
    shutil.rmtree(folder)
    if fate == "restored":
        shutil.copytree(tmp_path / "backup", folder)
    turn = caller().conversation("claude", id="1").send("ben's question")
    request = script.requests.wait(3)[2]
    forgotten.finish("for ann"), request.finish("for ben")
    assert (turn.result(MAX_WAIT).text, texts(turn.replies())) == ("for ben", ["on it", "for ben"])


def test_a_restored_broker_that_repeats_its_sequences_loses_no_reply(mesh, wire, caller):
    agent, web = mesh.agent("claude", identity="claude"), caller()
    for text in numbers(3):
        web.ask("claude", text)
    web.stop(), agent.stop()
    config = wire.api("STREAM.INFO.DM_main")["config"]
    wire.api("STREAM.DELETE.DM_main"), wire.api("STREAM.CREATE.DM_main", config)
    mesh.agent("claude", identity="claude")
    turn = caller().conversation("claude").send("new")
    assert texts(turn.stream(MAX_WAIT)) == ["on it", "answer to: new"]


def test_a_store_outage_is_ridden_out_and_an_error_carries_the_turn(mesh, caller, tmp_path):
    mesh.agent("claude", script := Paused())
    web = caller()
    asks = [web.futures.ask("claude", "?", timeout=seconds) for seconds in (MAX_WAIT, 2)]
    eventually(lambda: sum(web.health()["turns"].values()) == 2)
    with contextlib.closing(sqlite3.connect(tmp_path / "web" / "store.db")) as other:
        other.execute("BEGIN EXCLUSIVE")
        script.go.set()
        error = asks[1].exception(MAX_WAIT)
    assert asks[0].result(MAX_WAIT).text == error.turn.result(MAX_WAIT).text == "answer to: ?"


def test_a_message_id_that_is_used_again_after_a_delete_gets_no_old_answer(mesh, caller):
    mesh.agent("claude")
    web = caller()
    for text in ("ann's", "ben's"):
        chat = web.conversation("claude")
        assert chat.ask(text, message_id="1", timeout=MAX_WAIT).text == f"answer to: {text}"
        assert web.conversation("claude").send(text, message_id="1") == chat.turns[0]
        chat.delete()


@pytest.mark.mesh(auth=True)
def test_delete_withdraws_a_task_that_nobody_has_taken(mesh, caller):
    web = caller()
    chat = web.conversation(role="r")
    chat.send("deleted"), chat.delete()
    worker = mesh.peer("worker", "ok", role="r")
    web.ask_role("r", "wanted")
    assert worker.texts == ["wanted"]


BOT = """
import os, sys, time, cotal_sync
bot = cotal_sync.connect(sys.argv[1], name="bot")
crashes = sys.argv[2] == "crash"
bot.on_dm(lambda dm: time.sleep(60) if crashes else dm.reply(f"after the restart: {dm.text}"))
time.sleep(60)
"""


def test_a_bot_that_crashes_and_restarts_with_a_new_id_still_answers(mesh, caller, cleanup):
    def start(mode):
        bot = subprocess.Popen([sys.executable, "-c", BOT, mesh.link, mode])
        cleanup.callback(bot.wait), cleanup.callback(bot.kill)
        return bot

    first, web = start("crash"), caller()
    web.wait_for_peer("bot", timeout=MAX_WAIT)
    turn, ask = web.conversation("bot").send("turn"), web.futures.ask("bot", "ask")
    eventually(ask.running)
    first.kill(), start("answer")
    answers = turn.result(MAX_WAIT), ask.result(MAX_WAIT)
    assert texts(answers) == ["after the restart: turn", "after the restart: ask"]
