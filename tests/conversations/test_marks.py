"""Whose reply a DM is, and how an agent's turn ends."""

import dataclasses
import json
import time

import pytest

import cotal_sync
from tests.conversations.scripts import Deferring, Puppet, texts
from tests.support import MAX_WAIT, Seen, echo, eventually, on_both_meshes
from tests.support.wire import validate

NOTE = (
    "\n\nReply to me by DM. Begin each DM about this request with [{0}]. Begin the last one, which "
    "holds your whole answer or a question back to me, with [{0} done] instead."
)


@dataclasses.dataclass
class Triage:
    category: str
    urgent: bool


@on_both_meshes
def test_an_answer_that_comes_after_the_agent_went_idle_reaches_its_own_turn(mesh, caller):
    mesh.agent("claude", script := Deferring())
    web = caller()
    turns = [web.conversation("claude", id=text).send(text) for text in "abcd"]
    requests = script.requests.wait(3)
    eventually(lambda: all(turn.state == "sent" for turn in turns[:3]))
    time.sleep(1.5)  # A fourth question would have been sent by now.
    assert [turn.state for turn in turns] == ["sent", "sent", "sent", "queued"]
    requests[0].finish("for a")
    for request in script.requests.wait(4)[:0:-1]:
        request.finish(f"for {request.text}")
    for turn, text in zip(turns, "abcd", strict=True):
        assert turn.result(MAX_WAIT).text == f"for {text}" and turn.confirmed
        assert [(r.text, r.is_final) for r in turn] == [("on it", False), (f"for {text}", True)]


def test_a_question_ends_with_the_note_which_the_application_never_sees(mesh, wire, caller):
    agent, chat = Puppet(mesh), caller().conversation("claude")
    turn = chat.send("why?")
    assert agent.heard.wait()[0].text == "why?" + NOTE.format(agent.code())
    agent.say(f"[{agent.code()} done] because")
    with_data = chat.send("this", data={"n": 1})
    last = agent.heard.wait(2)[1]
    assert (last.parts[-1].text, last.data) == (NOTE.format(agent.code(2)), {"n": 1})
    assert agent.code() != agent.code(2)
    assert (turn.question.text, with_data.question.text) == ("why?", "this")
    assert agent.code() not in chat._repr_html_()
    for *_, message in wire.stored("DM"):
        validate(message)
        assert {part["kind"] for part in message["parts"]} <= {"text", "data"}


def test_a_mark_counts_anywhere_and_in_any_emphasis(mesh, caller):
    agent, chat = Puppet(mesh), caller().conversation("claude")
    for number, (said, shown) in enumerate(
        [
            ("**[{0} done]** yes", "yes"),
            ("[**{0} done**]\n\n    code", "    code"),
            ("\\[{0} done\\]: *yes*", "*yes*"),
            ("yes `[{0} done]`", "yes"),
            ("[{0} DONE] see [sha256] and [{0}]", "see [sha256] and"),
            ('{{"ref": "[{0} done]", "a": 1}}', '{"a": 1}'),
            ('{{"a": "[{0} done] yes"}}', '{"a": "yes"}'),
        ],
        start=1,
    ):
        turn = chat.send("?")
        agent.say(said.format(agent.code(number)))
        assert turn.result(MAX_WAIT).text == shown
    turn = chat.send("?")
    agent.say(data={"ref": f"[{agent.code(8)} done]", "items": ["x"]})
    assert turn.result(MAX_WAIT).data == {"items": ["x"]}


@on_both_meshes
def test_a_dm_that_is_no_turns_reply_goes_to_the_handler_without_its_marks(mesh, caller):
    agent, colleague, web = Puppet(mesh), Puppet(mesh, "billing"), caller()
    dms = web.on_dm(Seen())
    web.start()
    turns = [web.conversation("claude").send(text) for text in "ab"]
    first, second = agent.code(), agent.code(2)
    agent.endpoint.set_status("working")
    colleague.endpoint.unicast(web.id, f"[{first} done] from a peer that was not asked")
    agent.say(f"[{first} done] two [{second} done] turns")
    agent.say("no mark")
    expected = ["from a peer that was not asked", "no mark", "two turns"]
    assert sorted(texts(dms.wait(3))) == expected
    assert [(turn.state, turn.replies()) for turn in turns] == [("sent", [])] * 2


def test_an_unknown_mark_is_a_plain_dm(mesh, caller):
    agent, web = Puppet(mesh), caller().start()
    chat = web.conversation("claude", id="1")
    chat.send("?")
    code = agent.code()
    chat.delete()
    agent.say(f"[{code} done] too late")
    assert web.receive(MAX_WAIT).text == "too late"


@on_both_meshes
def test_a_bare_done_mark_makes_the_reply_before_it_the_result_and_late_ones_join(mesh, caller):
    agent, web = Puppet(mesh), caller()
    turn = web.conversation("claude").send("?")
    for text in ("[{0}] looking", "[{0}] the answer", "[{0} done]"):
        agent.say(text.format(agent.code()))
    assert turn.result(MAX_WAIT).text == "the answer"
    agent.say(f"[{agent.code()} done] on second thoughts")
    found = caller().turn(turn.id)
    assert texts(found.replies()) == ["looking", "the answer", "on second thoughts"]
    assert (found.result().text, texts(found)) == ("the answer", ["looking", "the answer"])


@on_both_meshes
@pytest.mark.parametrize("bare_done", [False, True])
def test_an_unmarked_answer_is_asked_for_again(mesh, caller, bare_done):
    agent = Puppet(mesh)
    turn = caller().conversation("claude").send("Refund order 17")
    agent.say(f"[{agent.code()}] on it")
    agent.say("refunded")
    if bare_done:
        agent.say(f"[{agent.code()} done]")
    assert agent.heard.wait(2)[1].text == (
        'I have no final answer yet to my request that begins "Refund order 17". When you have it, '
        f"send me all of it in one DM that begins with [{agent.code()} done], even if you have "
        "sent it before. If you are still working on it, do not reply."
    )
    agent.say(f"[{agent.code()} done] refunded")
    assert texts(turn.stream(MAX_WAIT)) == ["on it", "refunded"]


@on_both_meshes
def test_a_model_that_ignores_the_note_fails_at_once_and_works_without_marks(mesh, wire, caller):
    agent, web = mesh.agent("claude", ignores_note=True), caller()
    with pytest.raises(cotal_sync.PeerFailedError, match="marks=False"):
        web.ask("claude", "marked", timeout=MAX_WAIT)
    turns = [web.conversation("claude", marks=False).send(text) for text in "ab"]
    assert turns[1].state == "queued"
    for turn, text in zip(turns, "ab", strict=True):
        assert texts(turn.stream(MAX_WAIT)) == ["on it", f"answer to: {text}"]
        assert not turn.confirmed
    sent = [message["parts"] for *_, message in wire.stored("DM") if message["to"] == agent.id]
    assert sent[-2:] == [[{"kind": "text", "text": text}] for text in "ab"]


def test_a_silent_agent_is_reminded_after_a_minute_and_twice_at_most(mesh, caller, skip_ahead):
    agent, web = Puppet(mesh), caller()
    turns = [web.conversation("claude").send(text) for text in "abcd"]
    agent.heard.wait(3)
    for seconds, messages in [(50, 3), (11, 6), (61, 9), (61, 10)]:
        # The minute runs from a message's receipt, so each must be committed before the skip.
        eventually(lambda: all(turn._poll().phase != "sending" for turn in turns))
        assert not any(turn.done() for turn in turns)
        skip_ahead(seconds)
        agent.heard.wait(messages)
        time.sleep(0.4)
        assert len(agent.heard) == messages
    assert agent.heard[-1].text.startswith("d\n")  # Those that it ignores hold up no other.
    agent.say(f"[{agent.code()} done] at last")
    assert turns[0].result(MAX_WAIT).text == "at last"


@on_both_meshes
def test_an_answer_outranks_a_failure_and_a_departure_that_nobody_watched(mesh, caller):
    agent, web = Puppet(mesh), caller()
    turn = web.conversation("claude").send("?")
    web.stop()
    agent.say(f"[{agent.code()} done] yes")
    agent.endpoint.set_condition("rate_limit")
    agent.endpoint.stop()
    found = caller().turn(turn.id)
    assert (found.state, found.result().text, found.error) == ("done", "yes", None)


@on_both_meshes
def test_a_plain_message_to_the_agent_spoils_no_turn(mesh, caller):
    agent, web = mesh.agent("claude"), caller()
    dms = web.on_dm(Seen())
    web.start()
    web.unicast(agent.id, "plain")
    assert texts(web.conversation("claude").send("asked")) == ["on it", "answer to: asked"]
    assert texts(dms.wait(2)) == ["on it", "answer to: plain"]


@on_both_meshes
def test_an_old_connector_that_ties_nothing_gives_the_right_answers(mesh, caller):
    mesh.agent("claude", old_connector=True)
    web = caller().start()
    asks = [web.futures.ask("claude", text) for text in "abc"]
    assert texts(ask.result(MAX_WAIT) for ask in asks) == [f"answer to: {t}" for t in "abc"]


@on_both_meshes
def test_an_agent_that_takes_a_task_meant_for_workers_is_asked_for_its_answer(mesh, wire, caller):
    worker, web = mesh.connect("worker", role="r"), caller()
    web.wait_for_peer("worker")
    ask = web.futures.ask_role("r", "?")
    eventually(lambda: wire.state("TASK")["messages"])
    worker.stop()
    mesh.agent("claude", lambda turn: time.sleep(0.2) or (turn.say("on it") and "yes"), role="r")
    assert ask.result(MAX_WAIT).text == "yes"


def test_a_python_worker_sees_no_note(mesh, caller):
    turn = caller().conversation(role="r").send("text", data=[1])
    worker = mesh.connect("worker", role="r")
    task = worker.receive(MAX_WAIT)
    assert (task.text, task.data, len(task.message.parts)) == ("text", [1], 2)
    echo(task)
    assert turn.result(MAX_WAIT).text == "text"


@on_both_meshes
def test_returns_gives_the_type_and_sends_back_what_does_not_fit(mesh, caller):
    answers = iter(
        ["It is billing.", '{"category": 3}', '```json\n{"category": "a", "urgent": true}\n```']
    )
    agent, web = mesh.agent("claude", lambda turn: next(answers)), caller()
    turn = web.conversation("claude", id="1").send("Triage this", returns=Triage)
    web.stop()  # Another process, which has no such type, checks the answer.
    reply = caller().turn(turn.id).result(MAX_WAIT)
    assert (reply.data, reply.data_as(Triage)) == (
        {"category": "a", "urgent": True},
        Triage("a", True),
    )
    assert "not JSON" in agent.texts[1] and "does not fit" in agent.texts[2]
    with pytest.raises(cotal_sync.UsageError, match="data_as"):
        _ = reply.value


def test_returns_puts_the_schema_in_the_note_and_gives_up_after_two_corrections(mesh, caller):
    agent, web = Puppet(mesh), caller()
    ask = web.futures.ask("claude", "?", returns=Triage)
    schema = json.loads(agent.heard.wait()[0].text.rpartition("JSON schema: ")[2])
    assert "urgent" in json.dumps(schema)
    for number in (1, 2, 3):
        agent.say(f'[{agent.code(number)} done] {{"category": "a", "urgent": "no"}}')
    error = ask.exception(MAX_WAIT)
    assert (type(error), error.path) == (cotal_sync.DataMismatchError, "data['urgent']")
    assert (len(agent.heard), error.turn.state) == (3, "failed")

    ask = web.futures.ask("claude", "?", returns=Triage)
    agent.say(f'{{"mark": "[{agent.code(4)} done]", "category": "a", "urgent": false}}')
    assert ask.result(MAX_WAIT).value == Triage("a", False)


def test_returns_checks_a_python_peers_answer_too(mesh, caller):
    mesh.connect("bob").on_dm(echo)
    web = caller()
    for ask in (lambda **o: web.ask("bob", **o), web.conversation("bob").ask):
        assert ask(data=Triage("a", True), returns=Triage).value == Triage("a", True)
        with pytest.raises(cotal_sync.DataMismatchError, match="category"):
            ask(data={"urgent": True}, returns=Triage)
    assert web.futures.ask("bob", "x", returns=Triage).exception(MAX_WAIT).code == "data-mismatch"


def test_an_integer_that_an_agent_would_round_is_refused(mesh, caller):
    agent, web = mesh.agent("claude", role="r"), caller()
    for ask in (lambda **o: web.ask("claude", **o), web.conversation(role="r").send):
        with pytest.raises(ValueError, match=r"data\['id'\]"):
            ask(data={"id": 2**60 + 1})
    assert (agent.received, web.conversations()) == ([], [])
