from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotal_sync._nats import jetstream
from cotal_sync._nats.connection import Response
from cotal_sync.errors import BrokerError


@pytest.mark.parametrize(
    ("reply", "err_code", "passing"),
    [
        (Response(b"NATS/1.0 503\r\n\r\n", b""), 503, True),
        (Response(b"", b'{"error":{"err_code":10008,"description":"busy"}}'), 10008, True),
        (Response(b"", b'{"error":{"err_code":10059,"description":"gone"}}'), 10059, False),
        (Response(b"NATS/1.0\r\nStatus: 503\r\n\r\n", b""), None, False),
        (Response(b"", b"[" * 5000), None, False),
    ],
    ids=["no responders", "unavailable", "not found", "a header named Status", "deep"],
)
def test_a_refusal_keeps_its_code(reply, err_code, passing):
    with pytest.raises(BrokerError, match="the-subject") as refusal:
        jetstream.read_answer("the-subject", reply)
    assert (refusal.value.err_code, jetstream.is_transient(refusal.value)) == (err_code, passing)


@given(st.binary(), st.binary() | st.sampled_from([b"{}", b'{"error":{}}', b'{"error":1}']))
def test_any_reply_gives_an_object_or_our_error(headers, body):
    try:
        assert type(jetstream.read_answer("s", Response(headers, body))) is dict
    except BrokerError as error:
        assert str(error).isprintable()


@given(st.integers(0, 2**32), st.text("0123456789", max_size=9), st.integers(-12, 14))
def test_broker_times_are_read_with_any_fraction_and_zone(seconds, digits, hours):
    text = datetime.fromtimestamp(seconds, timezone(timedelta(hours=hours))).isoformat()
    text = text[:19] + (digits and f".{digits}") + text[19:].replace("+00:00", "Z")
    assert jetstream.read_time(text) == pytest.approx(seconds + float(f"0.{digits}"), abs=1e-5)
