import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotal_sync import ArtifactPart, DataPart, ExtensionPart, TextPart
from cotal_sync._wire import envelopes, jsontext
from tests.support.wire import validate
from tests.wire.strategies import json_values
from tests.wire.test_jsontext import nested
from tests.wire.test_space import ALICE, BOB

#: The two sample messages in section 12 of Cotal's SPEC.
SPEC_POST = {
    "id": "018f1d0a-0000-7000-9000-000000000001",
    "ts": 1710000000000,
    "space": "main",
    "from": {"id": ALICE, "name": "alice", "role": "planner"},
    "channel": "team.backend",
    "mentions": ["bob"],
    "parts": [{"kind": "text", "text": "Can you review this?"}],
    "contextId": "ctx-1",
}
SPEC_DM = {
    "id": "018f1d0a-0000-7000-9000-000000000002",
    "ts": 1710000001000,
    "space": "main",
    "from": {"id": ALICE, "name": "alice"},
    "to": BOB,
    "parts": [{"kind": "text", "text": "Direct note."}],
}


def write(content, kind="dm", target=BOB, *, like=SPEC_DM, name="alice", role=None):
    encoder = envelopes.EnvelopeEncoder("main", envelopes.write_sender(ALICE, name, role))
    return envelopes.seal(encoder.draft(like["id"], like["ts"], content), kind, target)


def test_the_spec_samples_are_what_we_write():
    post = envelopes.write_content("Can you review this?", context_id="ctx-1", mentions=("bob",))
    written = write(post, "channel", "team.backend", like=SPEC_POST, role="planner")
    assert json.loads(written) == SPEC_POST
    assert json.loads(write(envelopes.write_content("Direct note."))) == SPEC_DM


@given(st.text(), json_values, st.none() | st.text(), st.none() | st.text(), st.text())
def test_any_content_stays_content_and_fits_the_schema(text, data, reply_to, context_id, name):
    message = json.loads(
        write(envelopes.write_content(text, data, None, reply_to, context_id), name=name)
    )
    validate(message)
    parts = [{"kind": "text", "text": text}] + [{"kind": "data", "data": data}] * (data is not None)
    optional = {"replyTo": reply_to, "contextId": context_id}
    assert message == SPEC_DM | {"parts": parts, "from": {"id": ALICE, "name": name}} | {
        key: value for key, value in optional.items() if value is not None
    }


def test_every_kind_of_part_is_written_in_order():
    parts = [
        TextPart("b"),
        DataPart(None),
        ArtifactPart.of(b"", "a.txt", "text/plain"),
        ExtensionPart("com.example.chart", {"points": [1]}),
        {"kind": "text", "text": "c"},
    ]
    message = json.loads(write(envelopes.write_content("a", parts=parts)))
    validate(message)
    digest = "sha256:e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    assert message["parts"] == [
        {"kind": "text", "text": "a"},
        {"kind": "text", "text": "b"},
        {"kind": "data", "data": None},
        {
            "kind": "artifact",
            "name": "a.txt",
            "mediaType": "text/plain",
            "digest": digest,
            "size": 0,
        },
        {"kind": "com.example.chart", "points": [1]},
        {"kind": "text", "text": "c"},
    ]


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        ({}, ValueError, "the message is empty"),
        ({"parts": []}, ValueError, "the message is empty"),
        ({"text": b"x"}, TypeError, "text must be a string, not bytes"),
        ({"text": "x", "reply_to": 1}, TypeError, "reply_to must be a string"),
        ({"parts": "x"}, TypeError, "parts must be a list"),
        ({"parts": [1]}, TypeError, "parts[0] must be a part"),
        ({"parts": [{"kind": "chart"}]}, ValueError, "parts[0] has kind 'chart'"),
        ({"parts": [ArtifactPart("a", "b", "md5:0", 1)]}, ValueError, "parts[0] needs a digest"),
        ({"parts": [TextPart("a"), DataPart([1j])]}, TypeError, "parts[1]['data'][0] is a complex"),
        ({"data": nested(97)}, ValueError, "nests past the limit"),
    ],
)
def test_bad_content_is_refused_with_its_cause(content, error, message):
    with pytest.raises(error) as caught:
        envelopes.write_content(**{"text": None} | content)
    assert message in str(caught.value)


@pytest.mark.parametrize("content", [{"data": nested(96)}, {"parts": [DataPart(nested(96))]}])
def test_the_deepest_data_that_we_send_is_still_readable_inside_a_durable_frame(content):
    frame = b'{"msg":%s}' % write(envelopes.write_content(None, **content))
    assert jsontext.load(frame)["msg"]["parts"][0]["data"] == nested(96)


def test_mentions_are_folded_and_kept_once_in_order():
    assert envelopes.clean_mentions([" Bob ", "@ada", "", "BOB"]) == ("bob", "ada")


def test_a_target_is_an_id_only_if_it_has_a_valid_owner():
    assert envelopes.route_to("dm", BOB) == envelopes.Route("dm", BOB, False)
    assert envelopes.route_to("dm", " Dr.Who ") == envelopes.Route("dm", "dr.who", True)
