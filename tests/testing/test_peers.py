import time

import pytest

from cotal_sync import CotalTimeoutError, RemoteError
from tests.support import listen, on_both_meshes


@on_both_meshes
def test_a_peer_records_everything_and_answers_all_but_posts(mesh):
    bob = mesh.peer("bob", "yes", role="critic", channels=["general"])
    alice = mesh.connect("alice")
    alice.multicast("general", "a post")
    bob.wait()
    assert alice.ask("bob", "a DM").text == alice.ask_role("critic", "a task").text == "yes"
    assert bob.texts == ["a post", "a DM", "a task"]
    assert [delivery.kind for delivery in bob.received] == ["channel", "dm", "anycast"]
    assert len(alice.channel_history("general")) == 1


def test_an_answer_is_a_function_or_a_list_used_in_turn(mesh):
    mesh.peer("upper", lambda question: question.text.upper())
    script = mesh.peer("script", ["one", None, {"n": 3}])
    errors, alice = listen(script.endpoint, "error"), mesh.connect("alice")
    assert alice.ask("upper", "hi").text == "HI"
    assert alice.ask("script", "1").text == "one"
    ignored = alice.futures.ask("script", "2")
    assert alice.ask("script", "3").data == {"n": 3}
    assert not ignored.done()
    alice.unicast("script", "4")
    assert "script has no answer left" in str(errors.wait()[0])


def test_a_wait_that_times_out_says_what_did_arrive(mesh):
    bob = mesh.peer("bob")
    mesh.endpoint("alice").unicast(bob.id, "only this")
    assert bob.wait()[0].sender.name == "alice"
    with pytest.raises(CotalTimeoutError, match=r"bob received 1 of 2 .*only this"):
        bob.wait(2, timeout=0.01)


@on_both_meshes
def test_an_exception_as_an_answer_fails_the_question(mesh):
    mesh.peer("billing", [Exception("card declined"), "paid"])
    alice = mesh.connect("alice")
    with pytest.raises(RemoteError, match="card declined"):
        alice.ask("billing", "first card")
    assert alice.ask("billing", "second card").text == "paid"


def test_progress_comes_first_and_the_answer_after_the_delay(mesh):
    mesh.peer("bob", "done", progress=["reading", "writing"], delay=0.2)
    began = time.monotonic()
    replies = list(mesh.endpoint("alice").conversation("bob").send("?"))
    assert time.monotonic() - began >= 0.2
    assert [(each.text, each.message.parts[-1].kind) for each in replies] == [
        ("reading", "cotal-sync.progress"),
        ("writing", "cotal-sync.progress"),
        ("done", "text"),
    ]


def test_a_slow_peer_that_is_stopped_hands_its_task_back(mesh):
    slow = mesh.peer("slow", "late", role="critic", delay=3600)
    answer = mesh.connect("alice").futures.ask_role("critic", "?")
    slow.wait()
    slow.endpoint.stop()
    mesh.peer("quick", "prompt", role="critic")
    assert answer.result().text == "prompt"
