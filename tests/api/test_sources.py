"""Each kind of credential on a real broker: what it logs in with, may do, and keeps secret."""

import logging
import threading
import traceback

import pytest

import cotal_sync
from cotal_sync.errors import AuthenticationError, CredentialError, PermissionDeniedError
from tests.support import MAX_WAIT, Seen, echo, eventually, listen
from tests.support.logins import logins, make_bearer, reconnects, shows_part_of, violations

pytestmark = pytest.mark.mesh(auth=True)

both_ways = pytest.mark.parametrize("way", ["creds", "bearer"])


def login(mesh, way, profile="agent", **rights):
    return {way: (mesh.mint if way == "creds" else mesh.bearer)(profile, **rights)}


def test_creds_as_a_path_text_or_function_are_all_that_a_user_writes(mesh, wire):
    creds = mesh.mint(actor="bot", role="qa", read=["a.>"], post=["b"])
    for given in (str(creds.path), creds.path, creds.text, lambda: creds.text, lambda: creds.path):
        with cotal_sync.connect(mesh.link, name="a", creds=given) as peer:
            row = wire.get("presence", "local.bot")
            assert (row["status"], row["card"]["role"]) == ("idle", "qa")
            assert row["lifecycleUid"] == creds.lifecycle_uid
            assert (peer.grants.read, peer.grants.post) == (("a.>",), ("b",))


def test_a_conflict_with_a_functions_credential_fails_before_any_connection(mesh, proxy):
    creds = mesh.mint()
    for given in ({"creds": lambda: creds.text}, {"bearer": mesh.bearer()}):
        with pytest.raises(CredentialError, match="actor='other' conflicts"):
            mesh.connect("a", servers=proxy.url, actor="other", **given)
    assert proxy.connections == 0


@pytest.mark.violates_permissions
def test_a_bearer_goes_through_the_auth_callout_beside_its_sentinel(mesh, proxy):
    bearer = mesh.bearer()
    token, sentinel = bearer(), bearer.sentinel_creds
    peer = mesh.connect("a", servers=proxy.url, bearer=token, sentinel_creds=sentinel)
    peer.reconnect()
    first, second = logins(proxy)
    assert (first["auth_token"], first["jwt"]) == (token, sentinel.splitlines()[1])
    assert first["name"] == second["name"]
    assert first["name"].startswith(bearer.id.replace(".", "-") + "-")
    assert all(
        f.subject.startswith(f"_INBOX_{first['name']}.") for f in proxy.sent if f.op == "SUB"
    )
    with pytest.raises(AuthenticationError):
        mesh.connect("b", bearer=make_bearer(), sentinel_creds=sentinel)


@pytest.mark.violates_permissions
@both_ways
def test_an_agent_and_an_observer_stay_within_their_grants(mesh, wire, way):
    rights = {"role": "qa", "read": ["team.>"], "post": ["team.a"]}
    agent = mesh.endpoint("agent", role="qa", **login(mesh, way, **rights))
    observer = mesh.endpoint("observer", **login(mesh, way, "observer"))
    errors, posts, tapped = [listen(peer, "error") for peer in (agent, observer)], Seen(), Seen()
    agent.on_dm(echo)
    agent.on_task(echo)
    agent.on_channel("team.a", posts)
    agent.start()
    observer.start().tap(lambda subject, message: tapped(message))
    for count in (1, 2):
        agent.set_status("working")
        assert agent.ask(agent.id, "dm").text == "dm"
        assert agent.ask_role("qa", "task").text == "task"
        agent.multicast("team.a", "post")
        wire.post("team.a", "post")
        assert (len(posts.wait(count)), len(tapped.wait(2 * count))) == (count, 2 * count)
        for peer in (agent, observer):
            assert [row.card.name for row in peer.roster()] == ["agent"]
            assert len(peer.channel_history("team.a")) == 2 * count
            peer.list_channels()
            peer.reconnect()
    agent.stop()
    observer.stop()
    assert not any(errors)
    assert violations(mesh) == []


@pytest.mark.violates_permissions
@both_ways
def test_what_is_forbidden_is_refused_by_name_and_the_connection_stays(mesh, way):
    agent = mesh.connect("agent", timeout=MAX_WAIT, **login(mesh, way, read=["a"], post=["a"]))
    observer = mesh.connect("observer", timeout=MAX_WAIT, **login(mesh, way, "observer"))
    for operation, call in [
        ("publish", lambda: agent.multicast("secret", "hi")),
        ("subscribe", lambda: agent.join_channel("secret")),
        ("publish", lambda: agent.channel_history("secret")),
        ("publish", lambda: observer.multicast("secret", "hi")),
    ]:
        with pytest.raises(PermissionDeniedError, match=r"secret.*minted") as caught:
            call()
        assert (caught.value.operation, caught.value.subject[-7:]) == (operation, ".secret")
    assert list(agent.joined_channels()) == []
    assert (agent.multicast("a", "hi").seq, reconnects(agent)) == (1, 0)


@pytest.mark.violates_permissions
def test_no_secret_shows_in_a_repr_a_log_line_or_a_traceback(mesh, make_mesh, caplog):
    caplog.set_level(logging.DEBUG)
    secret, creds, bearer = "correct-horse-battery-staple", mesh.mint(), mesh.bearer()
    token, shown, answers = bearer(), [], []
    by_token, by_password = make_mesh(token=secret), make_mesh(user="me", password=secret)

    def source():
        if answers:
            raise RuntimeError(f"could not parse {creds.text} or {token}")
        answers.append(creds.text)
        return creds.text

    peers = [by_token.connect("a"), by_password.connect("a"), mesh.connect("a", creds=source)]
    peers.append(mesh.connect("a", bearer=token, sentinel_creds=bearer.sentinel_creds))
    for peer in peers:
        peer.reconnect()
        ctx = peer._sessions.running().engine.ctx
        shown += [peer, peer._repr_html_(), peer.health(), peer.grants, peer.card, peer.roster()]
        shown += [ctx.settings, ctx.credential, vars(peer._sessions.config)]
        peer.stop()
    for link, options in [
        (by_token.link, {"servers": mesh.url}),
        (by_password.link, {"tls": True}),
    ]:
        with pytest.raises(cotal_sync.CotalError) as caught:
            cotal_sync.connect(link, name="a", **options)
        shown += [*traceback.format_exception(caught.value), vars(caught.value)]
    assert "could not renew" in caplog.text
    text = repr([*shown, by_token, creds, bearer]) + caplog.text
    signatures = [jwt.split(".")[2] for jwt in (creds.text.splitlines()[1], token)]
    for hidden in (secret, creds.key.seed, bearer.sentinel_creds.splitlines()[5], *signatures):
        assert not shows_part_of(hidden, text)


def test_a_slow_source_is_asked_once_and_serves_a_later_call(mesh):
    creds, release, calls = mesh.mint(), threading.Event(), Seen()

    def slow():
        calls(None)
        release.wait(MAX_WAIT)
        return creds

    caller = mesh.endpoint("caller", creds=slow)
    hasty = mesh.endpoint("hasty", creds=lambda: release.wait(MAX_WAIT) and creds, timeout=0.01)
    for call in (lambda: caller.receive(0), lambda: caller.roster(0), hasty.deliveries().__next__):
        with pytest.raises(TimeoutError, match="credential source"):
            call()
    assert "credential source" in caller.health()["problems"][0]
    release.set()
    assert caller.unicast("local.bob", "hi", timeout=MAX_WAIT).seq == len(calls) == 1


def test_renewal_outlives_calls_of_the_source_that_hang(mesh, monkeypatch, cleanup):
    creds, release, hung = mesh.mint(), threading.Event(), Seen()
    cleanup.callback(release.set)
    hanging = False

    def source():
        if hanging:
            hung(None)
            release.wait(MAX_WAIT * 2)
        return creds.renew()

    alice = mesh.connect("alice", creds=source)
    adopted, hanging = listen(alice, "creds-adopted"), True
    with monkeypatch.context() as patch:
        patch.setattr("cotal_sync._engine.connection.credentials.SOURCE_TIMEOUT", 0.01)
        eventually(lambda: alice.reconnect(MAX_WAIT) or len(hung) >= 8)
    assert "cannot renew" in alice.health()["problems"][0]
    hanging = False
    alice.reconnect(MAX_WAIT)
    assert adopted.wait() and alice.health()["ok"]
    release.set()


def test_no_chained_exception_carries_the_secret(mesh, tmp_path):
    creds = mesh.mint()
    (tmp_path / "utf-16.creds").write_text(creds.text, encoding="utf-16")
    for given in (tmp_path / "utf-16.creds", creds.key.seed, lambda: int(creds.key.seed)):
        with pytest.raises(CredentialError) as caught:
            mesh.connect("alice", creds=given)
        assert caught.value.__context__ is caught.value.__cause__ is None


def test_a_bearer_for_another_space_is_refused_before_dialling(mesh):
    with pytest.raises(CredentialError, match="the bearer is for space 'main', not 'other'"):
        mesh.connect("alice", bearer=mesh.bearer(), space="other")
