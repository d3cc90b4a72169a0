"""An integer past 2^53 stays exact between Python peers, and is refused where it would not."""

import json

import pytest

from cotal_sync import DataPart, NotSentError
from cotal_sync.testing._daemon_wire import as_javascript
from tests.support import echo, eventually, on_both_meshes

BIG = 2**60 + 1
DATA = {"ids": [1, -BIG]}
REFUSAL = r"data\['ids'\]\[1\] is an integer past 2\^53"


@on_both_meshes
def test_python_peers_get_it_exactly(mesh):
    bob = mesh.peer("bob", lambda dm: dm.data, role="worker")
    mesh.agent("claude")
    alice = mesh.connect("alice")
    assert alice.ask("bob", data=DATA).data == DATA
    alice.futures.unicast("bob", data=DATA).result()
    alice.anycast("worker", data=DATA)
    assert [each.data for each in bob.wait(3)] == [DATA] * 3
    with pytest.raises(NotSentError):
        alice.futures.unicast("nobody", data=DATA, timeout=0.2).result()


@on_both_meshes
def test_it_is_refused_at_the_call_if_an_agent_would_read_it(mesh):
    agent = mesh.agent("claude", role="support")
    alice = mesh.connect("alice")
    sends = [("unicast", "claude"), ("unicast", agent.id), ("anycast", "support")]
    for api in (alice, alice.futures):
        for verb, to in [*sends, ("multicast", "general")]:
            with pytest.raises(ValueError, match=REFUSAL):
                getattr(api, verb)(to, data=DATA)
    with pytest.raises(ValueError, match=r"parts\[1\]\['data'\] is an integer"):
        alice.unicast("claude", data=1, parts=[DataPart(BIG)])
    alice.unicast("claude", f"id:{BIG}", data=[str(BIG), 2**53, 1e300, 0.1234567890123456])
    with alice.receive(timeout=10) as dm, pytest.raises(ValueError, match=REFUSAL):
        dm.reply(data=DATA)


def test_it_is_refused_for_a_role_that_an_agent_has_left_though_a_worker_has_answered(mesh):
    agent = mesh.agent("claude", role="support")
    alice = mesh.connect("alice")
    alice.wait_for_peer("claude")
    agent.stop()
    eventually(lambda: all(row.status == "offline" for row in alice.roster() if row.card.role))
    with mesh.endpoint("unlisted", role="support", register_presence=False) as worker:
        worker.on_task(echo)
        alice.ask_role("support", "hello")
    with pytest.raises(ValueError, match=REFUSAL):
        alice.anycast("support", data=DATA)


@on_both_meshes
def test_a_post_is_refused_only_if_the_daemon_would_copy_it(mesh):
    mesh.set_channel("fast", delivery_class="live")
    bob = mesh.peer("bob", channels=["fast", "kept"])
    alice = mesh.connect("alice")
    alice.multicast("fast", data=DATA)
    assert bob.wait(1)[0].data == DATA
    for channel, mentions in (("kept", None), ("fast", ["bob"])):
        if mesh.auth:
            with pytest.raises(ValueError, match=REFUSAL):
                alice.multicast(channel, data=DATA, mentions=mentions)
        else:
            assert alice.multicast(channel, data=DATA, mentions=mentions).message.data == DATA


def test_the_stand_ins_write_numbers_as_javascript_does():
    numbers = [BIG, 2**53 + 1, 2**53, 10**21, 10**400, 1.0, 0.5, True, {"a": str(BIG)}]
    assert json.dumps(as_javascript(numbers)) == (
        "[1152921504606847000, 9007199254740992, 9007199254740992, 1e+21, null, 1, 0.5, true, "
        f'{{"a": "{BIG}"}}]'
    )
