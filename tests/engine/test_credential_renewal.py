"""Renewal and expiry, with credentials that live for a few seconds."""

import itertools
import threading
import time

import pytest

from cotal_sync.errors import (
    AuthenticationError,
    BrokerUnreachableError,
    CotalTimeoutError,
    CredentialError,
    CredentialExpiredError,
)
from tests.support import MAX_WAIT, Seen, eventually, listen
from tests.support.logins import Creds, logins, make_due, reconnects, violations

pytestmark = pytest.mark.mesh(auth=True)

EVERYTHING = {"read": [">"], "post": [">"]}


class Source:
    """Gives ``text`` or raises it, and records when it was asked and on which thread."""

    def __init__(self, text):
        self.text, self.calls = text, Seen()

    def __call__(self):
        self.calls((time.time(), threading.current_thread().name))
        if isinstance(self.text, Exception):
            raise self.text
        return self.text


@pytest.mark.mesh(ack_wait=10)
@pytest.mark.parametrize("way", ["file", "function", "bearer"])
@pytest.mark.violates_permissions
def test_a_renewal_under_traffic_loses_and_repeats_nothing(mesh, wire, proxy, way):
    holder = (mesh.bearer if way == "bearer" else mesh.mint)(ttl=900, **EVERYTHING)
    given = (lambda: holder.text) if way == "function" else holder
    login = {"bearer" if way == "bearer" else "creds": given}
    peer = mesh.endpoint("a", servers=proxy.url, **login)
    dms, posts, adopted, go = Seen(), Seen(), listen(peer, "creds-adopted"), threading.Event()
    peer.on_dm(lambda dm: (dms(dm), go.wait(MAX_WAIT)))
    peer.on_channel("news", posts)
    peer.start()
    peer.unicast(peer.id, "running")
    dms.wait()
    if way != "bearer":
        holder.renew(900)
    make_due(peer)
    texts, deadline = [], time.monotonic() + MAX_WAIT
    for number in itertools.count():
        texts.append(str(number))
        peer.unicast(peer.id, texts[-1])
        wire.post("news", texts[-1])
        if reconnects(peer):
            break
        assert time.monotonic() < deadline
    go.set()
    eventually(lambda: wire.is_drained(peer) and len(posts) >= len(texts))
    peer.stop()
    assert sorted(dms.texts[1:], key=int) == sorted(posts.texts, key=int) == texts
    first, second = (login.get("auth_token", login["jwt"]) for login in logins(proxy))
    assert first != second and len(adopted) == 1
    assert violations(mesh) == []


@pytest.mark.violates_permissions
def test_credentials_are_renewed_by_the_clock_and_expire_by_it(mesh):
    """One test for all that must wait for a real expiry."""
    replaced, stale, fixed = (mesh.mint(**EVERYTHING) for _ in range(3))
    bearer, events = mesh.bearer(ttl=4, **EVERYTHING), Seen()

    def start(name, **login):
        peer = mesh.endpoint(name, **login)
        for event in ("warning", "error"):
            peer.on(event, lambda error: events((name, error.code)))
        return peer.start()

    replaced.renew(4)
    by_file = start("by file", creds=replaced)
    replaced.renew(900)
    by_bearer = start("by bearer", bearer=bearer)
    bearer.ttl = 900
    stale.renew(4)
    late, never = start("late", creds=stale), start("never", creds=fixed.renew(4))
    for peer in (late, never):
        eventually(lambda peer=peer: (peer.card.name, "credential-expired") in events)
        with pytest.raises(CredentialExpiredError, match=r"expired at 20\d\d-.*get a new one"):
            peer.multicast("a", "hi", timeout=MAX_WAIT)
    assert events.count(("late", "renewal-failed")) == 1
    stale.renew(900)
    for seq, peer in enumerate((by_file, by_bearer, late), 1):
        eventually(lambda peer=peer: peer.grants.expires_at / 1000 > time.time() + 600)
        assert peer.multicast("a", "hi").seq == seq


def test_an_expired_credential_says_so_and_is_never_presented(mesh, proxy):
    creds, bearer = mesh.mint(ttl=-5), mesh.bearer(ttl=-5)
    for login in ({"creds": creds}, {"creds": creds.text}, {"bearer": bearer}):
        with pytest.raises(CredentialExpiredError, match="expired at"):
            mesh.connect("a", servers=proxy.url, **login)
    assert proxy.connections == 0


def test_a_source_that_fails_or_hangs_at_first_fails_the_start(mesh, proxy):
    busy = RuntimeError("too many requests")
    busy.retry_after = 7
    with pytest.raises(CredentialError, match=r"RuntimeError.*too many requests") as caught:
        mesh.connect("a", servers=proxy.url, creds=Source(busy))
    assert caught.value.retry_after == 7
    with pytest.raises(CredentialError, match="not NoneType"):
        mesh.connect("a", servers=proxy.url, creds=Source(None))
    go = threading.Event()
    with pytest.raises(CotalTimeoutError, match="credential source"):
        mesh.connect("a", servers=proxy.url, creds=lambda: go.wait(MAX_WAIT), timeout=0.1)
    go.set()
    assert proxy.connections == 0


def test_a_failing_source_is_retried_with_one_warning_and_no_disturbance(mesh):
    creds = mesh.mint(**EVERYTHING)
    source = Source(creds.text)
    peer = mesh.connect("a", creds=source)
    warnings, adopted = listen(peer, "warning"), listen(peer, "creds-adopted")
    source.text = OSError("vault is down")
    make_due(peer)
    source.calls.wait(4)
    assert (peer.multicast("a", "hi").seq, reconnects(peer)) == (1, 0)
    source.text = creds.renew()
    adopted.wait()
    assert warnings.codes == ["renewal-failed"] and "vault is down" in str(warnings[0])
    assert "cotal-loop" not in {thread for _, thread in source.calls}


def test_retry_after_holds_off_the_source_even_for_a_reconnect(mesh):
    source = Source(mesh.mint().text)
    peer = mesh.connect("a", creds=source)
    source.text = RuntimeError("too many requests")
    source.text.retry_after = 3600
    for _ in range(3):
        peer.reconnect()
    assert (len(source.calls), reconnects(peer)) == (2, 3)


def test_a_successor_that_is_unfit_leaves_the_working_connection_alone(mesh):
    creds = mesh.mint(**EVERYTHING)
    source = Source(creds.text)
    peer = mesh.connect("a", creds=source)
    warnings = listen(peer, "warning")
    source.text = mesh.mint(provision=False).text
    peer.reconnect()
    assert "does not exist" in str(warnings.wait_for_code("renewal-failed"))
    source.text = creds.text
    peer.reconnect()
    source.text = Creds(key=creds.key, lifecycle_uid=creds.lifecycle_uid).text
    with pytest.raises(AuthenticationError):
        peer.reconnect()
    assert "refused the login" in str(warnings.wait(2)[1])
    assert (peer.multicast("a", "hi").seq, peer.id) == (1, creds.id)


def test_a_refused_successor_does_not_prolong_an_outage(mesh, proxy):
    creds = mesh.mint(**EVERYTHING)
    source = Source(creds.text)
    peer = mesh.connect("a", creds=source, servers=proxy.url)
    source.text = Creds(key=creds.key, lifecycle_uid=creds.lifecycle_uid).text
    proxy.cut(refuse=True)
    with pytest.raises(BrokerUnreachableError):
        peer.reconnect()
    sending = peer.futures.multicast("a", "hi", timeout=MAX_WAIT)
    proxy.resume()
    assert sending.result().seq == 1
    assert [login["jwt"] in creds.text for login in logins(proxy)] == [True, False, True]


def test_a_refused_credential_is_fetched_again_from_wherever_its_file_was(
    mesh, proxy, monkeypatch, tmp_path
):
    creds = mesh.mint()
    monkeypatch.chdir(creds.path.parent)
    peer = mesh.connect("a", creds=creds.path.name, servers=proxy.url)
    monkeypatch.chdir(tmp_path)
    revoked = creds.text.splitlines()[1].encode()
    proxy.to_broker = lambda frame: (
        frame.line.replace(revoked, b"x") if revoked in frame.line else True
    )
    errors, renewed = listen(peer, "error"), creds.renew()
    proxy.cut()
    eventually(lambda: reconnects(peer))
    assert logins(proxy)[-1]["jwt"] in renewed
    assert set(errors.codes) <= {"authentication-failed"}
