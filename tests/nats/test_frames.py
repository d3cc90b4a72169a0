import asyncio
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from cotal_sync._nats import frames
from cotal_sync._nats.client import Callbacks, NatsClient

# A broker passes on any bytes in a subject, other than those that end a word.
subjects = st.binary(min_size=1, max_size=12).map(lambda raw: raw.translate(None, b" \t\n") or b"s")
messages = st.tuples(
    subjects, st.just(b"") | subjects, st.binary(max_size=30), st.binary(max_size=30)
)


def on_the_wire(subject, reply, headers, body):
    sizes = [len(headers), len(headers + body)] if headers else [len(body)]
    words = [b"HMSG" if headers else b"MSG", subject, b"1", reply, *(b"%d" % n for n in sizes)]
    return b" ".join(filter(None, words)) + b"\r\n" + headers + body + b"\r\n"


def read(chunks, route=None):
    """What the client's parser passes on, as subscription 1 and the other callbacks see it."""
    seen = []

    def record(subject, reply, headers, body):
        seen.append((subject.encode("latin-1"), reply.encode("latin-1"), headers, body))

    async def parse():
        client = NatsClient(None)
        ping, pong = (partial(seen.append, line) for line in ("PING", "PONG"))
        routes = {1: route or record, 7: lambda *_: seen.append("misrouted")}
        client.attach(Callbacks(routes, seen.append, ping, pong, *[seen.append] * 3))
        for chunk in chunks:
            await client.parser.parse(chunk)

    asyncio.run(parse())
    return seen


@pytest.mark.parametrize("odd", [b"a\fb", b"a\f7", b"a\v", b"\f", b"a\r7", b"\xff", b"7"])
def test_an_odd_subject_arrives_unchanged_at_its_own_subscription(odd):
    sent = [
        (subject, reply, headers, b"x 5\r\n")
        for subject, reply in [(odd, b""), (odd, odd), (b"a", odd)]
        for headers in (b"", b"NATS/1.0 \xff")
    ]
    assert read(on_the_wire(*one) for one in sent) == sent


@given(st.lists(messages | st.just("PING"), max_size=6), st.integers(1, 60))
def test_frames_come_out_whole_and_in_order_however_the_bytes_are_split(sent, size):
    stream = b"".join(b"PING\r\n" if one == "PING" else on_the_wire(*one) for one in sent)
    assert read(stream[n : n + size] for n in range(0, len(stream), size)) == sent


def test_a_failing_subscription_does_not_stop_the_next_frame():
    seen = read([on_the_wire(b"a", b"", b"", b"x") + b"PONG\r\n"], route=lambda *_: 1 / 0)
    assert [type(one) for one in seen] == [ZeroDivisionError, str]


def test_a_message_for_no_subscription_is_skipped():
    assert read([b"MSG a 9 4\r\nPING\r\nPONG\r\n"]) == ["PONG"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (b"NATS/1.0 503\r\n\r\n", 503),
        (b"NATS/1.0 408 Request Timeout\r\n\r\n", 408),
        (b"NATS/1.0\r\nStatus: 404\r\n\r\n", 0),
        (b"NATS/1.0\r\n404: x\r\n\r\n", 0),
        (b"", 0),
    ],
)
def test_only_the_first_line_gives_a_status(headers, status):
    assert frames.status_of(headers) == status


@given(st.binary(max_size=60))
def test_any_header_block_reads_and_the_brokers_own_header_wins(block):
    block = b"NATS/1.0" + block + b"\r\nNats-Subject: real\r\n\r\n"
    assert frames.parse_headers(block)["Nats-Subject"] == "real"
    assert 0 <= frames.status_of(block) <= 999


def test_both_forms_of_ack_subject_give_the_same_metadata():
    short = frames.read_metadata("$JS.ACK.DM_main.dm_a.2.30.4.1700000000000000000.5")
    long = frames.read_metadata("$JS.ACK._.HASH.DM_main.dm_a.2.30.4.1700000000000000000.5.x")
    assert short == long == frames.Metadata(2, 30, 4, 1700000000000000000, 5)


@given(st.text("01.x-", max_size=24))
def test_any_other_reply_subject_gives_metadata_or_nothing(tail):
    stamp = frames.read_metadata("$JS.ACK." + tail)
    assert stamp is None or [type(number) for number in astuple(stamp)] == [int] * 5
    assert frames.read_metadata("_INBOX." + tail) is None
