"""Any replica may serve a Direct Get, even one that is dead or cut off from its leader."""

from datetime import datetime, timezone

import pytest

from cotal_sync import CotalTimeoutError
from tests.support import eventually
from tests.support.leaderless import LeaderlessReplica, Replicas
from tests.support.presence import DIRECT_GET, STREAM, make_bucket, put_row, statuses

pytestmark = pytest.mark.mesh(presence_ttl=600)


@pytest.fixture
def reader(mesh, proxy, wire):
    make_bucket(wire)
    put_row(wire, "local.ann")
    proxy.to_client = Replicas()
    return mesh.connect("reader", servers=proxy.url, read_once=True)


@pytest.mark.parametrize("answer", [Replicas.EMPTY, False], ids=["outdated", "silent"])
def test_a_read_is_repeated_until_a_current_replica_answers(reader, proxy, answer):
    proxy.to_client = Replicas(answer)
    roster = reader.read_presence()
    assert (statuses(roster), roster.view.fresh) == ({"ann": "idle"}, True)


def test_a_name_is_found_although_the_first_replica_lacks_it(reader, proxy, wire):
    put_row(wire, "local.ben")
    wire.api("STREAM.CREATE.DM_main", {"name": "DM_main", "subjects": ["cotal.main.inst.>"]})
    proxy.to_client = Replicas(Replicas.EMPTY)
    assert reader.unicast("ben", "hello").message.to == "local.ben"


@pytest.mark.parametrize(
    "replicas",
    [lambda: Replicas(then=Replicas.EMPTY), lambda: LeaderlessReplica(STREAM)],
    ids=["outdated", "leaderless"],
)
def test_a_read_that_no_leader_confirms_takes_nobody_offline(reader, proxy, replicas):
    proxy.to_client = replicas()
    with pytest.raises(CotalTimeoutError) as failed:
        reader.read_presence(timeout=0.3)
    roster = failed.value.roster
    assert (statuses(roster), roster.view.fresh) == ({"ann": "idle"}, False)


def test_a_read_waits_out_an_election(reader, proxy):
    proxy.to_client = replica = LeaderlessReplica(STREAM, answers=2)
    assert reader.read_presence().view.fresh
    assert len(replica.described) == 2


def test_peers_get_a_heartbeat_to_write_again_after_an_election(mesh, proxy, wire, background):
    make_bucket(wire)
    proxy.to_client = replicas = Replicas()
    reader = mesh.connect("reader", servers=proxy.url, read_once=True, presence_ttl=2)
    replicas.cluster["leader_since"] = datetime.now(timezone.utc).isoformat()
    reading = background(reader.read_presence)
    eventually(lambda: len(proxy.published(DIRECT_GET)) > 1)
    put_row(wire, "local.ann")
    assert statuses(reading.result()) == {"ann": "idle"}


def test_a_bucket_whose_last_message_was_deleted_can_be_read(reader, proxy, wire):
    wire.api(f"STREAM.MSG.DELETE.{STREAM}", {"seq": put_row(wire, "local.ben")})
    proxy.to_client = Replicas(replicas=[{"current": True}])
    assert statuses(reader.read_presence()) == {"ann": "idle"}


def test_channels_are_listed_from_a_current_replica(mesh, proxy, wire):
    mesh.connect("ann")
    wire.put("channels", "news", {})
    proxy.to_client = Replicas(Replicas.EMPTY)
    me = mesh.endpoint("me", servers=proxy.url, watch_presence=False)
    assert [info.channel for info in me.list_channels()] == ["news"]
