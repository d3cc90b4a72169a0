"""The ``mesh`` fixture also fails each of these if ``queues`` makes the broker refuse anything."""

import pytest

from tests.support import eventually
from tests.support.wire import presence_row

pytestmark = pytest.mark.mesh(presence_ttl=120)


@pytest.fixture
def queues(cli, mesh):
    def run(*argv):
        outcome = cli("queues", mesh.link, "--json", *argv)
        assert (outcome.status, outcome.err) == (0, "")
        return {row["name"]: tuple(row.values())[2:] for row in outcome.json["queues"]}

    return run


def test_an_open_mesh_shows_every_queue_and_marks_a_role_that_nobody_holds(cli, queues, mesh, wire):
    assert "no queue or inbox" in cli("queues", mesh.link).out
    assert wire.api("INFO")["streams"] == 0
    rita = mesh.connect("rita", role="critic")
    web = mesh.connect("web")
    for role in ("critic", "critic", "critic", "critik"):
        web.anycast(role, "work")
    rita.receive().nak()
    taken = [rita.receive() for _ in range(3)]
    web.unicast(web.id, "unread")
    wire.put(
        "presence", "local.raw", presence_row(card={"id": "local.raw", "name": "x", "role": "a b"})
    )
    seen = queues()
    assert len({task.id for task in taken}) == 3
    assert seen == {
        "critic": (0, 3, 1, ["rita"], None),
        "critik": (1, 0, 0, [], "unheld"),
        web.id: (1, 0, 0, ["web"], "not-taken"),
        rita.id: (0, 0, 0, ["rita"], None),
    }
    heads, _, typo, *_ = cli("queues", mesh.link).out.splitlines()
    assert " ".join(heads.split()) == "KIND NAME WAITING IN FLIGHT REDELIVERED HELD BY NOTE"
    assert " ".join(typo.split()) == "role critik 1 0 0 - nobody holds it"
    rita.stop()
    eventually(lambda: queues()["critic"][3:] == ([], "unheld"))


def test_every_page_of_a_long_list_is_read(queues, mesh, wire):
    mesh.connect("web").stop()
    for number in range(300):
        name = f"dm_local-a{number}-{'u' * 26}"
        config = {"durable_name": name, "ack_policy": "explicit"}
        wire.api(f"CONSUMER.CREATE.DM_main.{name}", {"stream_name": "DM_main", "config": config})
    assert {f"local.a{number}" for number in range(300)} <= queues().keys()


@pytest.mark.mesh(auth=True)
def test_a_credential_sees_what_it_may(queues, mesh, wire):
    critic = mesh.mint(role="critic")
    plain = mesh.mint()
    editor = mesh.connect("ed", role="editor")
    editor.anycast("critic", "work")
    editor.anycast("critik", "work")
    wire.dm(plain.id)
    assert queues("--creds", critic) == {
        "critic": (1, 0, 0, [], "unheld"),
        "critik": (1, None, None, [], "unheld"),
        "editor": (0, None, None, ["ed"], None),
        critic.id: (0, 0, 0, [], None),
    }
    only_named = {"editor": (None, None, None, ["ed"], None)}
    assert queues("--creds", plain) == only_named | {plain.id: (1, 0, 0, [], "unheld")}
    assert queues("--creds", mesh.mint("observer")) == only_named
    reader = mesh.mint("dm-reader")
    assert queues("--creds", reader) == {reader.id: (0, 0, 0, None, None)}
    lost = mesh.mint(provision=False)
    assert queues("--creds", lost)[lost.id][-1] == "missing"


@pytest.mark.mesh(auth=True)
def test_what_a_credential_cannot_see_is_said(cli, mesh):
    plain = mesh.mint()
    assert cli("send", mesh.link, "--creds", plain, "--role", "typo", "work").status == 0
    for creds, hidden in [
        (plain, "tasks for roles that it does not hold"),
        (mesh.mint("observer"), "tasks for roles that it does not hold"),
        (mesh.mint(role="critic"), "whether other roles' tasks are in flight"),
    ]:
        unseen = cli("queues", mesh.link, "--creds", creds, "--json").json["unseen"]
        assert unseen.startswith(f"this credential cannot see others' inboxes, or {hidden}")
        assert unseen in cli("queues", mesh.link, "--creds", creds).out
        assert unseen in cli("doctor", mesh.link, "--creds", creds).out


def test_the_answers_to_the_command_itself_are_not_shown_as_waiting(cli, queues, mesh):
    mesh.agent("claude")
    assert cli("ask", mesh.link, "claude", "hi").status == 0
    assert "no-inbox" not in [figures[-1] for figures in queues().values()]


def test_dms_for_an_address_with_no_inbox_are_shown(cli, queues, mesh, wire):
    for _ in range(2):
        assert cli("send", mesh.link, "local.nobody", "lost").status == 0
    assert queues() == {"local.nobody": (2, 0, 0, [], "no-inbox")}
    assert cli("queues", mesh.link, "--json").json["unseen"] is None
    assert "1 address(es) with DMs but no inbox" in cli("doctor", mesh.link).out

    for number in range(25):
        wire.dm(f"local.gone{number}", sender=f"local.gone{number}")
    _, first, *rest, last = cli("queues", mesh.link).out.splitlines()
    assert first.split()[:3] == ["inbox", "local.nobody", "2"]
    assert len(rest) == 19
    assert last.startswith("6 more address(es)")
    assert len(queues()) == 26
