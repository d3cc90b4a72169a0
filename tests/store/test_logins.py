"""Logins that share a URL, a name and a store share no rows, new or from 0.2.0."""

import asyncio
import contextlib
import hashlib
import json
import math
import re
import sqlite3
from pathlib import Path
from types import SimpleNamespace

import nats
import pytest

import cotal_sync
from tests.support import MAX_WAIT, Seen, listen
from tests.support.tls import Certificates

TENANTS = ("acme", "globex")
ADDRESS = "local.svc_desk_0c4414955cf7"


def accounts(user):
    users = {name: {"jetstream": "enabled", "users": [user(name)]} for name in TENANTS}
    return {"accounts": users}


@pytest.fixture
def shared_broker(make_mesh):
    return make_mesh(config=accounts(lambda name: {"user": name, "password": "pw"}))


@pytest.fixture
def desk(cleanup, tmp_path):
    def make(mesh, store=tmp_path / "store.db", **options):
        endpoint = cotal_sync.CotalEndpoint(
            servers=mesh.url,
            name="desk",
            identity="desk",
            store=store,
            conversation_ttl=math.inf,
            **options,
        )
        cleanup.callback(endpoint.stop)
        return endpoint

    return make


def as_user(name):
    return {"user": name, "password": "pw"}


def fail_a_dm(endpoint, text):
    failures = listen(endpoint, "failed")
    endpoint.on_dm(lambda dm: dm.fail("declined"))
    endpoint.start().unicast(endpoint.id, text)
    failures.wait()
    endpoint.stop()


def failed_texts(endpoint):
    return [entry.message.text for entry in endpoint.failed()]


def test_each_user_has_its_own_rows(shared_broker, desk):
    for name in TENANTS:
        fail_a_dm(desk(shared_broker, **as_user(name)), name)
    for name in TENANTS:
        assert failed_texts(desk(shared_broker, **as_user(name))) == [name]
        assert failed_texts(desk(shared_broker, consume=False, **as_user(name))) == [name]


def test_an_endpoint_with_no_inbox_finds_its_rows_at_another_url_and_with_no_broker(mesh, desk):
    fail_a_dm(desk(mesh), "kept")
    elsewhere = SimpleNamespace(url=mesh.url.replace("127.0.0.1", "localhost"))
    assert failed_texts(desk(elsewhere, read_once=True)) == ["kept"]
    mesh.stop()
    assert failed_texts(desk(mesh)) == ["kept"]


def test_each_client_certificate_has_its_own_rows(make_mesh, desk, tmp_path):
    certificates = Certificates(tmp_path)
    tls = certificates.config | {"ca_file": str(certificates.authority), "verify_and_map": True}
    mesh = make_mesh(config=accounts(lambda name: {"user": f"CN={name}"}) | {"tls": tls})
    for name in TENANTS:
        fail_a_dm(desk(mesh, tls=certificates.client_context(name)), name)
    for name in TENANTS:
        assert failed_texts(desk(mesh, tls=certificates.client_context(name))) == [name]


def test_rows_follow_a_login_to_a_wiped_broker_and_the_store_holds_no_token(
    make_mesh, desk, tmp_path
):
    first = make_mesh(token="first secret")
    fail_a_dm(desk(first, token="first secret"), "kept")
    first.stop()
    for token, texts in ("another secret", []), ("first secret", ["kept"]):
        mesh = make_mesh(token=token, port=first.port)
        endpoint = desk(mesh, token=token).start()
        assert failed_texts(endpoint) == texts
        endpoint.stop()
        mesh.stop()
    assert b"secret" not in (tmp_path / "store.db").read_bytes()


async def fill_dm_stream(mesh, tenant, bodies):
    """Add messages that are for nobody, and return when the stream was created."""
    client = await nats.connect(mesh.url, **as_user(tenant))
    try:
        reply = await client.request("$JS.API.STREAM.INFO.DM_main", timeout=MAX_WAIT)
        stream = json.loads(reply.data)
        subject = re.sub(r"[*>]", "nobody", stream["config"]["subjects"][0])
        for body in bodies:
            await client.request(subject, body, timeout=MAX_WAIT)
        return stream["created"]
    finally:
        await client.close()


def restore_two_logins(location, mesh, desk):
    """Load what 0.2.0 wrote, as if it had been written on this broker's port and streams."""
    is_postgres = location.startswith("postgresql://")
    name = f"format-1-two-logins-{'postgres' if is_postgres else 'sqlite'}.sql"
    script = Path(__file__).with_name(name).read_text(encoding="utf-8")
    was = dict(re.findall(r"^-- (url|\w+'s stream): (.*)", script, re.MULTILINE))
    changes = [("servers", was["url"], mesh.url)]
    blobs = map(bytes.fromhex, re.findall(r"[Xx]'?(7b[0-9a-f]+)'", script, re.IGNORECASE))
    envelopes = [blob for blob in blobs if b"'s DM " in blob]
    for tenant in TENANTS:
        endpoint = desk(mesh, ":memory:", consume=False, **as_user(tenant)).start()
        # The stream has the tenant's unread DMs where it had them, behind a question and an answer.
        bodies = [b"", b"", *(body for body in envelopes if tenant.encode() in body)]
        created = asyncio.run(fill_dm_stream(mesh, tenant, bodies))
        changes.append(("stream", was[f"{tenant}'s stream"], created))
        endpoint.stop()
    for kind, old, new in changes:
        old_alias, new_alias = (
            hashlib.sha256(f"{kind} {text} main {ADDRESS}".encode()).hexdigest()
            for text in (old, new)
        )
        assert old_alias in script
        script = script.replace(old_alias, new_alias)
        script = re.sub(old.encode().hex(), new.encode().hex(), script, flags=re.IGNORECASE)
    if is_postgres:
        import psycopg

        with psycopg.connect(location, client_encoding="utf8") as connection:
            connection.execute(script)
    else:
        Path(location).parent.mkdir()
        with contextlib.closing(sqlite3.connect(location)) as connection:
            connection.executescript(script)


@pytest.mark.parametrize("order", [TENANTS, TENANTS[::-1]], ids="-".join)
def test_the_rows_that_0_2_0_mixed_go_to_their_owners_whoever_comes_first(
    shared_broker, desk, store_location, order
):
    restore_two_logins(store_location, shared_broker, desk)
    dms, warnings = {}, {}
    for tenant in order:
        endpoint = desk(shared_broker, store_location, **as_user(tenant))
        warnings[tenant] = listen(endpoint, "warning")
        assert failed_texts(endpoint) == (["acme's order"] if tenant == "acme" else [])
        answers = [
            turn.result().text
            for name in TENANTS
            for turn in endpoint.conversation("helper", id=f"{name}-ticket").turns
        ]
        assert answers == [f"{tenant}'s answer"]
        dms[tenant] = endpoint.on_dm(Seen())
        endpoint.start().unicast(endpoint.id, "new")
        dms[tenant].wait(3)
    for tenant in TENANTS:
        assert sorted(dms[tenant].texts) == [f"{tenant}'s DM 0", f"{tenant}'s DM 1", "new"]
    assert warnings["globex"].codes == (["rows-unclaimed"] if order[0] == "globex" else [])
    assert warnings["acme"] == []


@pytest.mark.parametrize("mesh", ["auth"], indirect=True)
@pytest.mark.parametrize("form", ["path", "text"])
def test_a_mint_while_stopped_is_reported_to_a_program_that_never_needed_its_store(mesh, form):
    def run(creds):
        worker = mesh.endpoint("worker", creds=getattr(creds, form))
        warnings = listen(worker, "warning")
        worker.on_dm(Seen())
        worker.start().stop()
        return warnings.codes

    old, new = mesh.mint(), mesh.mint()
    assert [run(old), run(old), run(new), run(new)] == [[], [], ["old-inbox-left"], []]
