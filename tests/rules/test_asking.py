from typing import NamedTuple

from hypothesis import given
from hypothesis import strategies as st

from cotal_sync._rules.asking import Match, Questions

DEADLINE = 5000
QUESTION_ID = "0123abcd-0000-4000-8000-000000000000"


class Question(NamedTuple):
    id: str
    context_id: str

    def accepts(self, sender):
        return sender == "local.bob"


def asked():
    questions = Questions("local.alice", "a" * 12)
    question = Question(QUESTION_ID, questions.mint_context(QUESTION_ID, DEADLINE, "f" * 32))
    questions.add(question)
    return questions, question


def dm(sender="local.bob", **members):
    return {"id": "answer", "from": {"id": sender}} | members


def test_an_answer_needs_the_peer_and_the_context_or_else_the_reply_to():
    questions, question = asked()
    context = question.context_id
    for members in ({"contextId": context, "replyTo": "x"}, {"replyTo": question.id}):
        assert questions.match(dm(**members), 0) is question
        assert questions.match(dm("local.eve", **members), 0) is Match.ORDINARY
    assert questions.match(dm(contextId="other", replyTo=question.id), 0) is Match.ORDINARY


def test_an_answer_to_an_ended_ask_is_late():
    questions, question = asked()
    questions.end(question)
    questions.end(question)
    assert questions.open == {}
    assert questions.match(dm(contextId=question.context_id), 0) is Match.LATE
    assert questions.match(dm(replyTo=question.id), 0) is Match.LATE


@given(st.integers(0, 2 * DEADLINE))
def test_an_answer_is_a_siblings_until_the_deadline_and_nothing_to_another_principal(now):
    answer = dm(contextId=asked()[1].context_id)
    expected = Match.SIBLING if now < DEADLINE else Match.LATE
    assert Questions("local.alice", "b" * 12).match(answer, now) is expected
    assert Questions("local.carol", "a" * 12).match(answer, now) is Match.ORDINARY


def test_a_question_never_answers_itself_even_at_a_sibling():
    questions, question = asked()
    itself = dm(id=question.id, contextId=question.context_id)
    assert questions.match(itself, 0) is Match.ORDINARY
    assert Questions("local.alice", "b" * 12).match(itself, 0) is Match.ORDINARY


junk = st.none() | st.integers() | st.text() | st.lists(st.text()) | st.text().map("ask.{}".format)


@given(junk, junk)
def test_any_other_correlation_is_ordinary(context, reply_to):
    assert asked()[0].match(dm(contextId=context, replyTo=reply_to), 0) is Match.ORDINARY
