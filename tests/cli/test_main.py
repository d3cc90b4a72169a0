"""What all the commands share: finding the mesh, reporting mistakes and keeping secrets."""

import importlib.metadata
import json
import os
import socket
import subprocess

import pytest

from cotal_sync.cli import output

COMMANDS = (
    ["roster"],
    ["doctor"],
    ["queues"],
    ["conversations"],
    ["tail"],
    ["history", "a"],
    ["ask", "bob", "hello"],
    ["send", "bob", "hello"],
)
OTHER_COMMANDS = ["up", "agents", "watch", "failed"]


@pytest.fixture
def no_dialling(monkeypatch):
    dialled = []

    def refuse(_, address):
        dialled.append(address)
        raise ConnectionRefusedError

    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert dialled == []


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("variables", [{}, {"COTAL_NAME": "me", "COTAL_SPACE": "main"}])
def test_with_no_mesh_named_it_says_so_and_dials_nothing(
    cli, monkeypatch, no_dialling, command, variables
):
    for key, value in variables.items():
        monkeypatch.setenv(key, value)
    status, out, err = cli(*command)
    assert (status, out) == (2, "")
    assert "no mesh" in err and "`cotal up`" in err and "a join link" in err


@pytest.mark.parametrize(
    ("argv", "status", "complaint"),
    [
        ([], 2, "COMMAND"),
        (["rooster"], 2, "invalid choice"),
        (["roster", "127.0.0.1:1"], 2, "join link"),
        (["roster", "cotal://127.0.0.1:1"], 2, "names no space"),
        (["roster", "cotal://127.0.0.1:1/main", "--timeout", "nan"], 2, "--timeout must be"),
        (["roster", "cotal://127.0.0.1:1/main", "--creds", "absent"], 1, "cannot read the creds"),
        (["roster", "cotal://127.0.0.1:1/main", "--creds", ""], 1, "empty"),
        (["ask", "cotal://127.0.0.1:1/main", "bob"], 2, "PEER TEXT"),
        (["ask", "cotal://127.0.0.1:1/main", "bob", "two", "words"], 2, "quotes"),
        (["ask", "cotal://127.0.0.1:1/main", "--role", "a b", "hi"], 2, "role"),
        (["ask", "cotal://127.0.0.1:1/main", "bob", "hi", "--data", "{"], 2, "--data is not JSON"),
        (["ask", "cotal://127.0.0.1:1/main", "bob", "hi", "--data", "NaN"], 2, "data"),
        (["history", "cotal://127.0.0.1:1/main", "a", "--limit", "0"], 2, "--limit must be"),
        (["history"], 2, "give [LINK] CHANNEL"),
        (["tail", "a", "b"], 2, "give [LINK] [CHANNEL]"),
        (["up", "--port", "70000"], 2, "--port must be"),
        (["up", "--role", "reviewer"], 2, "--role needs --auth"),
        (["up", "--space", " "], 2, "space"),
    ],
)
def test_a_mistake_gets_one_complaint(cli, no_dialling, argv, status, complaint):
    outcome = cli(*argv)
    assert (outcome.status, outcome.out) == (status, "")
    assert complaint in outcome.err.splitlines()[-1]


@pytest.mark.parametrize(
    "argv",
    [
        ["cotal://hunter2@127.0.0.1:1/main"],
        ["roster", "cotal://127.0.0.1:1/main", "cotal://me:hunter2@127.0.0.1:1/main"],
        ["roster", "cotal://me:hun/ter2hunter2@127.0.0.1:1/main"],
        ["roster", "nats://hunter2@127.0.0.1:1"],
        ["roster", "--timeout", "cotal://hunter2@127.0.0.1:1/main"],
        ["doctor", "cotal://127.0.0.1:1/main", "--creds", "cotal://hunter2@127.0.0.1:1/main"],
        ["doctor", "cotal://127.0.0.1:1/main", "--json", "--creds", "eyJhunter2.hunter2.hunter2"],
    ],
)
def test_a_secret_in_the_wrong_place_is_not_repeated(cli, no_dialling, argv):
    status, out, err = cli(*argv)
    assert status in (1, 2)
    assert "hunter2" not in out + err


@pytest.mark.mesh(token="hunter2")
def test_the_variables_name_the_mesh_unless_a_link_does(cli, mesh, monkeypatch):
    mesh.connect("alice")
    monkeypatch.setenv("COTAL_LINK", f"{mesh.link}?channel=general")
    assert "alice" in cli("roster").out

    monkeypatch.delenv("COTAL_LINK")
    monkeypatch.setenv("COTAL_SERVERS", mesh.url)
    monkeypatch.setenv("COTAL_SPACE", "main")
    monkeypatch.setenv("COTAL_TOKEN", "hunter2")
    assert "alice" in cli("roster").out
    checked = cli("doctor")
    assert checked.status == 0 and "hunter2" not in checked.out + checked.err

    # The token in the variables is for their mesh, so it must not be offered to the link's.
    refused = cli("roster", f"cotal://127.0.0.1:{mesh.port}/main", "--json")
    assert (refused.status, refused.json["error"]["code"]) == (1, "authentication-failed")


def test_a_real_process_shows_no_traceback_for_a_dead_broker_or_a_closed_pipe(mesh, spawn, finish):
    reader, writer = os.pipe()
    os.close(reader)
    piped = finish(spawn("roster", mesh.link, stdout=writer))
    os.close(writer)
    assert (piped.status, piped.err) == (1, "")

    mesh.kill()
    status, out, err = finish(spawn("ask", mesh.link, "bob", "hi", stdin=subprocess.DEVNULL))
    assert (status, out) == (1, "")
    assert err.startswith("cotal-sync: ") and err.count("\n") == 1 and str(mesh.port) in err


@pytest.mark.parametrize("command", [each[0] for each in COMMANDS] + OTHER_COMMANDS)
def test_every_command_but_the_demo_has_json(cli, command):
    assert "--json" in cli(command, "--help").out


def test_no_character_that_drives_a_terminal_survives(capsys):
    hostile = "".join(map(chr, range(0xA0))) + "\u202e\u2066\u2028\ud800"
    output.show(hostile)
    output.show_json(hostile)
    *shown, as_json = capsys.readouterr().out.splitlines()
    assert "\n".join(shown) == "\t\n" + "".join(map(chr, range(0x20, 0x7F)))
    assert as_json.isascii() and as_json.isprintable() and json.loads(as_json) == hostile


def test_a_peers_number_past_a_double_is_shown_as_valid_json(capsys):
    output.show_json(json.loads('[1e999, -1e999, "Infinity"]'))
    assert capsys.readouterr().out == '[1e999, -1e999, "Infinity"]\n'


def test_a_secret_out_of_place_is_not_echoed(cli, mesh, monkeypatch):
    monkeypatch.setenv("COTAL_LINK", mesh.link)
    for words in (
        ["roster", mesh.link, "--token", "SEKRET"],
        ["ask", "SEKRET@127.0.0.1:1/main", "hi"],
    ):
        status, out, err = cli(*words)
        assert (status, "SEKRET" in out + err) == (2, False)


def test_the_form_of_a_link_is_shown_whole(cli):
    assert "cotal[s]://[token@|user:password@]host" in cli("roster", "cotal://").err


def test_it_tells_its_version(cli):
    assert cli("--version") == (0, importlib.metadata.version("cotal-sync") + "\n", "")
