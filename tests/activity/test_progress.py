"""``progress()``: who gets it, and what a stream of it costs."""

import pytest

from cotal_sync import MessageTooLargeError
from tests.support import PATIENCE, eventually

TOKENS = [f"token{n} " for n in range(2000)]


def stream_tokens(question):
    for token in TOKENS:
        question.progress(token)
    question.reply("the whole answer")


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
    with bot.receive(PATIENCE) as dm:
        dm.progress("thinking")
    assert len(wire.stored("DM")) == 1


def test_queued_progress_is_sent_without_a_further_call(mesh):
    bot = mesh.connect("bot")
    replies = mesh.endpoint("me").conversation("bot").send("?").stream(PATIENCE)
    with bot.receive(PATIENCE) as question:
        for step in "abc":
            question.progress(step)
            assert next(replies).text == step


def test_a_report_that_is_too_large_is_refused_by_its_own_call(mesh):
    bot = mesh.connect("bot")
    mesh.endpoint("me").conversation("bot").send("?")
    with bot.receive(PATIENCE) as question:
        question.progress("small")
        with pytest.raises(MessageTooLargeError):
            question.progress("x" * bot.max_payload)
