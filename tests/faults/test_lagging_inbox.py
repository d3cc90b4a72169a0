"""An inbox whose leader is a node that has not yet got the newest DMs from the stream's leader."""

from concurrent.futures import wait

import pytest

from cotal_sync.errors import NoReplyError
from tests.conversations.scripts import Paused, texts
from tests.engine.test_minting_again import RIGHTS, is_retired, mint_again
from tests.support import Seen, eventually
from tests.support.cluster import ELECTION, Cluster

pytestmark = pytest.mark.timeout(400)


def barriers(wire):
    stored = [message for *_, message in wire.stored("DM")]
    return [dm for dm in stored if dm["parts"] == [{"kind": "cotal-sync.barrier"}]]


@pytest.mark.parametrize("watch_presence", [True, False])
def test_a_turn_does_not_end_before_its_last_reply_has_reached_the_inbox(make_wire, watch_presence):
    with Cluster(auth=True) as cluster:
        cluster.agent("claude", script := Paused())
        web = cluster.endpoint("web", timeout=ELECTION, watch_presence=watch_presence)
        turn = web.conversation("claude").send("why?")
        assert next(iter(turn)).text == "on it"
        with cluster.lagging(make_wire(cluster).inbox(web)["name"]):
            script.go.set()
            eventually(lambda: web.wait_for_peer("claude").status == "idle", ELECTION)
            with pytest.raises(NoReplyError):
                turn.result(timeout=2)
        assert turn.result(ELECTION).text == "answer to: why?"
        assert texts(turn.replies()) == ["on it", "answer to: why?"]


def test_a_stop_handles_the_dms_that_a_private_inbox_has_yet_to_get(make_wire, background):
    with Cluster() as cluster:
        script = cluster.connect("script", timeout=ELECTION)
        dms = script.on_dm(Seen())
        sender = cluster.connect("sender", timeout=ELECTION)
        with cluster.lagging(make_wire(cluster).inbox(script)["name"]):
            sender.unicast(script.id, "just in time")
            stopping = background(script.stop, timeout=ELECTION)
            assert not wait([stopping], timeout=3).done
        stopping.result(ELECTION)
        assert dms.texts == ["just in time"]


def test_an_old_inbox_is_not_left_before_it_has_caught_up(make_wire):
    with Cluster(auth=True) as cluster:
        creds = cluster.mint(**RIGHTS)
        desk = cluster.connect("desk", creds=creds, timeout=ELECTION)
        dms = desk.on_dm(Seen())
        sender = cluster.connect("sender", timeout=ELECTION)
        wire = make_wire(cluster)
        with cluster.lagging(wire.inbox(desk)["name"]):
            sender.unicast(creds.id, "before the mint")
            mint_again(cluster, creds)
            eventually(lambda: desk.id != creds.id, ELECTION)
            eventually(lambda: is_retired(desk) or barriers(wire), ELECTION)
        eventually(lambda: is_retired(desk), ELECTION)
        eventually(lambda: dms.texts == ["before the mint"])


def test_an_inbox_that_has_yet_to_get_a_dm_is_not_evicted_as_empty(make_wire):
    with Cluster() as cluster:

        def run_service(name):
            service = cluster.endpoint(name, timeout=ELECTION, watch_presence=False)
            service.on_dm(Seen())
            service.start().stop()
            return service

        cluster.connect("sets up the space", timeout=ELECTION).stop()
        make_wire(cluster).limit_inboxes(4)
        cluster.heal()
        desk, *others = map(run_service, ["desk", "a", "b", "c"])
        with cluster.lagging(make_wire(cluster).inbox(desk)["name"]):
            make_wire(cluster).dm(desk.id)
            run_service("newcomer")
            names = " ".join(cluster.consumer_names("DM_main"))
        kept = [each.id.replace(".", "-") in names for each in (desk, *others)]
        assert (kept[0], kept.count(False)) == (True, 2)
