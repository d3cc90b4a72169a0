"""A message that keeps ending ``deliveries()`` loops and programs that call ``receive()``."""

import contextlib

import pytest

import cotal_sync
from tests.support import MAX_WAIT, eventually, listen, on_both_meshes

#: The attempts that a message gets where no handler has a ``max_attempts``.
LIMIT = 20


@pytest.fixture
def restart(mesh, tmp_path):
    """Gives the next run of a program, which has the same inbox, role and store as the last."""
    login = {"creds": mesh.mint(role="r")} if mesh.auth else {"identity": "desk", "role": "r"}

    def restart():
        desk = mesh.endpoint("desk", store=tmp_path / "store.db", **login)
        listen(desk, "warning")
        return desk.start()

    return restart


def raise_in_loop(desk):
    """Returns whether the loop got a message."""
    with contextlib.suppress(ZeroDivisionError):
        for _ in desk.deliveries(2):
            raise ZeroDivisionError
        return False
    return True


@on_both_meshes
@pytest.mark.parametrize("kind", ["dm", "anycast"])
def test_a_message_that_ends_each_run_is_set_aside_and_its_asker_told(mesh, restart, kind):
    desk = restart()
    web = mesh.connect("web")
    web.wait_for_peer("desk")
    asking = web.futures.ask("desk", "bad") if kind == "dm" else web.futures.ask_role("r", "bad")
    runs = 0
    while raise_in_loop(desk):
        runs += 1
        assert runs <= LIMIT + 2
        desk.stop()
        desk = restart()
    (failed,) = eventually(desk.failed)
    assert (failed.message.text, failed.reason, runs >= LIMIT) == ("bad", "crashed", True)
    assert isinstance(asking.exception(MAX_WAIT), cotal_sync.RemoteError)


def test_so_is_one_that_ends_each_loop_of_one_run(restart):
    desk = restart()
    desk.unicast(desk.id, "bad")
    assert [raise_in_loop(desk) for _ in range(LIMIT + 3)] == [True] * (LIMIT + 2) + [False]
    assert eventually(desk.failed)[0].reason == "crashed"


def test_a_with_block_counts_its_failures_across_runs(mesh, restart):
    desk = restart()
    asking = mesh.connect("web").futures.ask(desk.id, "bad")
    for _ in range(5):
        with contextlib.suppress(ZeroDivisionError), desk.receive(MAX_WAIT):
            raise ZeroDivisionError
        desk.stop()
        desk = restart()
    assert [failed.reason for failed in desk.failed()] == ["max-attempts"]
    assert isinstance(asking.exception(MAX_WAIT), cotal_sync.RemoteError)


@pytest.mark.parametrize("kind", ["dm", "anycast"])
def test_a_message_that_is_handed_back_on_purpose_is_never_set_aside(restart, kind):
    desk = restart()
    desk.unicast(desk.id, "later") if kind == "dm" else desk.anycast("r", "later")
    for _ in range(LIMIT + 4):
        desk.receive(MAX_WAIT).nak()
        desk.stop()
        desk = restart()
    assert (desk.receive(MAX_WAIT).attempt, desk.failed()) == (1, [])


@pytest.mark.mesh(auth=True)
@pytest.mark.parametrize("delivery_class", ["live", "durable"])
def test_a_post_that_ends_each_loop_is_set_aside(mesh, delivery_class):
    mesh.set_channel("news", delivery_class=delivery_class)
    desk = mesh.connect("desk", creds=mesh.mint(read=["news"]), channels=["news"])
    listen(desk, "warning")
    mesh.connect("web").multicast("news", "bad")
    assert [raise_in_loop(desk) for _ in range(LIMIT + 1)] == [*[True] * LIMIT, False]
    assert [(each.message.text, each.reason) for each in desk.failed()] == [("bad", "crashed")]


def test_a_new_loop_over_a_kept_iterator_gets_the_message_that_ended_the_last(mesh):
    desk = mesh.connect("desk")
    mesh.connect("web").unicast("desk", "hard")
    inbox = desk.deliveries(2)
    with pytest.raises(ZeroDivisionError):
        for _ in inbox:
            raise ZeroDivisionError
    assert [delivery.text for delivery in inbox] == ["hard"]
    assert list(inbox) == []


def test_a_first_loop_moves_on_from_a_message_that_next_gave(mesh):
    desk = mesh.connect("desk")
    web = mesh.connect("web")
    web.unicast("desk", "header")
    web.unicast("desk", "row")
    inbox = desk.deliveries(2)
    assert next(inbox).text == "header"
    assert [delivery.text for delivery in inbox] == ["row"]
