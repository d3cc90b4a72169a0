"""The interop scenario of Cotal's SPEC section 12, under least-privilege credentials."""

import base64
import hashlib
import json

import pytest

from cotal_sync import ArtifactPart
from cotal_sync.errors import DigestMismatchError
from tests.support import MAX_WAIT, Seen, eventually, on_both_meshes
from tests.support.channels import receive_until
from tests.support.wire import validate

ALICE, BOB = "u_" + "a" * 26 + ".alice", "u_" + "b" * 26 + ".bob"
CHANNEL = "team.backend"


@pytest.mark.parametrize(
    ("mesh", "login"),
    [
        ("open", None),
        ("auth", "creds"),
        pytest.param("auth", "bearer", marks=pytest.mark.violates_permissions),
    ],
    indirect=["mesh"],
)
def test_the_interop_scenario(mesh, wire, make_proxy, login):
    proxies, troubles = {}, Seen()

    def join(principal, role=None, post=()):
        owner, actor = principal.split(".")
        options = {"owner": owner, "actor": actor}
        if login:
            issue = mesh.mint if login == "creds" else mesh.bearer
            options = {login: issue(role=role, read=[CHANNEL], post=post, **options)}
        proxies[principal] = make_proxy(mesh)
        me = mesh.endpoint(actor, role=role, servers=proxies[principal].url, **options)
        me.on("error", troubles), me.on("warning", troubles)
        return me.start()

    alice, bob = join(ALICE, post=[CHANNEL]), join(BOB, "reviewer")
    carol = join("local.carol", "reviewer")
    for me in (alice, bob):
        assert me.join_channel(CHANNEL).durable == mesh.auth
        validate(wire.get("presence", me.id), "Presence")
    assert eventually(lambda: {ALICE, BOB} <= {row.card.id for row in alice.roster()})

    alice.multicast(CHANNEL, "Can you review this?", mentions=["bob"], context_id="ctx-1")
    with bob.receive(MAX_WAIT) as post:
        assert (post.kind, post.channel, post.sender.id) == ("channel", CHANNEL, ALICE)
        assert (post.historical, post.mentions_me) == (False, True)
    alice.unicast(BOB, "Direct note.")
    with bob.receive(MAX_WAIT) as dm:
        assert (dm.kind, dm.text, dm.sender.id) == ("dm", "Direct note.", ALICE)

    tasks = Seen()
    bob.on_task(tasks), carol.on_task(tasks)
    alice.anycast("reviewer", "One of you, please.")
    eventually(lambda: not wire.state("TASK")["messages"])
    assert [(task.kind, task.text) for task in tasks] == [("anycast", "One of you, please.")]

    # The joiner is held up after subscribing, so that one post is both live and in its replay.
    late, overlap = join("local.dave"), []

    def post_during_the_join(frame):
        if "STREAM.INFO.CHAT" in frame.subject and not overlap:
            overlap.append(alice.multicast(CHANNEL, "during"))
        return True

    proxies[late.id].to_broker = post_during_the_join
    late.join_channel(CHANNEL)
    alice.multicast(CHANNEL, "end")
    got = [(post.text, post.historical) for post in receive_until(late, "end")]
    assert got == [("Can you review this?", True), ("during", False)]

    assert mesh.permission_violations() == []
    for me in (alice, bob, carol, late):
        me.stop()
    # A bearer does not list its rights, so at the stop it tries to delete its watches.
    assert all("CONSUMER.DELETE.KV_" in line for line in mesh.permission_violations())
    for principal, proxy in proxies.items():
        check_conduct(principal, proxy, login)
    assert [repr(trouble) for trouble in troubles] == []


def check_conduct(principal, proxy, login):
    """One identity on every subject and envelope, and the connection's id on its inbox alone."""
    for frame in proxy.published("cotal.main."):
        assert f".{principal}" in frame.subject
        if frame.subject.split(".")[2] in ("chat", "inst", "svc"):
            headers, _, body = frame.body.partition(b"\r\n\r\n")
            message = json.loads(body)
            validate(message)
            assert message["from"]["id"] == principal
            assert headers.split(b"\r\n")[1:] == [f"Nats-Msg-Id: {message['id']}".encode()]
            assert len(message.keys() & {"channel", "to", "toService"}) == 1
    assert {f.subject for f in proxy.published("$KV.")} == {f"$KV.cotal_presence_main.{principal}"}
    inboxes = {f.subject.split(".")[0] for f in proxy.sent if f.subject.startswith("_INBOX")}
    assert len(inboxes) == 1
    if login:
        hello = json.loads(proxy.sent[0].line.removeprefix(b"CONNECT "))
        connection_id = hello["name"] if login == "bearer" else read_claims(hello["jwt"])["sub"]
        assert inboxes == {f"_INBOX_{connection_id}"}


def read_claims(jwt):
    return json.loads(base64.urlsafe_b64decode(jwt.split(".")[1] + "=="))


@on_both_meshes
def test_an_artifact_part_travels_and_verifies_its_bytes(mesh):
    alice, bob = mesh.connect("alice"), mesh.connect("bob", channels=["general"])
    alice.multicast("general", parts=[ArtifactPart.of(b"abc", "notes.txt", "text/plain")])
    [part] = bob.receive(MAX_WAIT).message.parts
    assert part.digest == "sha256:" + hashlib.sha256(b"abc").hexdigest()
    assert part.verify(b"abc") == b"abc"
    with pytest.raises(DigestMismatchError):
        part.verify(b"abd")
