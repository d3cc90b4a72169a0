"""An inbox whose leader is a node that has not yet got the newest DMs from the stream's leader."""

import pytest

from cotal_sync.errors import NoReplyError
from tests.conversations.scripts import Paused, texts
from tests.support import Seen, eventually
from tests.support.cluster import ELECTION, Cluster
from tests.support.wire import validate

pytestmark = pytest.mark.timeout(400)


def test_a_turn_does_not_end_before_its_last_reply_has_reached_the_inbox(make_wire):
    with Cluster(auth=True) as cluster:
        cluster.agent("claude", script := Paused())
        web = cluster.endpoint("web", timeout=ELECTION)
        turn = web.conversation("claude").send("why?")
        assert next(iter(turn)).text == "on it"
        with cluster.lagging(make_wire(cluster).inbox(web)["name"]):
            script.go.set()
            eventually(lambda: web.wait_for_peer("claude").status == "idle", ELECTION)
            with pytest.raises(NoReplyError):
                turn.result(timeout=1)
        assert turn.result(ELECTION).text == "answer to: why?"
        assert texts(turn.replies()) == ["on it", "answer to: why?"]


def test_a_turn_costs_one_barrier_which_no_handler_sees(make_wire):
    with Cluster(auth=True) as cluster:
        cluster.agent("claude")
        creds = cluster.mint()
        web = cluster.endpoint("web", creds=creds, timeout=ELECTION)
        sibling = cluster.endpoint("web", creds=creds, timeout=ELECTION)
        dms = sibling.on_dm(Seen())
        sibling.start()
        for number in range(10):
            assert web.ask("claude", str(number)).text == f"answer to: {number}"
        web.unicast(web.id, "last")
        assert dms.wait()[0].text == "last"
        stored = [message for *_, message in make_wire(cluster).stored("DM")]
        barriers = [dm for dm in stored if dm["parts"] == [{"kind": "cotal-sync.barrier"}]]
        assert len(barriers) == 10
        validate(barriers[0])
        assert cluster.permission_violations() == []


def test_a_stop_handles_the_dms_that_a_private_inbox_has_yet_to_get(make_wire, background):
    with Cluster() as cluster:
        script = cluster.connect("script", timeout=ELECTION)
        dms = script.on_dm(Seen())
        sender = cluster.connect("sender", timeout=ELECTION)
        with cluster.lagging(make_wire(cluster).inbox(script)["name"]):
            sender.unicast(script.id, "just in time")
            stopping = background(script.stop, timeout=ELECTION)
            with pytest.raises(TimeoutError):
                stopping.result(1)
        stopping.result(ELECTION)
        assert dms.texts == ["just in time"]
