"""``send``, ``tail`` and ``history``, and how every command finds its mesh."""

import json
import os
import signal

import pytest

from tests.support import on_both_meshes


def login(mesh, **rights):
    return ["--creds", mesh.mint(**{"read": [">"], "post": [">"]} | rights)] if mesh.auth else []


@on_both_meshes
def test_send_stores_a_dm_a_task_and_a_post(cli, mesh, quick_misses):
    bob = mesh.peer("bob", role="critic", channels=["news"])
    me = [mesh.link, "--name", "ops", *login(mesh)]
    assert cli("send", *me, "bob", "one").out.startswith(f"stored for {bob.id} at sequence 1, as ")
    assert "role critic" in cli("send", *me, "--role", "critic", "two").out
    sent = cli("send", *me, "--channel", "news", "three", "--data", "[1]", "--json").json
    assert (sent["channel"], sent["seq"], sent["data"]) == ("news", 1, [1])
    got = {each.text: (each.kind, each.sender.name) for each in bob.wait(3, timeout=30)}
    assert got == {"one": ("dm", "ops"), "two": ("anycast", "ops"), "three": ("channel", "ops")}
    for command in ("send", "ask"):
        status, _, err = cli(command, *me, "Critic", "hi")
        assert status == 1 and "that is a role: use --role critic" in err


def test_data_needs_no_text(cli, mesh):
    mesh.peer("bob", lambda question: question.data, role="critic")
    for target in (["bob"], ["--role", "critic"]):
        assert cli("ask", mesh.link, *target, "--data", '{"a": 1}').json == {"a": 1}


@on_both_meshes
def test_history_prints_the_newest_posts_and_a_peer_cannot_forge_one(cli, mesh, wire):
    ann = mesh.connect("ann")
    ann.multicast("team.a", "first")
    ann.multicast("team.b", "second\n2026-01-01 00:00:00 root -> #x: \x1b[2J", data={"n": 1})
    wire.post("other", "at the end of time", ts=253402300799000)
    me = [mesh.link, *login(mesh)]
    status, out, err = cli("history", *me, "team.>", "--limit", "1")
    first, forged, data = out.splitlines()
    assert (status, first[20:], data) == (0, "ann -> #team.b: second", '    {"n": 1}')
    assert forged.startswith("    2026") and forged.isprintable() and "--limit" in err
    listing = cli("history", *me, "team.>", "--since", "1h", "--json").json
    assert [post["channel"] for post in listing["posts"]] == ["team.a", "team.b"]
    assert listing["complete"] and listing["posts"][0]["from"]["id"] == ann.id
    by_ann = cli("history", *me, ">", "--sender", ann.id, "--json").json
    assert by_ann["posts"] == listing["posts"]
    assert "end of time" in cli("history", *me, "other").out
    assert "--since 'soon'" in cli("history", *me, "other", "--since", "soon").err


@on_both_meshes
def test_tail_prints_what_it_may_read_once_and_takes_nothing(mesh, spawn, finish):
    bob = mesh.peer("bob")
    ann = mesh.connect("ann")
    expected = ["post", "last"] if mesh.auth else ["post", "dm", "last"]
    me = login(mesh, read=["team.*", "*.a"])
    tail = spawn("tail", mesh.link, "--json", "--count", str(len(expected)), *me)
    assert "Listening" in tail.stderr.readline()
    ann.multicast("team.a", "post")
    ann.unicast("bob", "dm")
    ann.multicast("team.b", "last")
    status, out, err = finish(tail)
    assert (status, err) == (0, "")
    assert sorted(json.loads(line)["text"] for line in out.splitlines()) == sorted(expected)
    assert bob.wait(timeout=30)[0].text == "dm"


def test_tail_prints_each_message_that_has_no_id(mesh, wire, spawn, finish):
    mesh.connect("set-up").stop()
    tail = spawn("tail", mesh.link, "news", "--json", "--count", "2")
    assert "Listening" in tail.stderr.readline()
    wire.post("news", "one", id="", ts=1)
    wire.post("news", "two", id="", ts=2)
    wire.post("news", "three")
    assert [json.loads(line)["text"] for line in finish(tail).out.splitlines()] == ["one", "two"]


def test_tail_ends_quietly_on_ctrl_c_or_a_closed_pipe(mesh, spawn, finish):
    reader, writer = os.pipe()
    os.close(reader)
    piped = spawn("tail", mesh.link, "news", stdout=writer)
    os.close(writer)
    watched = spawn("tail", mesh.link, "news")
    assert all("Listening" in tail.stderr.readline() for tail in (piped, watched))
    mesh.endpoint("ann").multicast("news", "extra")
    assert watched.stdout.readline().endswith(" ann -> #news: extra\n")
    watched.send_signal(signal.SIGINT)
    assert (finish(watched), finish(piped)) == ((0, "", ""), (1, None, ""))


@pytest.mark.mesh(auth=True, space="shop")
def test_the_mesh_and_the_creds_are_found_and_errors_name_options(cli, mesh, home):
    home.up(mesh)
    home.up(mesh, space="other")
    mesh.peer("bob", "hello")
    assert "pass --space, or run `cotal use" in cli("roster").err
    home.mint(mesh, "web")
    missing = cli("roster", "--space", "shop").err
    assert "cotal auth mint cotal_sync" in missing and "pass --name or --creds" in missing
    home.use("shop")
    assert cli("ask", "--name", "web", "bob", "hi") == (0, "hello\n", "")
    home.mint(mesh, "cotal_sync", profile="observer")
    assert "bob" in cli("roster").out and cli("doctor").status == 0


@pytest.mark.mesh(auth=True)
def test_in_an_agents_shell_only_looking_is_allowed_by_default(cli, mesh, monkeypatch, tmp_path):
    mesh.peer("bob", "hello")
    monkeypatch.setenv("COTAL_LINK", mesh.link)
    monkeypatch.setenv("COTAL_CREDS", str(mesh.mint().path))
    monkeypatch.setenv("COTAL_CONTROL_SOCKET", str(tmp_path / "unused"))
    assert "bob" in cli("roster").out
    status, _, err = cli("ask", "bob", "hi")
    assert status == 1 and "--name and --creds, or pass --as-agent if" in err
    for way in (["--as-agent"], ["--creds", mesh.mint()]):
        assert cli("ask", "bob", "hi", *way).out == "hello\n"


@pytest.mark.mesh(auth=True)
def test_tail_and_history_say_when_there_is_nothing_to_read(cli, mesh):
    status, _, err = cli("tail", mesh.link, *login(mesh, read=[]))
    assert status == 1 and "may read no channel" in err
    status, out, err = cli("history", mesh.link, "news", *login(mesh))
    assert (status, out) == (0, "") and "no such posts" in err
