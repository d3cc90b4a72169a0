"""Consumers are made only when they are needed, and do not pile up on the broker."""

import os

import pytest

from cotal_sync import BrokerError, CotalEndpoint
from tests.support import MAX_WAIT, Seen, echo, eventually, listen, on_both_meshes
from tests.support.presence import make_bucket, statuses, transitions

pytestmark = pytest.mark.mesh(daemon=False)

#: How many endpoints or connections come and go. For a long run, add --timeout=0 and -s.
CYCLES = int(os.environ.get("COTAL_TEST_CYCLES", "20"))


def watches(wire):
    return [wire.state(f"KV_cotal_{kind}")["consumer_count"] for kind in ("presence", "channels")]


def use_every_kind_of_consumer(endpoint):
    assert endpoint.ask("bob", "hello").text == "hello"
    assert len(endpoint.channel_history("general")) == 1
    endpoint.list_channels()


class Counts:
    """The number of consumers in the account, at the start and after each cycle."""

    def __init__(self, wire):
        self._wire = wire
        self._before = self._count()
        self._samples = []

    def sample(self):
        self._samples.append(self._count())

    def check(self, lingering):
        """At most ``lingering`` consumers outlive their connections, and they go within seconds."""
        print(f"{self._before} consumers before, and at most {max(self._samples)} after a cycle")
        # Two more may be on their way out. A broker allows 1,000 on a stream, however long the run.
        assert max(self._samples) - self._before <= min(lingering + 2, 500)
        eventually(lambda: self._count() == self._before, timeout=10)

    def _count(self):
        return self._wire.api("INFO")["consumers"]


@on_both_meshes
def test_a_caller_has_no_watch_until_it_needs_one_and_then_keeps_it(mesh, wire):
    bob = mesh.connect("bob", watch_presence=False)
    me = mesh.endpoint("me")
    me.unicast(bob.id, "by id")
    me.anycast("role", "a task")
    me.multicast("general", "a post")
    me.channel_history("general")
    me.reconnect()
    assert (watches(wire), me.health()["ok"]) == ([0, 0], True)
    me.unicast("bob", "by name")
    assert watches(wire) == [1, 0]
    me.reconnect()
    bob.set_status("working")
    eventually(lambda: statuses(me.roster()) == {"bob": "working"})
    me.list_channels()
    eventually(lambda: watches(wire) == [1, 1])


def test_a_listener_or_a_look_at_the_view_starts_a_connected_callers_watch(mesh):
    bob = mesh.connect("bob")
    listening, looking = mesh.endpoint("one"), mesh.endpoint("two")
    for me in (listening, looking):
        me.unicast(bob.id, "connects")
    assert transitions(listen(listening, "presence").wait()) == [("join", "bob")]
    eventually(lambda: looking.presence_view().fresh)


@on_both_meshes
def test_short_lived_endpoints_leave_no_consumer(mesh, wire):
    mesh.connect("bob").on_dm(echo)
    wire.post("general")
    login = {"creds": mesh.mint(read=["general"])} if mesh.auth else {}
    counts = Counts(wire)
    for number in range(CYCLES):
        job = CotalEndpoint(mesh.link, name=f"job-{number}", store=":memory:", **login)
        try:
            if number % 2:
                job.start()
            use_every_kind_of_consumer(job)
        finally:
            job.stop()
        counts.sample()
    # A credential may not delete its two watches.
    counts.check(lingering=2 * CYCLES if mesh.auth else 0)


@on_both_meshes
def test_a_storm_of_reconnects_leaves_no_consumer(mesh, wire, proxy):
    mesh.connect("bob").on_dm(echo)
    wire.post("general")
    me = mesh.connect("me", servers=proxy.url, timeout=MAX_WAIT)
    use_every_kind_of_consumer(me)
    counts = Counts(wire)
    for number in range(CYCLES):
        if number % 5:
            me.reconnect()
        else:
            proxy.cut()
        eventually(lambda number=number: me.health()["retries"]["reconnects"] > number)
        use_every_kind_of_consumer(me)
        counts.sample()
        proxy.sent.clear(), proxy.received.clear()
    # Nor can a connection that was cut.
    counts.check(lingering=2 * len(range(0, CYCLES, 1 if mesh.auth else 5)))


def test_a_watch_that_cannot_be_bound_fails_health_until_it_can(mesh, wire):
    make_bucket(wire, max_consumers=1)
    hog = mesh.connect("hog", register_presence=False)
    me = mesh.endpoint("me", presence_ttl=0.5)
    listen(me, "error")
    with pytest.raises(BrokerError) as refused:
        me.roster()
    assert refused.value.err_code == 10026
    (problem,) = me.health()["problems"]
    assert problem.startswith("cannot watch presence")
    hog.stop()
    eventually(lambda: me.health()["ok"])
    assert me.roster().view.fresh


def test_so_does_a_peers_after_a_reconnect(mesh, wire, proxy):
    make_bucket(wire, max_consumers=1)
    me = mesh.connect("me", servers=proxy.url, presence_ttl=0.5)
    listen(me, "error"), listen(me, "warning")
    proxy.cut(refuse=True)
    eventually(lambda: watches(wire)[0] == 0)
    hog = mesh.connect("hog")
    proxy.resume()
    eventually(lambda: "cannot watch presence" in str(me.health()["problems"]))
    hog.stop()
    eventually(lambda: me.health()["ok"])


def test_services_that_never_return_give_way_to_a_newcomer(mesh, wire):
    mesh.connect("sets up the space").stop()
    wire.limit_inboxes(6)
    warnings = Seen()

    def service(name, **options):
        endpoint = mesh.endpoint(name, watch_presence=False, **options)
        endpoint.on_dm(echo)
        endpoint.on("warning", warnings)
        return endpoint.start()

    running = service("running")
    eventually(lambda: wire.inbox(running)["num_waiting"])
    has_mail = service("has-mail")
    own_threshold = service("own-threshold", inactive_threshold=3600)
    has_mail.stop(), own_threshold.stop()
    wire.dm(has_mail.id)
    kept = [wire.inbox(endpoint)["created"] for endpoint in (running, has_mail, own_threshold)]
    jobs = []
    for number in range(8):
        jobs.append(service(f"job-{number}"))
        jobs[-1].stop()
    assert [bool(wire.inbox(job)) for job in jobs] == [False] * 6 + [True] * 2
    assert [wire.inbox(each)["created"] for each in (running, has_mail, own_threshold)] == kept
    warnings.wait_for_code("inboxes-evicted")
