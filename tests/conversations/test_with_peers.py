"""Conversations and asks with Python peers, which tie every reply."""

import os
import time
from pathlib import Path

import pytest

import cotal_sync
from tests.support import MAX_WAIT, Seen, echo, eventually, on_both_meshes
from tests.support.wire import validate


def work(question):
    question.progress("reading")
    question.progress(data={"share": 0.5})
    question.reply(f"done: {question.text}")


@on_both_meshes
def test_a_turn_ends_at_the_first_reply_that_is_not_progress(mesh, wire, caller, store_location):
    mesh.connect("bob").on_dm(work)
    web = caller(store=store_location)
    chat = web.conversation("bob")
    turns = [chat.send(text) for text in "ab"]
    for turn, text in zip(turns, "ab", strict=True):
        assert [(reply.text, reply.data) for reply in turn.stream(MAX_WAIT)] == [
            ("reading", None),
            ("", {"share": 0.5}),
            (f"done: {text}", None),
        ]
    assert chat.turns == turns and chat.id is None
    assert web.ask("bob", "c").text == "done: c"
    for *_, message in wire.stored("DM"):
        validate(message)


@on_both_meshes
def test_only_tied_dms_from_the_peer_count_and_the_rest_are_not_lost(mesh, wire, caller):
    bob, web = mesh.connect("bob"), caller().start()
    turn = web.conversation("bob").send("?")
    question = bob.receive(MAX_WAIT)
    assert (question.context_id, question.seq) == (turn.question.context_id, 1)
    wire.dm(web.id, "a stranger", replyTo=turn.id, contextId=question.context_id)
    bob.unicast(web.id, "untied")
    with pytest.raises(cotal_sync.NoReplyError, match="not tied") as waited:
        turn.result(2)
    assert waited.value.reason == "untied"
    question.reply("the answer"), question.reply("once more")
    assert turn.result(MAX_WAIT).text == "the answer"
    others = web.on_dm(Seen())
    assert sorted(dm.text for dm in others.wait(3)) == ["a stranger", "once more", "untied"]


@on_both_meshes
@pytest.mark.parametrize("reads_dms", [True, False])
def test_a_role_conversation_stays_with_its_holder_if_that_reads_dms(mesh, caller, reads_dms):
    worker, got = mesh.connect("worker", role="r"), Seen()
    worker.on_task(lambda task: (got(task), work(task)))
    if reads_dms:
        worker.on_dm(lambda dm: (got(dm), work(dm)))
    chat = caller().conversation(role="r", id="job")
    turns = [chat.send(text) for text in "ab"]
    assert [turn.result(MAX_WAIT).text for turn in turns] == ["done: a", "done: b"]
    assert [message.kind for message in got] == ["anycast", "dm" if reads_dms else "anycast"]


@on_both_meshes
def test_an_error_reply_raises_in_an_ask_and_in_a_turn(mesh, caller):
    error = {"kind": "cotal-sync.error", "type": "KeyError"}
    mesh.connect("bob").on_dm(lambda dm: dm.reply("no such\x1b card", parts=[error]))
    web = caller()
    for ask in (web.conversation("bob").ask, lambda text: web.ask("bob", text)):
        with pytest.raises(cotal_sync.RemoteError, match=r"^no such\\x1b card$") as failure:
            ask("?")
        assert failure.value.type == "KeyError"


@on_both_meshes
def test_no_reply_says_what_presence_knows(mesh, caller):
    bob, gone = mesh.connect("bob", role="reviewer"), mesh.connect("gone")
    web = caller()
    web.wait_for_peer("gone")
    gone.stop()
    bob.set_status("working")
    eventually(lambda: [row.status for row in web.roster()] == ["working", "offline"])
    asks = [
        web.futures.ask_role("reveiwer", "?", timeout=2),
        web.futures.ask_role("bob", "?", timeout=2),
        web.futures.ask_role("reviewer", "?", timeout=2),
        web.futures.ask(gone.id, "?", timeout=2),
        web.futures.ask("bob", "?", timeout=2),
    ]
    errors = [ask.exception(MAX_WAIT) for ask in asks]
    assert [e.reason for e in errors] == ["no-holder", "no-holder", "queued", "offline", "working"]
    assert "did you mean 'reviewer'" in str(errors[0]) and "ask it by name" in str(errors[1])


def test_sending_handling_and_quick_asks_touch_no_disk(mesh):
    bob, web = (mesh.endpoint(name, store=None, role=name) for name in ("bob", "web"))
    bob.on_dm(work), bob.on_task(echo), web.on_dm(Seen())
    bob.start(), web.start()
    assert web.ask("bob", "x").text == "done: x" and web.ask_role("bob", "y").text == "y"
    assert web.conversation("bob", id="never sent").turns == []
    assert not Path(os.environ["XDG_STATE_HOME"]).exists()


def test_two_meshes_and_two_credentials_do_not_see_each_others_conversations(make_mesh, tmp_path):
    meshes = [make_mesh(), make_mesh(), auth := make_mesh(auth=True), auth]
    for number, mesh in enumerate(meshes):
        chat = mesh.endpoint("web", store=tmp_path / "one.db").conversation("local.bob", id="1")
        chat.send(data=number)
        assert [turn.question.data for turn in chat.turns] == [number]


def test_an_open_mesh_is_the_same_at_another_address(mesh, proxy, caller):
    turn = caller().conversation("local.bob", id="1").send("?")
    assert caller(servers=proxy.url).conversation("local.bob", id="1").turns == [turn]


def test_finished_conversations_expire_and_unfinished_ones_do_not(mesh, caller, store_location):
    mesh.connect("bob").on_dm(echo)
    web = caller(store=store_location, conversation_ttl=0.05)
    finished, waiting = web.conversation("bob", id="a"), web.conversation("local.silent", id="b")
    waiting.send("?"), finished.ask("?")
    time.sleep(0.1)
    web.conversation("bob").ask("a send is what tidies up")
    assert (len(finished.turns), len(waiting.turns)) == (0, 1)


def test_an_unfinished_conversation_expires_after_30_days(mesh, caller, store_location):
    web = caller(store=store_location, conversation_ttl=0.01)
    silent = web.conversation("local.silent", id="a")
    silent.send("?")
    store = web._sessions.running().store

    def send_after(days):
        change = "UPDATE cotal_conversations SET updated_at = ?"
        store.write(lambda tx: tx.execute(change, [tx.now - days * 86400]))
        web.conversation("local.other").send("a send is what tidies up")
        return len(silent.turns)

    assert [send_after(days) for days in (1, 29, 31)] == [1, 1, 0]


@pytest.mark.usefixtures("quick_misses")
def test_any_text_is_an_id_and_bad_calls_leave_no_turn(mesh, caller, store_location):
    mesh.connect("bob").on_dm(echo)
    web, odd = caller(store=store_location), "'; DROP TABLE %s ? \0 \ud800 é"
    chat = web.conversation("bob", id=odd)
    assert chat.ask(odd).text == odd
    for call, error in [
        (web.conversation, TypeError),
        (lambda: web.conversation("bob", role="r"), TypeError),
        (lambda: web.conversation("bob", id=17), TypeError),
        (lambda: web.conversation("bob", id=""), ValueError),
        (lambda: chat.send(), ValueError),
        (lambda: chat.turns[0].stream(after="3"), TypeError),
        (lambda: chat.send("x", until="done"), TypeError),
        (lambda: chat.send("x" * (1 << 20)), cotal_sync.MessageTooLargeError),
        (lambda: chat.send("é" * 600_000), cotal_sync.MessageTooLargeError),
        (lambda: web.conversation("nobody").send("x"), cotal_sync.UnknownPeerError),
    ]:
        with pytest.raises(error):
            call()
    assert len(web.conversation("bob", id=odd).turns) == 1


def test_a_transcript_shows_everything_and_escapes_it(mesh, caller):
    long = "word " * 500
    mesh.connect("<bob>").on_dm(lambda dm: (dm.progress(data=["<i>"]), dm.reply(f"<img>\n{long}")))
    web = caller()
    chat = web.conversation("<bob>", id="<script>")
    reply = chat.ask("<b>why?")
    for shown in (chat, chat.turns[0], reply, web.ask("<bob>", "?")):
        page = shown._repr_html_()
        assert "&lt;img&gt;" in page and long.strip() in page
        assert not any(tag in page for tag in ("<img", "<bob", "<script", "<b>why", "<i>"))
    assert "&lt;b&gt;why?" in chat._repr_html_() and "&lt;i&gt;" in chat._repr_html_()


@on_both_meshes
@pytest.mark.parametrize("next_name", ["first", "second"])
def test_a_task_that_fails_after_its_progress_is_answered_by_the_next_holder(
    mesh, caller, next_name
):
    first = mesh.connect("first", role="crew")
    first.on_dm(work)
    web = caller()
    chat = web.conversation(role="crew")
    turn = chat.send("a")
    task = first.receive(MAX_WAIT)
    first_id = first.id
    task.progress("on it")
    assert next(iter(turn)).text == "on it"
    first.stop()
    login = {"creds": mesh.mint(role="crew")} if mesh.auth else {"identity": "another"}
    second = mesh.connect(next_name, role="crew", **login)
    second.on_dm(lambda dm: dm.reply("by DM"))
    second.on_task(lambda task: task.reply("by task"))
    replies = [(reply.text, reply.sender.id) for reply in turn.stream(MAX_WAIT)]
    assert replies == [("on it", first_id), ("by task", second.id)]
    assert chat.ask("b").text == "by DM"
    second.unicast(web.id, "the first that is no reply")
    assert web.receive(MAX_WAIT).text == "the first that is no reply"


def test_on_an_open_mesh_a_namesakes_dm_is_left_to_the_handler(mesh, caller):
    bob, web = mesh.connect("bob"), caller().start()
    others = web.on_dm(Seen())
    turn = web.conversation(bob.id).send("?")
    question = bob.receive(MAX_WAIT)
    bob.stop()
    namesake = mesh.connect("bob")
    namesake.unicast(question.sender.id, "mine", reply_to=turn.id, context_id=question.context_id)
    assert (others.wait()[0].text, turn.replies()) == ("mine", [])


def test_a_peer_of_another_owner_is_not_answered_for_by_a_namesake_of_ours(mesh):
    ours, theirs = "u_" + "a" * 26, "u_" + "b" * 26
    desk = mesh.connect("desk", owner=theirs)
    namesake = mesh.connect("desk", owner=ours)
    ann = mesh.connect("ann", owner=ours)
    others = ann.on_dm(Seen())
    asking = ann.futures.ask(desk.id, "?", timeout=MAX_WAIT)
    question = desk.receive(MAX_WAIT)
    desk.stop()
    eventually(lambda: [peer.status for peer in ann.roster()].count("offline") == 1)
    namesake.unicast(ann.id, "mine", reply_to=question.id, context_id=question.context_id)
    assert (others.wait()[0].text, asking.done()) == ("mine", False)
