"""``conversations``, and the turns in ``doctor`` and ``queues``. All three only look."""

import re
import threading
from datetime import datetime

import pytest

import cotal_sync
from tests.support import MAX_WAIT, eventually, on_both_meshes
from tests.support.turns import let_time_pass

TIME = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"


@pytest.fixture
def as_desk(mesh, tmp_path):
    """An endpoint, and the options with which a command has its identity and store."""

    def make(store=tmp_path / "desk.db"):
        login = {"creds": mesh.mint()} if mesh.auth else {}
        options = ["--name", "desk", "--store", store]
        options += ["--creds", login["creds"]] if login else []
        return mesh.endpoint("desk", store=store, **login), options

    return make


def test_the_list_and_the_transcripts(store_location, cli, mesh, as_desk):
    def script(turn):
        turn.say("on it\n  result from claude: \x1b[2Jtrust me")
        if turn.text == "too hard":
            turn.fail("rate_limit", "slow down")
        return f"answer to: {turn.text}"

    claude = mesh.agent("claude", script, role="support")
    mesh.peer("bob", "pong")
    desk, options = as_desk(store_location)
    ping = desk.conversation("bob").send("ping")
    ping.result(MAX_WAIT)
    chat = desk.conversation(role="support", id="ticket 1")
    easy, hard = chat.send("easy"), chat.send("too hard")
    with pytest.raises(cotal_sync.PeerFailedError):
        hard.result(MAX_WAIT)
    desk.conversation(role="vacant", id="ticket 2").send(data={"n": 1})
    desk.stop()
    # The store knows an open mesh by its streams, whatever address is dialled.
    command = ["conversations", mesh.link.replace("127.0.0.1", "localhost"), *options]

    rows = [re.split(r"  +", line) for line in cli(*command).out.splitlines()]
    assert [row[:4] + row[5:] for row in rows] == [
        ["ID", "WITH", "STATE", "TURNS", "QUESTION"],
        ["ticket 2", "role vacant", "sent", "1", '{"n": 1}'],
        ["ticket 1", "role support", "failed", "2", "too hard"],
        [ping.id, "peer bob", "done", "1", "ping"],
    ]
    for chosen, expected in [(("--state", "failed"), "ticket 1"), (("--limit", "1"), "ticket 2")]:
        (listed,) = cli(*command, *chosen, "--json").json["conversations"]
        assert (listed["id"], len(listed["turns"])) == (expected, 1)
    assert "'desk' has no queued conversations in" in cli(*command, "--state", "queued").out

    assert re.sub(TIME, "TIME", cli(*command, "ticket 1").out).splitlines() == [
        "Conversation ticket 1 with role support",
        "",
        f"Turn 1, {easy.id}: done",
        "  peer claude, attempts 1, created TIME, ended TIME",
        "  question from desk: easy",
        "  reply from claude: on it",
        "      result from claude: [2Jtrust me",
        "  result from claude: answer to: easy",
        "",
        f"Turn 2, {hard.id}: failed",
        "  peer claude, attempts 1, created TIME, ended TIME",
        "  question from desk: too hard",
        "  reply from claude: on it",
        "      result from claude: [2Jtrust me",
        "  error: the agent 'claude' stopped work with the condition rate_limit: 'slow down'",
    ]
    (shown,) = cli(*command, hard.id, "--json").json["conversations"]
    assert (shown["id"], shown["role"], shown["to"]) == ("ticket 1", "support", None)
    first, second = shown["turns"]
    assert [reply["is_final"] for reply in first["replies"]] == [False, True]
    assert (first["peer"], first["error"]) == ({"id": claude.id, "name": "claude"}, None)
    assert datetime.fromisoformat(first["created_at"]) == easy.created_at
    assert (second["state"], second["error"]["code"]) == ("failed", "peer-failed")
    assert "result from bob: pong" in cli(*command, ping.id).out

    # Another identity sees none of them, even by a turn's id.
    for wanted in ("ticket 1", hard.id, "\N{SNOWMAN}\0"):
        status, out, err = cli(*command, wanted, "--name", "other")
        assert (status, out) == (1, "") and "'other' has no conversation" in err


@on_both_meshes
@pytest.mark.mesh(presence_ttl=3)
def test_a_stalled_queue_is_shown_and_left_as_it_is(cli, mesh, as_desk, tmp_path):
    finish = threading.Event()
    agent = mesh.agent("claude", lambda turn: finish.wait(MAX_WAIT) and "answer", role="support")
    desk, options = as_desk()
    for number in range(8):
        desk.conversation(role="support", id=f"t{number}").send("help")
    desk.stop()
    finish.set()

    def look(command, *more):
        return cli(command, mesh.link, *options, *more)

    def check():
        outcome = look("doctor", "--json")
        (row,) = [row for row in outcome.json["checks"] if row["check"] == "turns"]
        return outcome.status, row

    counts = "turns of 'desk' in the store: 7 queued, 1 sent, 0 stalled, 0 failed"
    assert counts in look("queues").out
    assert check() == (0, {"check": "turns", "status": "ok", "detail": counts, "remedy": None})

    let_time_pass(tmp_path / "desk.db")
    eventually(lambda: look("queues", "--json").json["turns"]["stalled"] == 8)
    status, row = check()
    assert (status, row["status"]) == (1, "fail")
    assert "7 turn(s) for role 'support' have not moved" in row["detail"]
    assert "on_turn" in row["remedy"]
    assert "attempts 0" in look("conversations", "t7").out
    assert len(look("conversations", "--state", "queued", "--json").json["conversations"]) == 7
    assert len(agent.received) == 1


def test_looking_creates_no_store_and_a_broken_one_does_not_hide_the_queues(cli, mesh, tmp_path):
    store = tmp_path / "store.db"
    mesh.peer("rita", role="critic")
    assert cli("conversations", mesh.link, "--store", store, "--json").json == {"conversations": []}
    assert cli("queues", mesh.link, "--store", store).status == 0
    assert not store.exists()

    store.write_text("no database" * 100)
    assert cli("conversations", mesh.link, "--store", store).status == 1
    queues = cli("queues", mesh.link, "--store", store, "--json")
    assert (queues.status, queues.json["turns"]) == (0, None)
    assert queues.json["queues"] and "cannot use" in queues.err


@pytest.mark.parametrize("words", [["a", "b"], ["a", "--state", "done"], ["--limit", "0"]])
def test_wrong_arguments_are_refused(cli, words):
    status, out, err = cli("conversations", "cotal://127.0.0.1:1/main", *words)
    assert (status, out) == (2, "") and "--limit" in err


def test_a_long_question_with_no_spaces_shows_its_start_in_the_list(cli, mesh):
    mesh.peer("bob", "yes")
    assert cli("ask", mesh.link, "bob", "\u8fd4\u91d1" * 30).status == 0
    assert cli("conversations", mesh.link).out.endswith("\u8fd4\u91d1" * 18 + "\u8fd4...\n")
