"""The ``mesh`` fixture also fails each of these if ``doctor`` makes the broker refuse anything."""

import json
import re
import ssl
import sys
import time
from types import SimpleNamespace

import pytest

from cotal_sync.cli import doctor as doctor_module
from tests.support.tls import Certificates

CHECKS = ["credential", "grants", "broker", "clock", "consumers", "inbox", "tasks", "queues"]
CHECKS += ["presence", "store", "turns", "manager", "delivery"]
authenticated = pytest.mark.mesh(auth=True, presence_ttl=120)


@pytest.fixture
def doctor(cli):
    """Gives each check's result by name, after asserting what holds for every report."""

    def run(*argv):
        outcome = cli("doctor", "--json", *argv)
        checks = {row["check"]: row for row in outcome.json["checks"]}
        failed = any(row["status"] == "fail" for row in checks.values())
        assert (outcome.status, outcome.json["ok"], outcome.err) == (int(failed), not failed, "")
        for row in checks.values():
            assert bool(row["remedy"]) == (row["status"] in ("warn", "fail"))
            assert not re.search(r"\w=|\w\(\)", f"{row['detail']} {row['remedy']}")
        return checks

    return run


def having(status, checks):
    return [name for name, row in checks.items() if row["status"] == status]


def test_an_open_mesh_is_examined_without_being_changed(doctor, cli, mesh, wire):
    unused = doctor(mesh.link)
    assert list(unused) == CHECKS
    assert having("warn", unused) == ["inbox", "presence", "manager"]
    assert wire.api("INFO")["streams"] == 0

    manager = mesh.connect("manager")
    manager.serve_liveness("manager", lambda: "bound")
    used = doctor(mesh.link)
    assert having("ok", used) == [name for name in CHECKS if name not in ("grants", "tasks")]
    version = re.search(r"Version: +(\S+)", mesh.log())[1]
    assert used["broker"]["detail"] == f"nats-server {version} at {mesh.url}"
    assert len(wire.consumers("DM")) == 1

    manager.serve_liveness("manager", lambda: "nonsense")
    shown = cli("doctor", mesh.link).out
    assert re.search(r"^warn  manager +unknown: it may be up or down\n +remedy: ", shown, re.M)


@authenticated
def test_an_agents_inbox_and_queue_are_counted_and_nothing_is_taken(doctor, cli, mesh, wire):
    creds = mesh.mint(role="critic", read=["team.>"], post=["general"], ttl=31 * 86400 - 3600)
    wire.dm(creds.id)
    mesh.endpoint("asker").anycast("critic", "later")
    checks = doctor(mesh.link, "--creds", creds)
    assert having("ok", checks) == [name for name in CHECKS if name not in ("manager", "queues")]
    assert checks["credential"]["detail"] == f"creds of {creds.id}, expiring in 30d"
    assert checks["grants"]["detail"] == "agent; roles: critic; read: team.>; post: general"
    assert checks["inbox"]["detail"] == "1 waiting, 0 unacknowledged"
    assert checks["tasks"]["detail"] == "critic: 1 waiting, 0 taken"
    for consumer in (wire.inbox(creds), *wire.consumers("TASK")):
        assert consumer["delivered"]["consumer_seq"] == 0
    assert wire.get("presence", creds.id) is None

    shown = cli("doctor", mesh.link, "--creds", creds).out
    secrets = [line for line in creds.text.splitlines() if line.startswith(("eyJ", "SU"))]
    assert len(secrets) == 2 and not any(secret[-20:] in shown for secret in secrets)


@authenticated
def test_a_narrow_credential_is_asked_only_what_it_may_ask(doctor, mesh):
    observer = doctor(mesh.link, "--creds", mesh.mint("observer"))
    assert having("ok", observer) == [
        "credential",
        "grants",
        "broker",
        "clock",
        "consumers",
        "presence",
        "store",
    ]
    reader = doctor(mesh.link, "--creds", mesh.mint("dm-reader"))
    assert having("ok", reader) == ["credential", "grants", "broker", "inbox", "queues", "store"]
    assert having("fail", observer) == having("fail", reader) == []


@authenticated
def test_each_missing_grant_is_found_in_the_jwt(doctor, mesh):
    for row, check, status in [
        ("cotal.main.inst.", "grants", "fail"),
        ("cotal.main.take.", "grants", "fail"),
        ("cotal.main.ctl.", "grants", "fail"),
        ("$JS.API.CONSUMER.INFO.DM_", "inbox", "fail"),
        ("$JS.API.CONSUMER.MSG.NEXT.DM_", "inbox", "fail"),
        ("$KV.cotal_presence", "presence", "fail"),
        ("$JS.API.STREAM.INFO.KV_cotal_presence", "presence", "fail"),
        ("$JS.API.DIRECT.GET.KV_cotal_presence", "presence", "warn"),
        ("cotal.main.live.", "delivery", "warn"),
        ("_INBOX_", "credential", "fail"),
    ]:
        checks = doctor(mesh.link, "--creds", mesh.mint(role="critic", without=[row]))
        assert checks[check]["status"] == status, row
        assert "minted again" in checks[check]["remedy"]


@authenticated
def test_what_the_operator_must_mend_is_told_apart(doctor, mesh, wire):
    unprovisioned = doctor(mesh.link, "--creds", mesh.mint(role="critic", provision=False))
    assert having("fail", unprovisioned) == ["inbox", "tasks"]
    assert "--provision" in unprovisioned["inbox"]["remedy"]

    creds = mesh.mint()
    inbox = wire.inbox(creds)
    narrowed = {"stream_name": "DM_main", "config": inbox["config"] | {"max_ack_pending": 1}}
    wire.api(f"CONSUMER.DURABLE.CREATE.DM_main.{inbox['name']}", narrowed)
    wire.dm(creds.id)
    taken = wire.subscribe("taken")
    wire.publish(f"$JS.API.CONSUMER.MSG.NEXT.DM_main.{inbox['name']}", reply="taken")
    taken.wait()
    mesh.stop_daemon()
    wire.api("STREAM.DELETE.KV_cotal_presence_main")
    broken = doctor(mesh.link, "--creds", creds)
    assert having("fail", broken) == ["inbox", "queues", "presence", "delivery"]
    assert "delivers no more" in broken["inbox"]["detail"]
    assert broken["delivery"]["remedy"] == "start the delivery daemon"


@authenticated
def test_a_bad_credential_is_named_and_stops_the_examination(doctor, mesh, tmp_path):
    as_by_default = doctor(mesh.link, "--creds", mesh.mint(ttl=86400))["credential"]
    assert as_by_default["status"] == "warn" and "--no-expiry" in as_by_default["remedy"]

    expired = doctor(mesh.link, "--creds", mesh.mint(ttl=-7300))
    assert expired["credential"]["detail"].endswith("expired 2h ago")
    assert having("skip", expired) == CHECKS[1:]

    elsewhere = doctor(mesh.link + "x", "--creds", mesh.mint())["credential"]
    assert (elsewhere["status"], "for space 'main'" in elsewhere["detail"]) == ("fail", True)

    truncated = tmp_path / "truncated.creds"
    truncated.write_text(mesh.mint().text[:300])
    assert "truncated in" in doctor(mesh.link, "--creds", truncated)["credential"]["detail"]

    anonymous = doctor(mesh.link)
    assert having("fail", anonymous) == ["broker"] and "--creds" in anonymous["broker"]["remedy"]


@authenticated
def test_a_bearer_from_the_variables_is_judged_by_its_profile(doctor, mesh, monkeypatch, tmp_path):
    for profile, skipped in [
        ("agent", ["tasks"]),
        ("observer", ["inbox", "tasks", "queues", "turns", "manager", "delivery"]),
    ]:
        bearer = mesh.bearer(profile)
        sentinel = tmp_path / "sentinel.creds"
        sentinel.write_text(bearer.sentinel_creds)
        command = [sys.executable, "-S", "-c", f"print({bearer()!r})"]
        monkeypatch.setenv("COTAL_LINK", mesh.link)
        monkeypatch.setenv("COTAL_OWNER", bearer.holder.owner)
        monkeypatch.setenv("COTAL_ACTOR", bearer.holder.actor)
        monkeypatch.setenv("COTAL_SENTINEL_CREDS", str(sentinel))
        monkeypatch.setenv("COTAL_BEARER_CMD", json.dumps(command))
        checks = doctor()
        assert (having("fail", checks), having("skip", checks)) == ([], skipped)


def test_a_broker_that_is_old_or_absent_or_has_no_jetstream_gets_its_own_remedy(
    doctor, mesh, proxy, make_mesh
):
    proxy.to_client = lambda frame: (
        frame.op != "INFO" or re.sub(rb'"version":"[^"]*"', b'"version":"2.10.1"', frame.line)
    )
    assert "upgrade" in doctor(f"cotal://127.0.0.1:{proxy.port}/main")["broker"]["remedy"]

    plain = make_mesh(config={"jetstream": False})
    assert "-js" in doctor(plain.link)["inbox"]["remedy"]

    mesh.kill()
    absent = doctor(mesh.link)
    assert "cotal-sync up" in absent["broker"]["remedy"]
    assert having("skip", absent) == ["grants", *CHECKS[3:]]


def test_a_private_ca_can_be_trusted_from_the_command_line(
    doctor, make_mesh, monkeypatch, tmp_path
):
    certificates = Certificates(tmp_path)
    link = make_mesh(config={"tls": certificates.config}).link
    assert "SSL_CERT_FILE" in doctor(link)["broker"]["detail"]

    (ca,) = certificates.context.get_ca_certs(binary_form=True)
    (tmp_path / "ca.pem").write_text(ssl.DER_cert_to_PEM_cert(ca))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert doctor(link)["broker"]["status"] == "ok"


def test_a_skewed_clock_is_measured_against_the_brokers(doctor, mesh, monkeypatch):
    mesh.connect("set-up")
    for skew, words in ((630, "10m ahead of"), (-630, "10m behind")):
        monkeypatch.setattr(
            doctor_module, "time", SimpleNamespace(time=lambda s=skew: time.time() + s)
        )
        clock = doctor(mesh.link)["clock"]
        assert clock["status"] == "warn" and clock["detail"].startswith(words)


def test_a_stream_that_is_running_out_of_consumers_is_named(doctor, mesh, wire):
    config = {"name": "DM_main", "subjects": ["cotal.main.inst.>"], "max_consumers": 5}
    wire.api("STREAM.CREATE.DM_main", config)
    for number, status in enumerate(["ok", "ok", "ok", "warn", "fail"], 1):
        consumer = {"durable_name": f"c{number}", "ack_policy": "explicit"}
        wire.api(
            f"CONSUMER.CREATE.DM_main.c{number}", {"stream_name": "DM_main", "config": consumer}
        )
        found = doctor(mesh.link)["consumers"]
        assert found["status"] == status and found["detail"].startswith(f"{number} on DM_main")


def test_work_that_waits_for_nobody_is_named(doctor, mesh):
    mesh.connect("web").anycast("critik", "work")
    queues = doctor(mesh.link)["queues"]
    assert (queues["status"], queues["detail"]) == (
        "warn",
        "role critik: 1 waiting, nobody holds it",
    )


def test_a_stream_that_does_not_answer_suggests_a_dead_node(doctor, mesh, proxy):
    mesh.connect("set-up")
    proxy.to_broker = lambda frame: "CONSUMER.LIST.TASK" not in frame.subject
    queues = doctor(f"cotal://127.0.0.1:{proxy.port}/main", "--timeout", "2")["queues"]
    assert "the stream TASK_main did not answer" in queues["detail"]
    assert "a node that is down" in queues["remedy"]
