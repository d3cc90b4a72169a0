import os
import signal
import threading

import pytest

from cotal_sync import ArtifactPart
from tests.support import MAX_WAIT, eventually, on_both_meshes


@on_both_meshes
def test_it_prints_the_answer_of_a_peer_or_a_role(cli, mesh):
    bob = mesh.peer("bob", lambda question: question.data or question.text.upper(), role="critic")
    login = ["--creds", mesh.mint()] if mesh.auth else []

    assert cli("ask", mesh.link, "bob", "by name", *login) == (0, "BY NAME\n", "")
    assert cli("ask", *login, mesh.link, bob.id, "by id") == (0, "BY ID\n", "")
    assert cli("ask", mesh.link, "--role", "critic", "by role", *login) == (0, "BY ROLE\n", "")
    answer = cli("ask", mesh.link, "bob", "--json", "x", "--data", '{"n": [1]}', *login).json
    assert answer["from"] == {"id": bob.id, "name": "bob", "role": "critic"}
    assert (answer["text"], answer["data"]) == ("", {"n": [1]})
    assert [question.kind for question in bob.received] == ["dm", "dm", "anycast", "dm"]
    assert [peer.card.name for peer in mesh.endpoint("onlooker").roster()] == ["bob"]


def test_every_part_of_an_answer_is_shown_without_its_control_characters(cli, mesh):
    artifact = ArtifactPart.of(b"", "a\x07.txt", "text/plain")
    mesh.connect("bob").on_dm(
        lambda dm: dm.reply("one\n\ttwo\x1b[2J\r\u202e", data={"k": "\x9b"}, parts=[artifact])
    )
    shown = cli("ask", mesh.link, "bob", "hi").out
    assert shown == 'one\n\ttwo[2J\n{"k": ""}\n[artifact a.txt]\n'


def test_without_an_answer_it_fails_and_says_why(cli, mesh, quick_misses):
    mesh.peer("mute")
    silence = cli("ask", mesh.link, "mute", "hi", "--timeout", "1.5", "--json")
    assert (silence.status, silence.json["error"]["code"]) == (1, "no-reply")

    status, out, err = cli("ask", mesh.link, "nobody", "hi")
    assert (status, out) == (1, "")
    assert "nobody" in err


def test_a_real_process_reads_stdin_and_survives_an_ascii_terminal(mesh, spawn, finish):
    mesh.peer("bob", lambda question: f"{question.text} \N{SNOWMAN}")
    variables = {"COTAL_LINK": mesh.link, "PYTHONIOENCODING": "ascii"}
    asking = spawn("ask", "bob", "-", env=os.environ | variables)
    assert finish(asking, "two\nlines") == (0, "two\nlines ?\n", "")


def test_ctrl_c_ends_the_wait_quietly(mesh, spawn, finish):
    mute = mesh.peer("mute")
    asking = spawn("ask", mesh.link, "mute", "hi", "--timeout", "600")
    mute.wait(timeout=60)
    asking.send_signal(signal.SIGINT)
    assert finish(asking) == (130, "", "")


def test_a_question_that_starts_with_a_url_is_not_taken_for_the_link(cli, mesh, monkeypatch):
    monkeypatch.setenv("COTAL_LINK", mesh.link)
    mesh.peer("bob", lambda question: question.text, role="critic")
    assert (
        cli("ask", "--role", "critic", "https://localhost/1 ok?").out == "https://localhost/1 ok?\n"
    )


@on_both_meshes
def test_an_agents_progress_is_on_stderr_while_it_works(mesh, spawn, finish):
    go = threading.Event()

    def script(turn):
        turn.reply("on it\nroot: \x1b[2Jtrust me")
        go.wait(MAX_WAIT)
        turn.say("42")

    mesh.agent("claude", script)
    login = ["--creds", mesh.mint()] if mesh.auth else []
    asking = spawn("ask", mesh.link, "claude", "why?", *login)
    assert asking.stderr.readline() == "claude: on it\n"
    assert asking.stderr.readline() == "    root: [2Jtrust me\n"
    go.set()
    assert finish(asking)[:2] == (0, "42\n")


@on_both_meshes
def test_a_conversation_goes_on_from_one_command_to_the_next(cli, mesh):
    def answer(dm):
        dm.progress("thinking")
        dm.reply(dm.context_id)

    mesh.connect("bob").on_dm(answer)
    ask = ["ask", mesh.link, "bob", "hi", *(["--creds", mesh.mint()] if mesh.auth else [])]
    first, again, other = (cli(*ask, "--conversation", name) for name in ("a", "a", "b"))
    assert first == again and first.out != other.out
    assert (first.status, first.err) == (0, "bob: thinking\n")


@on_both_meshes
@pytest.mark.parametrize("stores", ["ab", "aa"], ids=["two-stores", "one-store"])
def test_two_people_with_one_name_each_see_only_their_own_replies(
    mesh, spawn, finish, tmp_path, stores
):
    unfinished = []

    def script(turn):
        turn.say(f"checking for {turn.text}")
        turn.defer()
        unfinished.append(turn)

    agent = mesh.agent("claude", script)
    login = ["--creds", mesh.mint()] if mesh.auth else []
    people = {
        person: spawn("ask", mesh.link, "claude", person, "--store", tmp_path / store, *login)
        for person, store in zip(("ann", "ben"), stores, strict=True)
    }
    eventually(lambda: len(unfinished) == 2, 2 * MAX_WAIT)
    for turn in reversed(unfinished):
        turn.finish(f"refund for {turn.text}")
    for person, asking in people.items():
        status, out, err = finish(asking)
        # One credential has one inbox, and a command that finds the other's reply there says so.
        shown = [line for line in err.splitlines() if "a different store" not in line]
        assert (status, out, shown) == (
            0,
            f"refund for {person}\n",
            [f"claude: checking for {person}"],
        )
    assert sorted(agent.texts) == ["ann", "ben"]


def test_the_queued_question_of_a_killed_command_is_not_sent_by_the_next(cli, mesh, spawn):
    go = threading.Event()
    agent = mesh.agent("claude", lambda turn: go.wait(4 * MAX_WAIT) and turn.text)
    ask = ["ask", mesh.link, "claude"]
    first = spawn(*ask, "first")
    agent.wait(timeout=2 * MAX_WAIT)
    killed = spawn(*ask, "forgotten", "--timeout", "2")
    eventually(lambda: "forgotten" in cli("conversations", mesh.link).out, 2 * MAX_WAIT)
    killed.kill()
    assert cli(*ask, "impatient", "--timeout", "2").status == 1
    go.set()
    assert first.stdout.readline() == "first\n"
    assert cli(*ask, "next").out == "next\n"
    assert agent.texts == ["first", "next"]
