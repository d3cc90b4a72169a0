"""The stand-in agent ties its DMs, and shows its turns, as a connector does."""

import itertools
import json
import threading

import pytest

from cotal_sync import AmbiguousPeerError, UnknownPeerError, UsageError
from tests.support import MAX_WAIT, Seen, eventually, listen, numbers, on_both_meshes
from tests.support.presence import ROWS


def silent(turn):
    pass


def stamps(deliveries):
    return [(each.text, each.message.reply_to, each.context_id) for each in deliveries]


def states(events, agent):
    rows = [event.presence for event in list(events) if event.presence.card.id == agent.id]
    return [(row.status, row.condition and row.condition.code) for row in rows]


@on_both_meshes
def test_only_the_first_dm_is_tied_for_a_dm_and_for_a_task(mesh):
    agent = mesh.agent("claude", role="coder")
    user = mesh.peer("user")
    dm = user.endpoint.unicast("claude", "one", context_id="a")
    user.wait(2)
    task = user.endpoint.anycast("coder", "two")
    assert stamps(user.wait(4)) == [
        ("on it", dm.id, "a"),
        ("answer to: one", None, None),
        ("on it", task.id, None),
        ("answer to: two", None, None),
    ]
    assert agent.texts == ["one", "two"]
    card = user.endpoint.wait_for_peer("claude").card
    assert card.meta == {"connector": "stand-in", "model": "script", "ai.cotal.events": "off"}


def test_a_result_is_tied_to_a_question_that_arrived_during_the_turn(mesh):
    def script(turn):
        if turn.text == "first":
            turn.say("on it")
            agent.wait(2)
            turn.say("the first result")

    agent = mesh.agent("claude", script)
    user = mesh.peer("user")
    user.endpoint.unicast("claude", "first", context_id="a")
    user.wait()
    second = user.endpoint.unicast("claude", "second", context_id="b")
    assert stamps(user.wait(2))[1] == ("the first result", second.id, "b")


def test_a_dm_must_name_a_message_while_contexts_differ_and_can_name_each_once(mesh):
    agent = mesh.agent("claude", silent)
    user = mesh.peer("user")
    other = mesh.peer("other")
    others = other.endpoint.unicast("claude", "?", context_id="c")
    sent = [user.endpoint.unicast("claude", "?", context_id=each) for each in ("a", None, "a")]
    agent.wait(4)
    with pytest.raises(UsageError, match="different context ids"):
        agent.say("user", "refused")
    agent.say("user", "named", reply_to=sent[1].id)
    for unfit in (sent[1], others):
        with pytest.raises(UsageError, match="not waiting for an answer"):
            agent.say("user", "refused", reply_to=unfit.id)
    agent.say("user", "oldest")
    assert stamps(user.wait(2)) == [("named", sent[1].id, None), ("oldest", sent[0].id, "a")]
    assert [message.id for message in agent.unanswered] == [others.id, sent[2].id]


def test_a_returned_string_names_its_own_message_once_refused(mesh):
    agent = mesh.agent("claude", lambda turn: agent.wait(2) and turn.text.upper())
    user = mesh.peer("user")
    sent = [user.endpoint.unicast("claude", each, context_id=each) for each in "ab"]
    assert stamps(user.wait(2)) == [("A", sent[0].id, "a"), ("B", sent[1].id, "b")]


@on_both_meshes
def test_a_sender_with_no_row_is_reached_by_id_or_by_a_name_of_its_own(mesh):
    agent = mesh.agent("claude", silent)
    first = mesh.endpoint("web")
    first.unicast("claude", "?")
    agent.wait()
    assert agent.say("WEB", "by name").message.to == first.id
    second = mesh.endpoint("web")
    second.unicast("claude", "?")
    agent.wait(2)
    with pytest.raises(AmbiguousPeerError):
        agent.say("web", "refused")
    assert agent.say(second.id, "by id").message.to == second.id
    with pytest.raises(UnknownPeerError):
        agent.say("local.stranger", "refused")


def test_an_old_connector_ties_nothing_and_needs_a_row(mesh):
    agent = mesh.agent("claude", lambda turn: turn.data and turn.reply("hi"), old_connector=True)
    user = mesh.peer("user")
    user.endpoint.unicast("claude", data=True, context_id="a")
    assert stamps(user.wait()) == [("hi", None, None)]
    caller = mesh.endpoint("web")
    caller.unicast("claude", "?")
    agent.wait(2)
    with pytest.raises(UnknownPeerError):
        agent.say(caller.id, "refused")


@on_both_meshes
@pytest.mark.parametrize("need", ["approval", "input"])
def test_presence_follows_each_turn_in_order(mesh, wire, need):
    def script(turn):
        if turn.text == "fail":
            turn.fail("rate_limit")
        with turn.wait_for_approval() if need == "approval" else turn.wait_for_input():
            pass

    def written():
        rows = [json.loads(each.data) for each in list(writes) if each.subject == ROWS + agent.id]
        pairs = [(row["status"], row.get("condition", {}).get("code")) for row in rows]
        return [pair for pair, _ in itertools.groupby(pairs)]

    user = mesh.connect("user")
    # A watch can skip a row that is overwritten at once, where a subscription gets every write.
    writes = wire.subscribe(ROWS + ">")
    agent = mesh.agent("claude", script)
    user.unicast("claude", "fail")
    user.unicast("claude", "approve")
    eventually(lambda: len(written()) == 9)
    agent.stop()
    eventually(lambda: len(written()) == 10)
    assert written() == [
        ("idle", None),
        ("working", None),
        ("working", "rate_limit"),
        ("idle", "rate_limit"),
        ("working", None),
        ("waiting", None),
        ("waiting", need),
        ("working", None),
        ("idle", None),
        ("offline", None),
    ]


def test_a_script_that_raises_fails_its_turn_and_is_logged(mesh, caplog):
    user = mesh.connect("user")
    events = listen(user, "presence")
    agent = mesh.agent("claude", lambda turn: 1 / 0)
    user.unicast("claude", "?")
    eventually(lambda: ("idle", "failed") in states(events, agent))
    eventually(lambda: "ZeroDivisionError" in caplog.text)


def test_a_stop_in_mid_turn_hands_an_unread_task_to_another_holder(mesh, cleanup):
    release = threading.Event()
    cleanup.callback(release.set)
    busy = mesh.agent("busy", lambda turn: release.wait(MAX_WAIT), role="coder")
    user = mesh.peer("user")
    user.endpoint.anycast("coder", "first")
    user.endpoint.anycast("coder", "second")
    busy.wait(2)
    busy.stop()
    mesh.agent("spare", role="coder")
    assert user.wait(2)[1].text == "answer to: second"


def test_a_returned_dict_or_a_value_that_was_asked_for_is_the_answer(mesh):
    returned = {"dict": {"n": 1}, "flag": False, "list": [1, 2]}

    def script(turn):
        turn.say("looking")
        return returned[turn.text]

    mesh.agent("claude", script)
    user = mesh.connect("user", timeout=MAX_WAIT)
    assert user.ask("claude", "dict", timeout=MAX_WAIT).data == {"n": 1}
    assert user.ask("claude", "flag", returns=bool, timeout=MAX_WAIT).data is False
    assert user.ask("claude", "list", returns=list[int], timeout=MAX_WAIT).data == [1, 2]
    assert user.ask("claude", "flag", timeout=MAX_WAIT).text == "looking"


def test_agents_of_one_name_have_addresses_of_their_own(mesh):
    assert mesh.agent("claude").id != mesh.agent("claude").id


def test_five_hundred_questions_at_once_are_each_answered_in_order(mesh):
    mesh.agent("claude")
    user = mesh.connect("user")
    replies = user.on_dm(Seen())
    for text in numbers(500):
        user.futures.unicast("claude", text, context_id="one")
    replies.wait(1000)
    assert replies.texts[1::2] == [f"answer to: {text}" for text in numbers(500)]
