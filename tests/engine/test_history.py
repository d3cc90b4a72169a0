"""Reading a channel's history."""

import itertools
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pytest

from cotal_sync._engine.channels import history
from cotal_sync.errors import BrokerError, CotalTimeoutError, PermissionDeniedError
from tests.support import MAX_WAIT, eventually, numbers, on_both_meshes
from tests.support.channels import flood
from tests.support.wire import envelope

SIBLING = """
import sys, cotal_sync
link, creds, channel = sys.argv[1:]
me = cotal_sync.CotalEndpoint(link, name="web", creds=creds, timeout=60)
print(len(me.channel_history(channel)), flush=True)
input()
pages = {" ".join(post.text for post in me.channel_history(channel, 300)) for _ in range(25)}
print(*pages, sep="\\n")
"""


def texts(page):
    return [post.text for post in page]


def readers(mesh):
    if not mesh.auth:
        return [mesh.connect("peer"), mesh.endpoint("caller")]
    return [
        mesh.connect("agent", creds=mesh.mint(read=["team.>"])),
        mesh.endpoint("caller", creds=mesh.mint(read=["team.>"])),
        mesh.endpoint("observer", creds=mesh.mint("observer")),
        mesh.endpoint("agent", bearer=mesh.bearer(read=["team.>"])),
        mesh.endpoint("observer", bearer=mesh.bearer("observer")),
    ]


@on_both_meshes
def test_a_page_is_the_newest_posts_oldest_first(mesh, wire):
    everybody = readers(mesh)
    mesh.set_channel("team.a", replay=False)
    flood(wire, "team.a", numbers(40))
    flood(wire, "team.a", numbers(20, 40), sender="local.other")
    wire.post("team.b", "next door")
    for me in everybody:
        page = me.channel_history("team.a")
        assert (texts(page), page.complete, page.skipped) == (numbers(50, 10), False, 0)
        assert not me.channel_history("team.a", 59).complete
        assert me.channel_history("team.a", 60).complete
        assert texts(me.channel_history("team.*", 2)) == ["59", "next door"]
        empty = me.channel_history("team.empty")
        assert (len(empty), empty.complete) == (0, True)
    assert [c["name"] for c in wire.consumers("CHAT") if "hist" in c["name"]] == []


def test_since_is_a_datetime_a_timedelta_or_text(mesh):
    me = mesh.connect("me")
    me.multicast("general", "older")
    time.sleep(0.01)
    between = datetime.now(timezone.utc)
    me.multicast("general", "newer")
    local = between.astimezone().replace(tzinfo=None)
    for since in (between, between.astimezone(timezone(timedelta(hours=9))), local):
        page = me.channel_history("general", since=since)
        assert (texts(page), page.complete) == (["newer"], False)
    for since in ("2h", " 7d ", timedelta(minutes=30), timedelta.max, "9" * 30 + "d"):
        page = me.channel_history("general", since=since)
        assert (texts(page), page.complete) == (["older", "newer"], True)
    for since in ("0s", timedelta(0), between + timedelta(days=1)):
        page = me.channel_history("general", since=since)
        assert (texts(page), page.complete) == ([], False)


def test_bad_rows_are_skipped_and_counted_and_do_not_shorten_the_page(mesh, wire):
    me, subject = mesh.connect("me"), "cotal.main.chat.local.raw.general"
    wire.store(subject, b"before the page")
    wire.post("general", "0")
    wire.post("general", "1")
    wire.store(subject, b"\xff")
    wire.store(subject, envelope("forged", "local.boss"))
    wire.store(subject, envelope("null field", replyTo=None))
    wire.store(subject, envelope("no parts", parts="text"))
    wire.post("general", "2")
    page = me.channel_history("general", 2)
    assert (texts(page), page.skipped, page.complete) == (["1", "2"], 4, False)
    page = me.channel_history("general")
    assert (texts(page), page.skipped, page.complete) == (numbers(3), 5, True)


def test_a_history_that_needs_several_pulls_is_whole(mesh, wire):
    me = mesh.connect("me")
    for n in range(5):
        flood(wire, "many", numbers(900, 900 * n), sender=f"local.s{n}")
    assert texts(me.channel_history("many", 10_000)) == numbers(4500)
    large = [str(n) * 1_000_000 for n in range(10)]
    flood(wire, "large", large)
    assert texts(me.channel_history("large")) == large


@pytest.mark.mesh(auth=True)
@pytest.mark.violates_permissions
def test_a_refusal_never_reads_as_empty(mesh, wire):
    wire.post("team.a")
    wire.post("team.a.private")
    no_pull = mesh.mint(read=["team.a"], without=["$JS.API.CONSUMER.MSG.NEXT.CHAT"])
    for login, channel in [
        ({"creds": mesh.mint(read=["team.*"])}, "secret"),
        ({"creds": mesh.mint(read=["team.*"])}, "team.>"),
        ({"creds": mesh.mint()}, "team.a"),
        ({"creds": no_pull}, "team.a"),
        ({"bearer": mesh.bearer(read=["team.*"])}, "secret"),
    ]:
        with pytest.raises(PermissionDeniedError, match="may not read the history") as caught:
            mesh.endpoint("me", **login).channel_history(channel)
        assert repr(channel) in str(caught.value)
        assert "CHAT_main" in caught.value.subject


def test_a_read_that_gets_no_rows_times_out_and_the_next_one_works(mesh, wire, proxy):
    me = mesh.connect("me", servers=proxy.url)
    wire.post("general", "kept")
    proxy.to_broker = lambda frame: "MSG.NEXT.CHAT" not in frame.subject
    with pytest.raises(CotalTimeoutError):
        me.channel_history("general", timeout=0.3)
    proxy.to_broker = lambda frame: True
    assert texts(me.channel_history("general")) == ["kept"]


@pytest.mark.parametrize("mishap", ["a row is taken", "the consumer is replaced"])
def test_a_read_that_is_disturbed_starts_again(mesh, wire, proxy, mishap):
    me, pulls = mesh.connect("me", servers=proxy.url), itertools.count()
    flood(wire, "mine", numbers(3))
    flood(wire, "theirs", ["wrong"] * 3)

    taken = wire.subscribe("thief")

    def disturb(frame):
        if "MSG.NEXT.CHAT" in frame.subject and not next(pulls):
            if mishap == "a row is taken":
                wire.publish(frame.subject, {"batch": 1}, reply="thief")
                taken.wait()
                return True
            name = frame.subject.rpartition(".")[2]
            config = {"name": name, "filter_subject": "cotal.main.chat.*.*.theirs"}
            config |= {"ack_policy": "none", "inactive_threshold": 10**8}
            wire.api(f"CONSUMER.DELETE.CHAT_main.{name}")
            wire.api(
                f"CONSUMER.CREATE.CHAT_main.{name}", {"stream_name": "CHAT_main", "config": config}
            )
        return True

    proxy.to_broker = disturb
    assert texts(me.channel_history("mine", timeout=MAX_WAIT)) == numbers(3)
    assert next(pulls) >= 2


def test_threads_take_turns(mesh, wire):
    me = mesh.connect("me")
    for channel in numbers(8):
        flood(wire, channel, [channel] * 3)
    with ThreadPoolExecutor(8) as pool:
        pages = list(pool.map(me.channel_history, numbers(8)))
    assert [texts(page) for page in pages] == [[channel] * 3 for channel in numbers(8)]


@pytest.mark.mesh(auth=True)
def test_two_processes_on_one_credential_each_get_their_own_rows(mesh, wire, cleanup):
    creds, siblings = mesh.mint(read=["a", "b"]), {}
    for channel in "ab":
        flood(wire, channel, [channel + n for n in numbers(200)])
        command = [sys.executable, "-c", SIBLING, mesh.link, creds, channel]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        siblings[channel] = cleanup.enter_context(process)
        cleanup.callback(process.kill)
    assert [process.stdout.readline() for process in siblings.values()] == ["50\n"] * 2
    for process in siblings.values():
        print(file=process.stdin, flush=True)
    for channel, process in siblings.items():
        assert process.stdout.read().splitlines() == [" ".join(channel + n for n in numbers(200))]
    eventually(lambda: [c["name"] for c in wire.consumers("CHAT")] == ["fanout"])


@on_both_meshes
def test_a_page_can_be_of_one_sender_across_a_pattern(mesh, wire):
    ann = mesh.connect("Ann")
    ann.multicast("team.a", "first")
    flood(wire, "team.a", numbers(30))
    ann.multicast("team.b", "second")
    wire.post("team.b", "a namesake's", sender="local.ann")
    for me in readers(mesh):
        for sender in (ann.id, ann.card):
            page = me.channel_history("team.>", 2, sender=sender)
            assert (texts(page), page.complete) == (["first", "second"], True)
        page = me.channel_history("team.>", 2, sender=" ANN ")
        assert (texts(page), page.complete) == (["second", "a namesake's"], False)
    for bad, error in [(7, TypeError), ("", ValueError)]:
        with pytest.raises(error, match="sender"):
            ann.channel_history("team.a", sender=bad)


@pytest.mark.parametrize("skew", [-7200, 7200])
def test_since_counts_back_from_now_whatever_our_clock_says(mesh, wire, monkeypatch, skew):
    me = mesh.connect("me")
    wire.post("general", "recent")
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + skew)
    for seconds, expected in [(3600, ["recent"]), (-3600, [])]:
        since = datetime.fromtimestamp(time.time() - seconds, timezone.utc)
        assert texts(me.channel_history("general", since=since)) == expected
    assert texts(me.channel_history("general", since="1h")) == ["recent"]


def test_a_brokers_limit_on_pulls_is_kept_to(make_mesh, make_wire, tmp_path):
    limits = {"store_dir": str(tmp_path), "limits": {"max_request_batch": 100}}
    mesh = make_mesh(config={"jetstream": limits})
    me = mesh.connect("me")
    flood(make_wire(mesh), "general", numbers(350))
    page = me.channel_history("general", 300)
    assert (texts(page), page.complete) == (numbers(300, 50), False)
    assert me.join_channel("general").backfilled == 350


def test_a_pull_that_the_broker_refuses_is_not_the_end_of_the_data(mesh, wire, proxy):
    me = mesh.connect("me", servers=proxy.url)
    flood(wire, "general", numbers(3))

    def limit_the_consumer(frame):
        if "CONSUMER.CREATE.CHAT" not in frame.subject:
            return True
        body = frame.body.replace(b'"mem_storage": true', b'"max_bytes": 100000')
        return frame.line + body + b"\r\n"

    proxy.to_broker = limit_the_consumer
    with pytest.raises(BrokerError, match="409 Exceeded MaxRequestMaxBytes"):
        me.channel_history("general")


def test_a_short_page_of_a_long_channel_reads_only_its_end(mesh, wire, proxy):
    me = mesh.connect("me", servers=proxy.url)
    flood(wire, "general", numbers(900))
    flood(wire, "busier", numbers(100))
    assert texts(me.channel_history("general", 5)) == numbers(5, 895)
    assert len([frame for frame in proxy.received if frame.subject.endswith(".general")]) < 100


def test_a_post_that_outlasts_its_consumer_on_a_slow_link_is_read_once(
    mesh, wire, proxy, monkeypatch
):
    monkeypatch.setattr(history, "_CONSUMER_LIFETIME", 0.2)
    me = mesh.connect("me", servers=proxy.url, timeout=MAX_WAIT)
    large = [str(n) * 600_000 for n in range(2)]
    flood(wire, "general", [*large, "small"])
    proxy.throttle(400_000)
    assert texts(me.channel_history("general")) == [*large, "small"]
    assert len([frame for frame in proxy.received if len(frame.body) > 600_000]) == 2
    assert len(proxy.published("$JS.API.CONSUMER.CREATE.CHAT")) > 1


def test_a_page_is_bounded_in_bytes(mesh, wire, monkeypatch):
    monkeypatch.setattr(history, "_PAGE_BYTES", 25_000)
    me = mesh.connect("me")
    flood(wire, "general", [n * 10_000 for n in numbers(5)])
    page = me.channel_history("general")
    assert ([text[0] for text in texts(page)], page.complete) == (["3", "4"], False)


def test_a_pull_whose_bytes_are_used_up_exactly_is_followed_by_the_next(
    mesh, wire, proxy, monkeypatch
):
    measuring = mesh.connect("one", servers=proxy.url)
    flood(wire, "general", numbers(3))
    measuring.channel_history("general")
    first = next(frame for frame in proxy.received if frame.subject.endswith(".general"))
    _, subject, _, reply, *_ = first.line.split()
    monkeypatch.setattr(history, "_LEAST_PULL_BYTES", len(subject + reply + first.body))
    assert texts(mesh.connect("two").channel_history("general")) == numbers(3)


@on_both_meshes
@pytest.mark.parametrize("last_channel", ["general", "elsewhere"])
def test_a_replica_that_is_behind_is_not_taken_for_the_whole_stream(
    mesh, wire, proxy, background, last_channel
):
    def stand_in_for_a_leader_that_is_ahead(frame):
        ahead = re.sub(rb'"last_seq":[12],', b'"last_seq":3,', frame.body)
        ahead = ahead.replace(b'"num_replicas":1', b'"num_replicas":3')
        return frame.line + ahead + b"\r\n" if b"stream_info_response" in frame.body else True

    me = mesh.connect("me", servers=proxy.url, timeout=MAX_WAIT)
    wire.post("general", "0")
    proxy.to_client = stand_in_for_a_leader_that_is_ahead
    reading = background(me.channel_history, "general")
    eventually(lambda: reading.done() or len(proxy.published("$JS.API.CONSUMER.CREATE.CHAT")) > 1)
    wire.post("general", "1")
    wire.post(last_channel, "2")
    assert texts(reading.result()) == numbers(3 if last_channel == "general" else 2)


def test_a_read_deletes_its_own_consumer_unchecked_only_while_that_cannot_have_expired(
    mesh, wire, proxy, monkeypatch
):
    def checks_in_a_read():
        proxy.sent.clear()
        assert texts(me.channel_history("empty")) == []
        assert len(proxy.published("$JS.API.CONSUMER.DELETE.CHAT")) == 1
        return len(proxy.published("$JS.API.CONSUMER.INFO.CHAT"))

    def delay_the_create(frame):
        if frame.subject.startswith("$JS.API.CONSUMER.CREATE.CHAT"):
            time.sleep(0.6)
        return True

    me = mesh.connect("me", servers=proxy.url)
    with monkeypatch.context() as patch:
        patch.setattr(history, "_CONSUMER_LIFETIME", MAX_WAIT)
        assert checks_in_a_read() == 0
    proxy.to_broker = delay_the_create
    assert checks_in_a_read() == 1


def test_a_siblings_long_read_is_not_taken_for_a_stuck_consumer_in_a_cluster(
    mesh, wire, background, monkeypatch
):
    monkeypatch.setattr(history.jetstream, "is_clustered", lambda _: True)
    me = mesh.connect("me")
    flood(wire, "general", numbers(20))
    name = wire.inbox(me)["name"].replace("dm_", "chathist_", 1)
    config = {"name": name, "ack_policy": "none", "inactive_threshold": 2 * 10**9}
    request = {"stream_name": "CHAT_main", "config": config}
    created = wire.api(f"CONSUMER.CREATE.CHAT_main.{name}", request)["created"]
    reading = background(me.channel_history, "general", timeout=MAX_WAIT)
    wire.subscribe("_INBOX.sibling")
    for _ in range(16):
        wire.publish(f"$JS.API.CONSUMER.MSG.NEXT.CHAT_main.{name}", b"1", reply="_INBOX.sibling")
        time.sleep(0.25)
    assert wire.api(f"CONSUMER.INFO.CHAT_main.{name}")["created"] == created
    assert texts(reading.result()) == numbers(20)
