"""Who an endpoint is on an open mesh, and what it leaves on the broker."""

import contextlib

import pytest

import cotal_sync
from tests.conversations.scripts import Paused
from tests.support import MAX_WAIT, Seen, echo, eventually, numbers


def service(mesh, name="desk", **options):
    endpoint = mesh.endpoint(name, **options)
    return endpoint, endpoint.on_dm(Seen())


def test_a_services_processes_share_an_address_and_a_restart_gets_what_came_meanwhile(mesh):
    (peer, _), (web, _) = service(mesh), service(mesh)
    assert peer.id == web.id == "local.svc_desk_" + peer.id[-12:]
    sender = mesh.connect("sender")
    peer.start()
    sender.wait_for_peer("desk")
    peer.stop()
    for text in numbers(3):
        sender.unicast("desk", text)
    restarted, dms = service(mesh, "Desk")
    restarted.start()
    assert [dm.text for dm in dms.wait(3)] == numbers(3)


def test_a_service_gets_the_dms_sent_to_its_id_before_its_first_start(mesh, wire):
    desk, dms = service(mesh)
    other = mesh.connect("other")
    for text in numbers(3):
        wire.dm(other.id)
        wire.dm(desk.id, text)
    desk.start()
    assert [dm.text for dm in dms.wait(3)] == numbers(3)


def handle_one_and_stop(mesh, wire, **options):
    desk, dms = service(mesh, **options)
    wire.dm(desk.start().id, "handled")
    dms.wait()
    eventually(lambda: wire.is_drained(desk))
    desk.stop()
    return desk


def first_dm_of_a_restart(mesh, wire, **options):
    desk, dms = service(mesh, **options)
    wire.dm(desk.id, "meanwhile")
    wire.dm(desk.start().id, "after the start")
    return dms.wait()[0].text


def test_a_service_whose_inbox_expired_gets_what_came_since_and_nothing_twice(mesh, wire):
    desk = handle_one_and_stop(mesh, wire, inactive_threshold=3)
    eventually(lambda: wire.inbox(desk) is None)
    assert first_dm_of_a_restart(mesh, wire, inactive_threshold=3) == "meanwhile"


def test_a_service_whose_inbox_was_evicted_gets_what_came_since_and_nothing_twice(mesh, wire):
    mesh.connect("sets up the space").stop()
    wire.limit_inboxes(4)
    desk = handle_one_and_stop(mesh, wire, watch_presence=False)
    for name in "abcd":
        service(mesh, name, watch_presence=False)[0].start().stop()
    assert wire.inbox(desk) is None
    assert first_dm_of_a_restart(mesh, wire, watch_presence=False) == "meanwhile"


def test_a_dm_that_arrives_while_its_inbox_is_being_evicted_is_not_lost(mesh, wire, proxy):
    mesh.connect("sets up the space").stop()
    wire.limit_inboxes(4)
    desk = handle_one_and_stop(mesh, wire, watch_presence=False)
    for name in "abc":
        service(mesh, name, watch_presence=False)[0].start().stop()
    deletion = f"$JS.API.CONSUMER.DELETE.DM_main.{wire.inbox(desk)['name']}"

    def send_before_the_deletion(frame):
        if frame.subject == deletion:
            wire.dm(desk.id, "just then")
        return True

    proxy.to_broker = send_before_the_deletion
    service(mesh, "newcomer", servers=proxy.url, watch_presence=False)[0].start().stop()
    assert wire.inbox(desk) is None
    assert first_dm_of_a_restart(mesh, wire, watch_presence=False) == "just then"


def test_a_slow_eviction_does_not_undo_a_later_one(mesh, wire, proxy):
    mesh.connect("sets up the space").stop()
    wire.limit_inboxes(6)
    for name in "abc":
        handle_one_and_stop(mesh, wire, name=name, watch_presence=False)
    desk = handle_one_and_stop(mesh, wire, watch_presence=False)
    for name in "de":
        handle_one_and_stop(mesh, wire, name=name, watch_presence=False)
    newcomers = ["w", "x", "y", "z"]

    def let_others_evict_first(frame):
        while ".CONSUMER.DELETE." in frame.subject and newcomers:
            service(mesh, newcomers.pop(), watch_presence=False)[0].start().stop()
        return True

    proxy.to_broker = let_others_evict_first
    # The others have taken the room that it makes.
    with contextlib.suppress(cotal_sync.BrokerError):
        service(mesh, "slow", servers=proxy.url, watch_presence=False)[0].start().stop()
    assert wire.inbox(desk) is None
    assert first_dm_of_a_restart(mesh, wire, watch_presence=False) == "meanwhile"


def test_a_new_lifecycle_of_a_service_gets_none_of_the_old_ones_dms(mesh, wire):
    handle_one_and_stop(mesh, wire)
    assert first_dm_of_a_restart(mesh, wire, lifecycle_uid="a" * 32) == "after the start"


def test_a_script_never_receives_the_dms_of_an_earlier_run(mesh):
    first, sender = mesh.connect("script"), mesh.connect("sender")
    sender.unicast("script", "for the first run")
    first.stop()
    second = mesh.connect("script")
    dms = second.on_dm(Seen())
    assert second.id != first.id
    sender.unicast(second.id, "for the second run")
    assert [dm.text for dm in dms.wait()] == ["for the second run"]


def test_identity_asks_for_an_address_outright_and_is_ignored_beside_a_credential(mesh, make_mesh):
    named, _ = service(mesh)
    assert mesh.endpoint("other", identity="desk").id == named.id
    assert mesh.endpoint("other", identity="de-sk").id != mesh.endpoint("x", identity="de_sk").id
    assert service(mesh, actor="mine")[0].id == "local.mine"
    auth = make_mesh(auth=True)
    creds = auth.mint()
    assert auth.connect("desk", creds=creds, identity="desk").id == creds.id


def test_the_address_of_a_name_never_changes(mesh):
    desk = mesh.connect("x", identity="Help Desk")
    assert desk.id == "local.svc_help_desk_d07c1a663f50"
    assert desk.roster()[0].lifecycle_uid == "18bf8515fa39e7c1e5e73443fbdbce92"


def test_a_callers_inbox_is_made_when_needed_and_goes_at_its_stop(mesh, wire):
    bob, web = mesh.connect("bob"), mesh.endpoint("web")
    web.unicast(bob.id, "no inbox for this")
    assert len(wire.consumers("DM")) == 1
    bob.receive(MAX_WAIT).reply("before the inbox was made")
    with web.receive(MAX_WAIT) as dm:
        assert dm.text == "before the inbox was made"
    bob.on_dm(echo)
    web.stop()
    assert len(wire.consumers("DM")) == 1
    bob.unicast(web.id, "while it was stopped")
    assert web.start().receive(MAX_WAIT).text == "while it was stopped"


def test_the_inbox_of_a_process_that_is_cut_off_goes_within_seconds_and_comes_back(
    mesh, wire, proxy
):
    web = mesh.connect("web", servers=proxy.url)
    web.on("warning", Seen())
    proxy.cut(refuse=True)
    wire.dm(web.id, "meanwhile")
    eventually(lambda: not wire.consumers("DM"))
    proxy.resume()
    assert web.receive(MAX_WAIT).text == "meanwhile"


def test_a_turn_that_an_earlier_broker_had_fails_and_holds_up_no_other(mesh, wire, caller):
    agent, web = mesh.agent("claude", script := Paused(), identity="claude"), caller()
    web.conversation("claude", id="1").send("lost")
    script.began.wait()
    web.stop(), agent.stop(), script.go.set()
    wire.api("STREAM.DELETE.DM_main")
    mesh.agent("claude", identity="claude")
    chat = caller().conversation("claude", id="1")
    assert chat.ask("new", timeout=MAX_WAIT).text == "answer to: new"
    with pytest.raises(cotal_sync.PeerFailedError, match="before the broker lost its DMs"):
        chat.turns[0].result(MAX_WAIT)


def test_a_turn_outlasts_a_restart_of_the_broker(mesh, caller):
    web = caller()
    bob = mesh.connect("bob", identity="bob")
    web.conversation("bob", id="1").send("kept")
    web.stop(), bob.stop()
    mesh.restart()
    mesh.connect("bob", identity="bob").on_dm(echo)
    assert caller().conversation("bob", id="1").turns[0].result(MAX_WAIT).text == "kept"
