import attrs
import pytest

from cotal_sync import (
    ArtifactPart,
    DataPart,
    DigestMismatchError,
    ExtensionPart,
    Message,
    Reply,
    Sender,
    TextPart,
)
from cotal_sync._wire import jsontext
from cotal_sync._wire.messages import read_message
from tests.wire.test_checks import RICH_POST


def test_parts_become_values():
    message = read_message(RICH_POST)
    assert message.parts == (
        TextPart("a"),
        DataPart({"n": 1}),
        ArtifactPart("a", "a/b", "sha256:" + "0" * 64, 1),
        ExtensionPart("com.example.chart", {"points": []}),
    )
    assert (message.text, message.data, message.reply_to) == ("a", {"n": 1}, "earlier")


def test_a_part_that_cannot_be_read_is_passed_over():
    parts = [
        7,
        {"kind": "chart"},
        {"kind": "text", "text": 1},
        *[{"kind": "text", "text": "a"}] * 2,
    ]
    assert read_message(RICH_POST | {"parts": parts}).text == "a\na"


def test_a_bad_optional_field_reads_as_absent_and_is_never_coerced():
    odd = {"ts": "12", "space": 1, "replyTo": None, "mentions": ["a", 2], "parts": "x"}
    sender = {"id": "local.a", "name": None, "role": 5}
    assert read_message({"id": "1", "from": sender} | odd) == Message("1", Sender("local.a"))


def test_a_bad_required_field_is_never_coerced():
    with pytest.raises(TypeError):
        read_message(RICH_POST | {"id": None})


def test_a_reply_shows_a_number_that_is_too_large_for_a_double():
    parts = jsontext.load(b'[{"kind":"data","data":1e999}]')
    reply = Reply(1, read_message({"id": "m", "from": {"id": "local.a"}, "parts": parts}))
    assert "Infinity" in repr(reply)
    assert "Infinity" in reply._repr_html_()


def test_values_are_frozen():
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        read_message(RICH_POST).id = "other"


def test_an_artifact_verifies_bytes_by_their_digest_and_not_by_the_claimed_size():
    part = attrs.evolve(ArtifactPart.of(b"report", "r.txt", "text/plain"), size=10**12)
    assert part.verify(b"report") == b"report"
    with pytest.raises(DigestMismatchError, match=r"'r\.txt'"):
        part.verify(b"Report")
