"""``progress()``: who gets it, and what a stream of it costs."""

import pytest

from cotal_sync import MessageTooLargeError
from tests.support import MAX_WAIT, eventually

TOKENS = [f"token{n} " for n in range(2000)]


def stream_tokens(question):
    for token in TOKENS:
        question.progress(token)
    question.reply("the whole answer")


def test_a_stream_arrives_token_by_token_in_a_few_messages(mesh, wire):
    mesh.connect("bot").on_dm(stream_tokens)
    turn = mesh.endpoint("me").conversation("bot").send("?")
    replies = list(turn.stream(MAX_WAIT))
    assert [reply.text for reply in replies] == [*TOKENS, "the whole answer"]
    assert not any(reply.is_restart for reply in replies)
    assert len(wire.stored("DM")) < len(TOKENS) / 50


def test_the_asker_can_tell_that_a_retry_has_begun_the_stream_again(mesh):
    def answer(question):
        for token in "abc":
            question.progress(token)
        if question.attempt == 1:
            raise RuntimeError
        question.reply("abc")

    bot = mesh.connect("bot")
    bot.on("error", lambda _: None)
    bot.on_dm(answer, backoff=0)
    turn = mesh.endpoint("me").conversation("bot").send("?")
    for replies in (turn.stream(MAX_WAIT), turn.stream(MAX_WAIT)):
        shown = [f"|{reply.text}" if reply.is_restart else reply.text for reply in replies]
        assert shown == ["a", "b", "c", "|a", "b", "c", "abc"]


def report_steps(question):
    for step in ("a", "b", "ready", "c"):  # The last three share a DM.
        question.progress(step)
    question.reply("done")


def test_a_stream_goes_on_after_any_report(mesh):
    mesh.connect("bot").on_dm(report_steps)
    turn = mesh.endpoint("me").conversation("bot").send("?")
    replies = list(turn.stream(MAX_WAIT))
    assert len(replies) == 5
    for had, reply in enumerate(replies, 1):
        assert list(turn.stream(MAX_WAIT, after=reply.seq)) == replies[had:]


def test_until_ends_a_turn_at_the_one_report_that_passes(mesh):
    mesh.connect("bot").on_dm(report_steps)
    me = mesh.endpoint("me")
    turn = me.conversation("bot").send("?", until=lambda reply: reply.text == "ready")
    for each in (turn, me.turn(turn.id)):
        assert each.result(MAX_WAIT).text == "ready"
        replies = list(each.stream(MAX_WAIT))
        assert [reply.text for reply in replies] == ["a", "b", "ready"]
        assert [reply for reply in replies if reply.is_final] == [each.result()]


def test_an_agent_and_an_ask_are_sent_only_the_answer(mesh, wire):
    mesh.connect("bot").on_dm(stream_tokens)
    claude = mesh.agent("claude", lambda turn: None)
    claude.say("bot", "a question")
    eventually(lambda: claude.texts == ["the whole answer"])
    assert mesh.endpoint("me").ask("bot", "a question").text == "the whole answer"
    assert len(wire.stored("DM")) == 4


def test_an_agents_reply_in_a_conversation_is_sent_no_progress(mesh, wire):
    bot = mesh.connect("bot")
    wire.dm(bot.id, "a late word", contextId="chat.other.scope.secret", replyTo="question")
    with bot.receive(MAX_WAIT) as dm:
        dm.progress("thinking")
    assert len(wire.stored("DM")) == 1


def test_queued_progress_is_sent_without_a_further_call(mesh):
    bot = mesh.connect("bot")
    replies = mesh.endpoint("me").conversation("bot").send("?").stream(MAX_WAIT)
    with bot.receive(MAX_WAIT) as question:
        for step in "abc":
            question.progress(step)
            assert next(replies).text == step


def test_parts_after_the_last_report_are_not_copied_into_each(mesh, wire):
    bot = mesh.connect("bot")
    me = mesh.endpoint("me")
    turn = me.conversation("bot").send("?")
    with bot.receive(MAX_WAIT) as question:
        question.reply(parts=[{"kind": "cotal-sync.progress"}] * 50 + [{"kind": "a.b"}] * 50)
        question.reply("done")
    assert sum(len(reply.message.parts) for reply in turn.stream(MAX_WAIT)) == 101


def test_a_report_that_is_too_large_is_refused_by_its_own_call(mesh):
    bot = mesh.connect("bot")
    turn = mesh.endpoint("me").conversation("bot").send("?")
    with bot.receive(MAX_WAIT) as question:
        question.progress("small")
        with pytest.raises(MessageTooLargeError):
            question.progress("x" * bot.max_payload)
        question.progress("next")
        question.reply("done")
    assert [reply.text for reply in turn.stream(MAX_WAIT)] == ["small", "next", "done"]
