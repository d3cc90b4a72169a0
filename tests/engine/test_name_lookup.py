"""From names to peers: sends, mentions and wait_for_peer."""

import contextlib
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cotal_sync import (
    AmbiguousPeerError,
    CotalTimeoutError,
    SendTimeoutError,
    UnknownPeerError,
)
from tests.support import MAX_WAIT, eventually, listen, on_both_meshes
from tests.support.presence import (
    CREATE,
    DIRECT_GET,
    NO_BEATS,
    STREAM,
    HeldReplies,
    delete_consumers,
    is_entry,
    make_bucket,
    put_row,
    statuses,
)
from tests.support.wire import now_ms

pytestmark = pytest.mark.mesh(presence_ttl=600, daemon=False)


in_both_modes = pytest.mark.parametrize("watching", [True, False], ids=["watch", "read"])


def lasting(mesh, actor="fixed"):
    """Options for a peer whose next run takes over its inbox."""
    return {"creds": mesh.mint()} if mesh.auth else {"actor": actor, "lifecycle_uid": "a" * 26}


def to(sender, name, **options):
    return sender.unicast(name, "hello", **options).message.to


@on_both_meshes
@in_both_modes
@pytest.mark.usefixtures("quick_misses")
def test_a_name_means_one_live_peer_or_else_one_offline_peer(mesh, wire, watching):
    me = mesh.connect("me", watch_presence=watching)
    old = mesh.connect("Bob", **lasting(mesh))
    old.stop()
    eventually(lambda: statuses(me.roster())["Bob"] == "offline")
    assert to(me, "bob") == old.id
    put_row(wire, "local.new", "bob")
    eventually(lambda: "bob" in statuses(me.roster()))
    assert to(me, "BOB") == "local.new"

    put_row(wire, "local.twin", "bob", status="working")
    eventually(lambda: "local.twin" in [row.card.id for row in me.roster()])
    with pytest.raises(AmbiguousPeerError, match=r"local\.new, local\.twin") as ambiguous:
        to(me, "bob")
    assert [row.status for row in ambiguous.value.candidates] == ["idle", "working"]
    assert to(me, "local.twin") == "local.twin"
    for name in ("bo", "me"):
        with pytest.raises(UnknownPeerError) as unknown:
            to(me, name)
        assert unknown.value.name == name
    assert wire.state("DM")["messages"] == 3


@in_both_modes
@pytest.mark.usefixtures("quick_misses")
def test_a_post_is_refused_whole_if_a_mention_is_nobodys_name(mesh, wire, watching):
    me = mesh.endpoint("me", watch_presence=watching)
    mesh.connect("ann")
    put_row(wire, "local.left", status="offline")
    with pytest.raises(UnknownPeerError, match="'ghost'"):
        me.multicast("general", "unsent", mentions=["ann", "ghost"])
    me.multicast("general", "sent", mentions=["Ann", "left", "me"])
    assert [post["mentions"] for _, _, post in wire.stored("CHAT")] == [["ann", "left", "me"]]


@pytest.mark.mesh(auth=True)
@pytest.mark.violates_permissions  # A bearer's rights are unknown, so the watch deletes are tried.
@pytest.mark.usefixtures("quick_misses")
def test_a_signed_in_users_names_never_cross_owners(mesh, wire):
    me = mesh.connect("me", bearer=mesh.bearer("agent"))
    own, foreign = me.id.partition(".")[0], "u_" + "b" * 26
    put_row(wire, f"{foreign}.bob")
    with pytest.raises(UnknownPeerError, match=f"another owner's.*{foreign}.bob"):
        to(me, "bob")
    with pytest.raises(CotalTimeoutError):
        me.wait_for_peer("bob", timeout=0.05)
    assert to(me, f"{foreign}.bob") == f"{foreign}.bob"
    put_row(wire, f"{own}.bob", "Robert")
    assert to(me, "bob") == to(me, "robert") == me.wait_for_peer("bob").card.id == f"{own}.bob"


@in_both_modes
def test_a_send_waits_for_a_live_holder_if_nobody_will_read_the_offline_ones(mesh, wire, watching):
    me = mesh.connect("me", watch_presence=watching)
    # A fixed actor is not enough: each run has its own lifecycle, and so its own inbox.
    for options in ({}, {}, {"actor": "bob"}):
        mesh.connect("bob", **options).stop()
    eventually(lambda: [row.status for row in me.roster()][:3] == ["offline"] * 3)
    with pytest.raises(SendTimeoutError, match="'bob' is offline, and no process will read"):
        to(me, "bob", timeout=1)
    assert wire.state("DM")["messages"] == 0
    sending = [me.futures.unicast("bob", text, timeout=30) for text in "abc"]
    bob = mesh.connect("bob")
    assert [future.result().message.to for future in sending] == [bob.id] * 3
    assert [bob.receive(30).text for _ in sending] == list("abc")


@on_both_meshes
def test_an_offline_holder_whose_inbox_lasts_gets_its_dms_on_its_return(mesh):
    me, login = mesh.connect("me"), lasting(mesh)
    mesh.connect("bob", **login).stop()
    eventually(lambda: statuses(me.roster()).get("bob") == "offline")
    me.unicast("bob", "meanwhile")
    assert mesh.connect("bob", **login).receive(30).text == "meanwhile"


def test_an_inbox_that_has_expired_does_not_count_as_lasting(mesh, wire):
    me, bob = mesh.connect("me"), mesh.connect("bob", **lasting(mesh))
    bob.stop()
    eventually(lambda: statuses(me.roster()).get("bob") == "offline")
    wire.api(f"CONSUMER.DELETE.DM_main.{wire.inbox(bob)['name']}")
    with pytest.raises(SendTimeoutError, match="is offline"):
        to(me, "bob", timeout=1)


@pytest.mark.mesh(auth=True)
def test_a_bucket_made_after_the_streams_does_not_delay_names_that_are_in_it(mesh, wire):
    wire.api(f"STREAM.DELETE.{STREAM}")
    make_bucket(wire)
    put_row(wire, "local.gone", status="offline")
    put_row(wire, "local.one", "twin")
    put_row(wire, "local.two", "twin")
    me = mesh.endpoint("me")
    assert to(me, "gone") == "local.gone"
    with pytest.raises(AmbiguousPeerError):
        to(me, "twin")


@in_both_modes
@pytest.mark.parametrize("others", [0, 1])
def test_a_newcomer_gives_a_peer_whose_row_has_expired_time_to_write(
    mesh, proxy, wire, watching, others
):
    """This is how the bucket looks just after a pause of the broker, or the loss of its store."""
    make_bucket(wire)
    if others:
        put_row(wire, "local.ann")
    me = mesh.endpoint("me", servers=proxy.url, watch_presence=watching)
    sending = me.futures.unicast("bob", "hello", timeout=30)
    eventually(lambda: len(proxy.published(f"$JS.API.STREAM.INFO.{STREAM}")) > 6 or sending.done())
    put_row(wire, "local.bob")
    assert sending.result().message.to == "local.bob"


@in_both_modes
def test_a_miss_is_final_once_peers_have_had_their_time(mesh, watching):
    me = mesh.endpoint("me", watch_presence=watching, presence_ttl=1)
    began = time.monotonic()
    with pytest.raises(UnknownPeerError):
        to(me, "ghost", timeout=math.inf)
    assert time.monotonic() - began >= 1


@in_both_modes
def test_time_in_which_the_bucket_gave_no_answer_makes_no_miss_final(mesh, proxy, wire, watching):
    make_bucket(wire)
    me = mesh.endpoint("me", servers=proxy.url, watch_presence=watching, presence_ttl=1)
    listen(me, "warning")
    me.roster()
    proxy.stall()
    sending = me.futures.unicast("ghost", "hello", timeout=MAX_WAIT)
    time.sleep(1.1)
    resumed = time.monotonic()
    proxy.resume()
    assert isinstance(sending.exception(), UnknownPeerError)
    assert time.monotonic() - resumed >= 0.9


def test_a_deadline_that_comes_before_then_calls_nobody_unknown(mesh):
    me = mesh.connect("me", presence_ttl=60)
    me.roster()
    with pytest.raises(SendTimeoutError, match="'ghost' is not in the roster"):
        to(me, "ghost", timeout=0.3)


def test_a_post_is_not_held_up_for_a_mention_whose_own_post_has_timed_out(mesh):
    me = mesh.connect("me")
    bad = me.futures.multicast("general", "unsent", mentions=["ghost"], timeout=0.5)
    good = me.futures.multicast("general", "sent", timeout=5)
    assert isinstance(bad.exception(), UnknownPeerError | SendTimeoutError)
    assert good.result().seq == 1


def test_a_miss_first_makes_sure_that_the_watch_is_up_to_date(mesh, wire):
    me = mesh.connect("me", **NO_BEATS)
    me.roster()
    delete_consumers(wire)
    put_row(wire, "local.bob")
    assert to(me, "bob") == "local.bob"


def test_a_miss_is_not_judged_by_a_read_that_began_before_the_send(mesh, proxy, wire):
    me = mesh.connect("me", servers=proxy.url, watch_presence=False, **NO_BEATS)

    def stall_at_the_first_row(frame):
        if b"Nats-Subject" in frame.body and not stalled.is_set():
            proxy.stall("down")
            stalled.set()
        return True

    stalled = threading.Event()
    proxy.to_client = stall_at_the_first_row
    with ThreadPoolExecutor(1) as pool:
        pool.submit(me.read_presence)
        eventually(stalled.is_set)
        put_row(wire, "local.bob")
        sending = me.futures.unicast("bob", "hello")
        eventually(lambda: me.health()["pending_sends"])
        proxy.resume()
        assert sending.result().message.to == "local.bob"
    assert len(proxy.published(DIRECT_GET)) == 2


@pytest.mark.usefixtures("quick_misses")
def test_a_stale_view_never_calls_a_peer_unknown(mesh, wire):
    make_bucket(wire)
    wire.put("presence", "_cotal_ttl_reconcile", {})
    me = mesh.connect("me", register_presence=False)
    assert me.roster().view.state == "stale"
    with pytest.raises(SendTimeoutError, match="too stale"):
        to(me, "ghost", timeout=0.3)
    put_row(wire, "local.ann")
    with pytest.raises(UnknownPeerError):
        to(me, "ghost")


def test_an_unpopulated_view_never_calls_a_peer_unknown(mesh, proxy, wire):
    proxy.to_client = lambda frame: not is_entry(frame)
    me = mesh.connect("me", servers=proxy.url)
    with pytest.raises(SendTimeoutError, match="too stale"):
        to(me, "ghost", timeout=1.3)
    assert wire.state("DM")["messages"] == 0


@in_both_modes
@pytest.mark.usefixtures("quick_misses")
def test_after_a_restart_a_miss_waits_for_the_peer_to_write_again(mesh, make_wire, watching):
    mesh.connect("first").stop()
    time.sleep(1)  # A bucket that is made sooner after the streams counts as part of a new space.
    mesh.restart()
    me = mesh.connect("me", watch_presence=watching)
    with pytest.raises(SendTimeoutError, match="newly rebuilt"):
        to(me, "bob", timeout=0.5)
    sending = me.futures.unicast("bob", "hello", timeout=30)
    put_row(make_wire(mesh), "local.bob")
    assert sending.result().message.to == "local.bob"


def test_four_ttls_after_the_wipe_a_miss_is_unknown_again(mesh, wire):
    me = mesh.connect("me", presence_ttl=0.5)
    listen(me, "warning")
    wiped = now_ms()
    wire.api(f"STREAM.DELETE.{STREAM}")
    with pytest.raises(UnknownPeerError):
        to(me, "ghost", timeout=30)
    assert now_ms() - wiped >= 2000


def test_misses_that_find_a_new_bucket_share_one_new_watch(mesh, proxy, wire):
    me = mesh.connect("me", servers=proxy.url, **NO_BEATS)
    me.roster()
    wire.api(f"STREAM.DELETE.{STREAM}")
    make_bucket(wire)
    keys = [f"local.p{number}" for number in range(8)]
    for key in keys:
        put_row(wire, key)
    proxy.stall()
    sending = [me.futures.unicast(key[6:], "hello") for key in keys]
    eventually(lambda: me.health()["pending_sends"] == 8)
    proxy.resume()
    assert [future.result().message.to for future in sending] == keys
    assert len(proxy.published(CREATE)) == 2


@in_both_modes
def test_wait_for_peer_returns_once_a_live_peer_fits(mesh, wire, watching):
    me = mesh.connect("me", role="cook", watch_presence=watching)
    put_row(wire, "local.ann", status="offline")
    mesh.connect("ben", role="waiter")
    for wanted in ({"name": "ann"}, {"role": "cook"}, {"name": "ben", "role": "cook"}):
        with pytest.raises(CotalTimeoutError, match="waiting for a live peer"):
            me.wait_for_peer(**wanted, timeout=0.05)
    with ThreadPoolExecutor(2) as pool:
        by_name = pool.submit(me.wait_for_peer, "ANN", timeout=30)
        by_role = pool.submit(me.wait_for_peer, role="cook", timeout=30)
        ann = mesh.connect("ann", role="cook")
        assert by_name.result().card == by_role.result().card == ann.card


def test_wait_for_peer_does_not_believe_a_stale_roster(mesh, proxy):
    mesh.connect("ann")
    me = mesh.connect("me", servers=proxy.url)
    listen(me, "warning")
    me.wait_for_peer("ann")
    proxy.cut(refuse=True)
    eventually(lambda: not me.presence_view().fresh)
    with pytest.raises(CotalTimeoutError, match="not connected"):
        me.wait_for_peer("ann", timeout=0.05)
    proxy.resume()
    assert me.wait_for_peer("ann", timeout=30).status == "idle"


@pytest.mark.usefixtures("quick_misses")
def test_a_newcomer_is_not_called_unknown_by_an_endpoint_that_has_just_lost_its_watch(mesh, wire):
    me = mesh.connect("me")
    with pytest.raises(UnknownPeerError):
        me.unicast("nobody", "hi", timeout=MAX_WAIT)
    time.sleep(0.6)
    (watch,) = wire.consumers("KV_cotal_presence")
    wire.api(f"CONSUMER.DELETE.KV_cotal_presence_main.{watch['name']}")
    mesh.connect("newcomer")
    with contextlib.suppress(SendTimeoutError):
        me.unicast("newcomer", "hi", timeout=0.3)
    assert me.unicast("newcomer", "hi", timeout=MAX_WAIT).seq


def hold_the_check_for_a_wipe(proxy, wire):
    """A miss describes the bucket twice: to bring the watch up to date, and then for a wipe."""
    return HeldReplies(proxy, wire, f"$JS.API.STREAM.INFO.{STREAM}", skip=1)


@pytest.mark.usefixtures("quick_misses")
def test_nobody_is_called_unknown_before_the_bucket_has_been_checked_for_a_wipe(mesh, proxy, wire):
    me = mesh.connect("me", servers=proxy.url)
    with pytest.raises(UnknownPeerError):
        to(me, "nobody")
    hold_the_check_for_a_wipe(proxy, wire)
    with pytest.raises(SendTimeoutError):
        to(me, "nobody", timeout=0.3)


@pytest.mark.usefixtures("quick_misses")
def test_a_peer_that_appears_while_a_miss_is_being_checked_is_found(mesh, proxy, wire, background):
    me = mesh.connect("me", servers=proxy.url)
    with pytest.raises(UnknownPeerError):
        to(me, "late")
    held = hold_the_check_for_a_wipe(proxy, wire)
    sending = background(me.unicast, "late", "hi", timeout=MAX_WAIT)
    held.replies.wait()
    mesh.connect("late")
    me.wait_for_peer("late")
    held.release()
    assert sending.result(MAX_WAIT).seq == 1
