"""The events that the stand-in agent publishes, and a conversation's records."""

import contextlib
import json
from datetime import timezone

import pandas
import pytest

from cotal_sync import PeerFailedError, UsageError
from tests.activity.test_activity import brief, take
from tests.support import MAX_WAIT, on_both_meshes
from tests.support.wire import validate


def script(turn):
    turn.write("Let me ")
    turn.write("look.")
    if turn.text == "fail":
        turn.fail("rate_limit")
    with contextlib.suppress(OSError), turn.use_tool("Read", {"path": "a.py"}):
        raise OSError
    turn.say("on it")
    turn.finish("the answer", data={"n": 1})


@on_both_meshes
def test_a_stand_in_publishes_a_run_for_each_message_and_none_of_it_is_a_reply(mesh, wire):
    mesh.agent("claude", script, events=True)
    posts = wire.subscribe("cotal.main.chat.>")
    me = mesh.endpoint("me")
    with me.activity("claude") as events:
        turn = me.conversation("claude").send("why?")
        assert [reply.text for reply in turn.stream(MAX_WAIT)] == ["on it", "the answer"]
        me.unicast("claude", "fail")
        taken = take(events, 2)
    words = [
        ("run_start", None),
        ("text", "Let me "),
        ("text", "look."),
        ("message", "Let me look."),
    ]
    tool = [("tool_start", "Read"), ("tool_end", "Read")]
    assert brief(taken) == [*words, *tool, ("run_end", "finished"), *words, ("run_end", "failed")]
    assert (taken[5].call.arguments, taken[5].call.is_error) == ('{"path":"a.py"}', True)
    validate(json.loads(posts.wait()[0].data))


def test_a_stand_in_has_its_events_off_by_default(mesh):
    mesh.agent("claude", script)
    me = mesh.endpoint("me")
    with pytest.raises(UsageError, match="publishes no events"):
        me.activity("claude")
    assert me.ask("claude", "why?").text == "the answer"
    assert not me.list_channels()


def test_a_conversations_records_have_its_answers_errors_and_timings(mesh):
    mesh.agent("claude", script)
    chat = mesh.endpoint("me").conversation("claude")
    assert chat.records() == []
    chat.ask("why?")
    with pytest.raises(PeerFailedError):
        chat.ask("fail")
    done, failed = (row for _, row in pandas.DataFrame(chat.records()).iterrows())
    columns = ["state", "question", "answer", "data", "peer", "attempts", "replies"]
    assert list(done[columns]) == ["done", "why?", "the answer", {"n": 1}, "claude", 1, 2]
    assert failed["state"] == "failed" and "rate_limit" in failed["error"]
    assert done["created_at"] < done["ended_at"] <= failed["created_at"]
    assert done["created_at"].tzinfo == timezone.utc
    took = (done["ended_at"] - done["created_at"]).total_seconds()
    assert done["seconds"] == pytest.approx(took, abs=1e-5)
