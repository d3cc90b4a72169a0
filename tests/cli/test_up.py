import json
import os
import signal
from types import SimpleNamespace

import psutil

import cotal_sync


def broker_of(process):
    children = psutil.Process(process.pid).children(recursive=True)
    return next(child for child in children if child.name() == "nats-server")


def test_it_prints_just_the_link_and_runs_until_ctrl_c(spawn, finish, cli):
    up = spawn("up", "--space", "lab")
    link = up.stdout.readline().strip()
    broker = broker_of(up)
    assert "space's name" not in cli("doctor", link).out
    with cotal_sync.connect(link, name="alice") as alice:
        assert alice.space == "lab"
        assert "alice" in cli("roster", link).out
    up.send_signal(signal.SIGINT)
    status, out, err = finish(up)
    assert (status, out) == (0, "")
    assert "Traceback" not in err and not broker.is_running()


def test_with_auth_it_mints_creds_that_work_and_that_go_with_it(spawn, finish, cli):
    up = spawn("up", "--auth", "--role", "critic", "--json")
    mesh = json.loads(up.stdout.readline())
    link = mesh["link"]
    creds = mesh["creds"]
    assert "space's name" not in cli("doctor", link).out
    with cotal_sync.connect(link, name="bob", creds=creds["role critic"]) as bob:
        bob.on_task(lambda task: task.reply("fine"))
        assert cli("ask", link, "--role", "critic", "?", "--creds", creds["agent"]).out == "fine\n"
        assert "bob" in cli("roster", link, "--creds", creds["observer"]).out
    files = [os.path.basename(path) for path in creds.values()]
    assert files == ["agent.creds", "observer.creds", "role-critic.creds"]
    up.terminate()
    assert finish(up) == (0, "", "")
    assert not any(map(os.path.exists, creds.values()))


def test_it_fails_when_its_broker_dies(spawn, finish):
    up = spawn("up")
    up.stdout.readline()
    broker_of(up).kill()
    status, _, err = finish(up)
    assert status == 1 and "the broker has ended" in err


def test_a_port_in_use_is_named(cli, mesh):
    status, out, err = cli("up", "--port", str(mesh.port))
    assert (status, out) == (1, "")
    assert "address already in use" in err


def test_a_stream_may_have_over_a_thousand_consumers(spawn, make_wire):
    up = spawn("up", "--json")
    wire = make_wire(SimpleNamespace(url=json.loads(up.stdout.readline())["url"], auth=False))
    stream = "KV_cotal_presence_main"
    config = {"ack_policy": "none", "mem_storage": True, "inactive_threshold": 600 * 10**9}
    for _ in range(1001):
        created = wire.api(f"CONSUMER.CREATE.{stream}", {"stream_name": stream, "config": config})
        assert "error" not in created


def test_a_stand_in_agent_answers_at_once(spawn, finish, cli):
    up = spawn("up", "--agent")
    link = up.stdout.readline().strip()
    assert cli("ask", link, "stand-in", "hi") == (0, "answer to: hi\n", "stand-in: on it\n")
    watched = cli("watch", link, "stand-in", "--replay", "--once")
    assert watched.out == "run started\nrun finished\n"
    up.terminate()
    status, _, err = finish(up)
    assert status == 0 and "stand-in agent is online as stand-in" in err


def test_stand_in_agents_take_names_and_roles_under_auth(spawn, cli):
    up = spawn("up", "--auth", "--agent", "ada:support", "--agent", "bo", "--json")
    mesh = json.loads(up.stdout.readline())
    ask = ["ask", mesh["link"], "--json", "--creds", mesh["creds"]["agent"]]
    assert cli(*ask, "--role", "support", "hi").json["from"]["id"] == mesh["agents"]["ada"]
    assert cli(*ask, "bo", "hi").json["from"]["id"] == mesh["agents"]["bo"]


def test_bad_agents_are_refused(cli):
    for words in (["--agent", "--agent"], ["--agent", "a:b c"], ["--agent", ":support"]):
        assert cli("up", *words)[:2] == (2, "")
