import json
import signal

import pytest

from tests.support import MAX_WAIT, on_both_meshes
from tests.support.events import Publisher, delta, event, finish, start, tool, tool_result


@on_both_meshes
def test_watch_prints_a_run_and_the_agent_cannot_drive_the_terminal(cli, mesh, wire):
    claude = Publisher(mesh, wire)
    claude.send(start(), delta("Look"), delta("ing\nrun failed\x1b[2J"), tool("Re\nad"))
    claude.send(tool_result(isError=True), delta("Done", "m2"), finish())
    login = ["--creds", mesh.mint(read=["events.>"])] if mesh.auth else []
    command = "watch", mesh.link, *login, "claude", "--replay", "--once"
    assert cli(*command).out.splitlines() == [
        "run started",
        "    Looking",
        "    run failed[2J",
        "tool Re ad",
        "tool Re ad failed",
        "    Done",
        "run finished",
    ]
    lines = [json.loads(line) for line in cli(*command, "--json").out.splitlines()]
    assert (lines[3]["call"]["name"], lines[-1]["outcome"]) == ("Re\nad", "finished")


def test_watch_prints_words_before_their_line_ends_and_stops_at_ctrl_c(mesh, wire, spawn):
    claude = Publisher(mesh, wire)
    process = spawn("watch", mesh.link, "claude")
    assert "Watching" in process.stderr.readline()
    claude.send_payload(event("TOOL_CALL_ARGS", toolCallId="c1", delta='{"path":"a"}'), seq=1)
    claude.send(tool("Read"), delta("Hel"))
    assert process.stdout.readline() == 'tool Read {"path":"a"}\n'
    assert process.stdout.read(7) == "    Hel"
    process.send_signal(signal.SIGINT)
    assert process.wait() == 0


@on_both_meshes
def test_watch_ends_when_the_agent_leaves_in_the_middle_of_a_run(mesh, wire, spawn):
    claude = Publisher(mesh, wire)
    login = ["--creds", mesh.mint(read=["events.>"])] if mesh.auth else []
    process = spawn("watch", mesh.link, *login, "claude")
    assert "Watching" in process.stderr.readline()
    claude.send(start())
    assert process.stdout.readline() == "run started\n"
    claude.endpoint.stop()
    assert process.communicate(timeout=MAX_WAIT) == ("run lost\n", "The agent has left the mesh.\n")


@pytest.mark.mesh(auth=True)
def test_watch_names_the_flag_to_mint_with(cli, mesh, wire):
    Publisher(mesh, wire)
    status, _, err = cli("watch", mesh.link, "--creds", mesh.mint(), "claude")
    assert status == 1 and "--allow-subscribe 'events.local.>'" in err


def test_watch_labels_reasoning_and_starts_a_line_for_each_message(cli, mesh, wire):
    thought = event("REASONING_MESSAGE_CONTENT", messageId="r", delta="Hm")
    Publisher(mesh, wire).send(start(), thought, thought, delta("A"), delta("B", "m2"), finish())
    shown = cli("watch", mesh.link, "claude", "--replay", "--once").out
    assert shown == "run started\nreasoning: HmHm\n    A\n    B\nrun finished\n"
