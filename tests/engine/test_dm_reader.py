import json
import threading

import pytest

from cotal_sync import DmOnly
from cotal_sync.errors import DmBindRefusedError, DmDurableMissingError, UsageError
from tests.support import MAX_WAIT, Seen, eventually, listen
from tests.support.logins import logins
from tests.support.wire import envelope

pytestmark = pytest.mark.mesh(auth=True, daemon=False)

PULL = {"batch": 1, "max_bytes": 0, "expires": 30 * 10**9, "idle_heartbeat": 15 * 10**9}


@pytest.fixture
def make_reader(mesh, proxy):
    def make(handler, **login):
        login = login or {"creds": mesh.mint("dm-reader")}
        return mesh.endpoint("reader", servers=proxy.url, dm_only=DmOnly(handler), **login)

    return make


def acking(seen):
    def handle(dm):
        dm.ack()
        seen(dm)

    return handle


def verdicts(proxy):
    return [frame.body for frame in proxy.published("$JS.ACK.")]


def pulls(proxy):
    return proxy.published("$JS.API.CONSUMER.MSG.NEXT.")


@pytest.mark.parametrize("login", ["dm-reader creds", "dm-reader bearer", "agent creds"])
def test_a_reader_binds_its_durable_and_publishes_only_info_pulls_and_acks(
    mesh, wire, proxy, make_reader, login
):
    profile, way = login.split()
    holder = (mesh.mint if way == "creds" else mesh.bearer)(profile, role="qa", read=["a"])
    before, seen = wire.consumers("DM"), Seen()
    wire.dm(holder.id, "waiting")
    with make_reader(acking(seen), **{way: holder}) as reader:
        seen.wait(1)
        reader.reconnect()
        wire.dm(holder.id, "later")
        seen.wait(2)
    assert seen.texts == ["waiting", "later"]
    assert (seen[0].kind, seen[0].historical, seen[0].durable) == ("dm", False, True)
    eventually(lambda: wire.is_drained(reader))
    assert [c["created"] for c in wire.consumers("DM")] == [c["created"] for c in before]
    assert wire.get("presence", holder.id) is None
    durable = f"DM_main.dm_{holder.id.replace('.', '-')}-{holder.lifecycle_uid}"
    others = {
        f.subject for f in proxy.published() if not f.subject.startswith(f"$JS.ACK.{durable}.")
    }
    assert others == {f"$JS.API.CONSUMER.INFO.{durable}", f"$JS.API.CONSUMER.MSG.NEXT.{durable}"}
    assert all(f.subject.startswith("_INBOX_") for f in proxy.sent if f.op == "SUB")


def test_the_handler_does_not_get_a_siblings_barrier(mesh, wire, make_reader):
    creds, seen = mesh.mint("dm-reader"), Seen()
    wire.dm(creds.id, sender=creds.id, parts=[{"kind": "cotal-sync.barrier"}])
    wire.dm(creds.id, "real")
    with make_reader(acking(seen), creds=creds):
        assert seen.wait()[0].text == "real"


def test_an_absent_durable_fails_the_start_and_is_not_created(mesh, wire, make_reader):
    creds = mesh.mint("dm-reader", actor="gate", provision=False)
    with pytest.raises(DmDurableMissingError, match="--provision") as caught:
        make_reader(print, creds=creds).start()
    error, durable = caught.value, f"dm_local-gate-{creds.lifecycle_uid}"
    assert (error.code, error.stream, error.durable) == ("dm-durable-missing", "DM_main", durable)
    assert wire.consumers("DM") == []


@pytest.mark.violates_permissions
def test_a_denied_bind_is_reported_and_no_other_credential_is_tried(mesh, proxy, make_reader):
    bearer = mesh.bearer("dm-reader", without=["$JS.API.CONSUMER.INFO"])
    with pytest.raises(DmBindRefusedError, match="may not publish") as caught:
        make_reader(print, bearer=bearer).start()
    assert (caught.value.code, caught.value.stream) == ("dm-bind-refused", "DM_main")
    assert (len(logins(proxy)), len(proxy.published())) == (1, 1)


def test_a_bind_that_is_cut_short_is_a_refusal_too(proxy, make_reader):
    proxy.to_broker = lambda frame: frame.op != "PUB" or proxy.cut()
    with pytest.raises(DmBindRefusedError, match="lost the broker"):
        make_reader(print).start()


def test_a_copy_that_fails_a_check_is_terminated_before_the_handler(wire, proxy, make_reader):
    seen = Seen()
    reader = make_reader(acking(seen))
    errors, inbox = listen(reader, "error"), f"cotal.main.inst.{reader.id}"
    reader.start()
    wire.store(f"{inbox}.local.raw", envelope(sender="local.boss"))
    wire.store(f"{inbox}.stranger.raw", envelope(sender="stranger.raw"))
    wire.store(f"{inbox}.local", envelope())
    wire.store(f"{inbox}.local.raw", envelope(id=7))
    wire.store(f"{inbox}.local.raw", b"{")
    wire.store(f"{inbox}.local.raw", envelope(), {"nats-subject": "x"})
    wire.store(f"{inbox}.local.raw", envelope("good", to="local.x", channel="a", toService="qa"))
    [dm] = seen.wait()
    assert (dm.text, dm.message.to, dm.channel) == ("good", reader.id, None)
    reader.stop()
    assert verdicts(proxy) == [b"+TERM"] * 6 + [b"+ACK"]
    assert [error.code for error in errors.wait(6)] == ["bad-message"] * 6


def test_the_next_pull_is_for_one_message_and_waits_for_the_handler(wire, proxy, make_reader):
    seen, turn = Seen(), threading.Semaphore(0)

    def handle(dm):
        dm.ack()
        seen(dm)
        turn.acquire(timeout=MAX_WAIT)

    reader = make_reader(handle)
    for text in "abc":
        wire.dm(reader.id, text)
    reader.start()
    for count in (1, 2, 3):
        eventually(lambda count=count: wire.inbox(reader)["ack_floor"]["consumer_seq"] >= count)
        assert (len(seen.wait(count)), len(pulls(proxy))) == (count, count)
        turn.release()
    assert seen.texts == ["a", "b", "c"]
    assert all(json.loads(frame.body) == PULL for frame in pulls(proxy))


def test_neither_returning_nor_raising_settles_and_reading_goes_on(wire, proxy, make_reader):
    seen, failure = Seen(), RuntimeError("no")

    def handle(dm):
        seen(dm)
        if dm.text == "raise":
            raise failure

    reader = make_reader(handle)
    errors = listen(reader, "error")
    for text in ("return", "raise", "last"):
        wire.dm(reader.id, text)
    reader.start()
    seen.wait(3)
    assert errors.wait() == [failure]
    reader.stop()
    assert verdicts(proxy) == []
    assert wire.inbox(reader)["num_ack_pending"] == 3


@pytest.mark.mesh(ack_wait=0.3)
def test_a_copy_is_not_renewed_and_returns_after_the_ack_wait(wire, proxy, make_reader):
    seen = Seen()
    reader = make_reader(seen).start()
    sent = wire.dm(reader.id)
    assert [(dm.id, dm.delivery_count) for dm in seen.wait(2)[:2]] == [
        (sent["id"], n) for n in (1, 2)
    ]
    assert verdicts(proxy) == []


@pytest.mark.mesh(ack_wait=45)
def test_a_delivery_tells_the_durables_ack_wait(mesh, wire):
    seen = Seen()
    reader = mesh.connect("reader", creds=mesh.mint("dm-reader"), dm_only=DmOnly(seen), ack_wait=5)
    wire.dm(reader.id)
    assert seen.wait()[0].ack_wait == 45


def test_any_thread_may_settle_after_the_handler_and_only_once(wire, proxy, make_reader):
    seen = Seen()
    reader = make_reader(seen).start()
    wire.dm(reader.id)
    [first] = seen.wait()
    first.working()
    first.nak()
    first.ack()
    seen.wait(2)[1].ack()
    with pytest.raises(UsageError, match="cannot send"):
        first.reply("no")
    with pytest.raises(UsageError, match="nothing but read DMs"):
        reader.unicast("local.raw", "no")
    reader.stop()
    assert verdicts(proxy) == [b"+WPI", b"-NAK", b"+ACK"]


def test_a_deleted_durable_is_reported_and_read_again_once_it_is_back(wire, make_reader):
    seen = Seen()
    reader = make_reader(acking(seen))
    warnings = listen(reader, "warning")
    reader.start()
    info = eventually(lambda: (found := wire.inbox(reader))["num_waiting"] and found)
    wire.api(f"CONSUMER.DELETE.DM_main.{info['name']}")
    warnings.wait_for_code("dm-durable-missing")
    assert wire.inbox(reader) is None
    assert "does not exist" in reader.health()["problems"][0]
    create = {"stream_name": "DM_main", "config": info["config"]}
    wire.api(f"CONSUMER.CREATE.DM_main.{info['name']}", create)
    wire.dm(reader.id, "back")
    assert seen.wait()[0].text == "back"
    assert reader.health()["ok"]
