"""Presence writes that fail, and what the endpoint says about them."""

import attrs
import pytest

from cotal_sync import (
    BrokerError,
    EndpointStoppedError,
    NotConnectedError,
    PermissionDeniedError,
    PresenceWriteStuckError,
)
from tests.support import eventually, listen
from tests.support.presence import (
    NO_BEATS,
    ROWS,
    STREAM,
    HeldReplies,
    is_entry,
    make_bucket,
    written_rows,
)
from tests.support.wire import now_ms

pytestmark = pytest.mark.mesh(presence_ttl=600)

REFUSAL = {"error": {"err_code": 10077, "description": "too late"}}


def refuse_writes(wire):
    make_bucket(wire, "UPDATE", max_msg_size=1)


@pytest.fixture
def failing(mesh, proxy, wire):
    """An endpoint whose one write since the first has been refused."""
    ann = mesh.connect("ann", servers=proxy.url, **NO_BEATS)
    refuse_writes(wire)
    with pytest.raises(BrokerError):
        ann.set_activity("soup")
    return ann


def test_a_failed_write_is_described_locally_until_one_works(failing, proxy, wire):
    failure = failing.presence_write_failure()
    assert attrs.asdict(failure) == {
        "bucket": "cotal_presence_main",
        "since": pytest.approx(now_ms(), abs=30_000),
        "duration": pytest.approx(15, abs=15),
        "consecutive_failures": 1,
        "error": failure.error,
        "stuck": False,
    }
    assert "exceeds maximum" in failure.error
    make_bucket(wire, "UPDATE")
    failing.set_status("idle")
    assert failing.presence_write_failure() is None
    first, _, last = written_rows(proxy)
    assert (last.keys() - first.keys(), last["activity"]) == ({"activity", "activitySince"}, "soup")


def test_stop_clears_the_failure(failing):
    failing.stop()
    assert failing.presence_write_failure() is None


def test_the_failure_ends_with_its_connection(failing, proxy):
    listen(failing, "warning")
    proxy.cut(refuse=True)
    eventually(lambda: failing.health()["state"] == "reconnecting")
    assert failing.presence_write_failure() is None


def test_a_new_connection_clears_the_failure(failing, proxy):
    proxy.to_broker = lambda frame: not is_entry(frame)
    failing.reconnect()
    assert failing.presence_write_failure() is None


def test_a_first_write_that_fails_fails_the_start(mesh, wire):
    make_bucket(wire, max_msg_size=1)
    with pytest.raises(BrokerError, match="exceeds maximum"):
        mesh.connect("ann")


@pytest.mark.mesh(auth=True, daemon=False)
@pytest.mark.violates_permissions
def test_refused_writes_are_survived_and_leave_the_view_alone(mesh):
    creds = mesh.mint("agent")
    ann, ben = mesh.connect("ann", creds=creds, **NO_BEATS), mesh.connect("ben")
    warnings = listen(ann, "warning")
    creds.holder = attrs.evolve(creds.holder, without=(ROWS,))
    creds.renew()
    ann.reconnect()
    warnings.wait_for_code("heartbeat-failed")
    with pytest.raises(PermissionDeniedError) as refused:
        ann.set_status("working")
    assert refused.value.subject == ROWS + ann.id
    assert ann.presence_write_failure().consecutive_failures == 2
    assert ann.wait_for_presence_snapshot(30) == "snapshot"
    assert ann.presence_view().fresh
    ann.unicast("ben", "still here")
    assert ben.receive(30).text == "still here"


def test_failures_for_a_whole_ttl_are_reported_once_as_stuck(mesh, wire):
    make_bucket(wire)
    ann = mesh.connect("ann", presence_ttl=0.3, heartbeat_interval=0.05, watch_presence=False)
    warnings = listen(ann, "warning")
    refuse_writes(wire)
    stuck = warnings.wait_for_code("presence-write-stuck")
    assert isinstance(stuck, PresenceWriteStuckError)
    assert (stuck.transient, stuck.bucket, stuck.ttl) == (False, "cotal_presence_main", 0.3)
    assert stuck.consecutive_failures >= 2
    assert stuck.last_error in str(stuck)
    assert "Other writes may be failing too" in str(stuck)
    failure = ann.presence_write_failure()
    assert (failure.stuck, failure.since) == (True, stuck.since)
    assert failure.duration >= 0.3
    assert not ann.health()["ok"]
    warnings.wait(len(warnings) + 3)
    assert warnings.codes.count("presence-write-stuck") == 1
    make_bucket(wire, "UPDATE")
    eventually(lambda: ann.presence_write_failure() is None)


def test_beats_go_on_without_their_acks_and_count_as_failures(mesh, proxy, wire):
    make_bucket(wire)
    ann = mesh.connect("ann", servers=proxy.url, presence_ttl=0.3, heartbeat_interval=0.05)
    proxy.to_broker = lambda frame: not is_entry(frame)
    failure = eventually(lambda: (f := ann.presence_write_failure()) and f.stuck and f)
    assert "no answer" in failure.error


@pytest.fixture
def unanswered_write(mesh, proxy, wire, background):
    """A peer, the held answer to its last write of presence, and that write's future."""
    ann = mesh.connect("ann", servers=proxy.url, **NO_BEATS)
    held = HeldReplies(proxy, wire, ROWS)
    older = background(ann.set_activity, "older")
    held.replies.wait()
    return ann, held, older


def test_an_older_writes_late_failure_does_not_override_a_newer_success(unanswered_write):
    ann, held, older = unanswered_write
    ann.set_activity("newer")
    held.release(REFUSAL)
    assert "too late" in str(older.exception())
    assert ann.presence_write_failure() is None


def test_an_older_writes_late_success_does_not_clear_a_newer_failure(wire, unanswered_write):
    ann, held, older = unanswered_write
    refuse_writes(wire)
    with pytest.raises(BrokerError):
        ann.set_activity("newer")
    held.release()
    older.result()
    assert ann.presence_write_failure().consecutive_failures == 1


def test_a_write_that_dies_with_its_connection_is_not_counted_or_replayed(
    mesh, proxy, wire, background
):
    ann = mesh.connect("ann", servers=proxy.url, **NO_BEATS)
    # The new connection's write stays unanswered too, so that no success can hide a count.
    held = HeldReplies(proxy, wire, ROWS, count=2)
    older = background(ann.set_activity, "soup")
    held.replies.wait()
    ann.reconnect()
    assert isinstance(older.exception(), NotConnectedError)
    held.replies.wait(2)
    assert ann.presence_write_failure() is None
    _, lost, fresh = written_rows(proxy)
    assert fresh == lost | {"ts": fresh["ts"]}
    assert fresh["ts"] > lost["ts"]


def test_a_setter_that_is_cut_short_by_stop_says_so(mesh, proxy, wire, background):
    ann = mesh.connect("ann", servers=proxy.url, **NO_BEATS)
    held = HeldReplies(proxy, wire, ROWS)
    setting = background(ann.set_status, "working")
    held.replies.wait()
    ann.stop()
    assert isinstance(setting.exception(), EndpointStoppedError | NotConnectedError)
    assert wire.get("presence", ann.id)["status"] == "offline"


def test_on_an_open_mesh_a_beat_puts_a_deleted_bucket_back_with_its_row(mesh, wire):
    ann = mesh.connect("ann", heartbeat_interval=0.05)
    listen(ann, "warning")
    wire.api(f"STREAM.DELETE.{STREAM}")
    eventually(lambda: wire.get("presence", ann.id))
    config = wire.api(f"STREAM.INFO.{STREAM}")["config"]
    assert (config["storage"], config["allow_direct"]) == ("memory", True)
    assert (config["max_age"], config["max_msgs_per_subject"]) == (600 * 10**9, 1)
