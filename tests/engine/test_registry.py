"""The channel registry and the list of channels."""

import pytest

from tests.support import listen, on_both_meshes
from tests.support.channels import flood
from tests.support.wire import envelope


def rows(endpoint):
    return [
        (c.channel, c.messages, c.delivery_class, c.replay, c.replay_window)
        for c in endpoint.list_channels()
    ]


def listers(mesh):
    """Each way of reading the registry: by a watch, by Direct Get, and key by key."""
    everybody = [mesh.connect("watching"), mesh.connect("not", watch_channels=False)]
    if mesh.auth:
        everybody += [
            mesh.connect("narrow", creds=mesh.mint()),
            mesh.connect("observer", creds=mesh.mint("observer")),
            mesh.endpoint("observer", creds=mesh.mint("observer"), watch_channels=False),
            mesh.endpoint("observer", bearer=mesh.bearer("observer"), watch_channels=False),
        ]
    return everybody


@on_both_meshes
def test_the_list_merges_the_registry_with_what_was_posted_and_follows_changes(mesh, wire):
    everybody = listers(mesh)
    assert [rows(me) for me in everybody] == [[]] * len(everybody)
    mesh.set_channel(None, replay_window="2h")
    mesh.set_channel("team.quiet", replay=False, delivery_class="live", description="Hush")
    mesh.set_channel("deleted")
    mesh.set_channel("removed")
    flood(wire, "general", ["a", "b"])
    wire.post("general", sender="local.other")
    wire.store("cotal.main.chat.NOTANOWNER.x.general", envelope())
    for me in everybody:
        assert [row[0] for row in rows(me)] == ["deleted", "general", "removed", "team.quiet"]
    wire.put("channels", "deleted", b"", {"KV-Operation": "DEL"})
    wire.put("channels", "removed", {"removed": True})
    for me in everybody:
        assert rows(me) == [
            ("general", 3, "durable", True, 7200),
            ("team.quiet", 0, "live", False, 7200),
        ]
        general, quiet = me.list_channels()
        assert (general.config, quiet.config.description) == (None, "Hush")


@on_both_meshes
def test_a_list_without_a_watch_sends_no_request_for_each_channel(mesh, proxy):
    for number in range(40):
        mesh.set_channel(f"c{number}")
    me = mesh.connect("me", servers=proxy.url, read_once=True)
    before = len(proxy.published("$JS.API."))
    assert len(me.list_channels()) == 40
    assert len(proxy.published("$JS.API.")) - before < 10


@pytest.mark.parametrize("watch", [True, False])
def test_a_bad_entry_is_ignored_whole_with_a_warning(mesh, wire, watch):
    me = mesh.connect("me", watch_channels=watch)
    warnings = listen(me, "warning")
    wire.put("channels", "general", {"replay": False, "replayWindow": "soon"})
    wire.put("channels", "junk", b"[")
    wire.post("general")
    assert rows(me) == [("general", 1, "durable", True, None)]
    assert me.join_channel("general").backfilled == 1
    assert any("'general': its replayWindow" in str(warning) for warning in warnings.wait(3))


def test_a_registry_that_was_made_anew_keeps_no_old_entry(mesh, wire):
    me = mesh.connect("me")
    mesh.set_channel("old")
    assert [row[0] for row in rows(me)] == ["old"]
    wire.api("STREAM.DELETE.KV_cotal_channels_main")
    mesh.set_channel("new")
    assert [row[0] for row in rows(me)] == ["new"]


def test_a_reader_of_a_space_that_nobody_has_used_lists_nothing(mesh):
    assert rows(mesh.endpoint("me", read_once=True)) == []
