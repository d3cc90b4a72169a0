"""The subjects are the test vectors in section 12 of Cotal's SPEC."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotal_sync._wire.names import Address, Space, parse_subject

ALICE = "u_aaaaaaaaaaaaaaaaaaaaaaaaaa.alice"
BOB = "u_bbbbbbbbbbbbbbbbbbbbbbbbbb.bob"
NKEY = "UAQGWOEVJKMIO4WXSYOTLARXYOZTCXFK67JASEH6AFFFYK6FOPSKQCAD"


@pytest.mark.parametrize(
    ("subject", "address"),
    [
        (f"cotal.main.chat.{ALICE}.team.backend", ("channel", ALICE, "team.backend")),
        (f"cotal.main.inst.{BOB}.{ALICE}", ("dm", ALICE, BOB)),
        (f"cotal.main.svc.reviewer.{ALICE}", ("anycast", ALICE, "reviewer")),
    ],
)
def test_delivery_subjects_are_read_and_written_as_the_spec_has_them(subject, address):
    assert parse_subject(subject) == Address(*address)
    assert Space("main").delivery_subject(*address) == subject


@pytest.mark.parametrize(
    "subject",
    [
        f"cotal.main.ctl.manager.{ALICE}",
        f"cotal.main.chat.{ALICE}",
        f"cotal.main.chat.{NKEY}.team.backend",
        f"cotal.main.inst.{BOB}.{ALICE}.extra",
        f"cotal.main.inst.{ALICE}",
        f"cotal.main.svc.a.b.{ALICE}",
        f"cotal.main.take.reviewer.{ALICE}",
        f"cotal.main.live.manager.{ALICE}",
        f"other.main.chat.{ALICE}.general",
        f"cotal.main.chat.{ALICE}.caf\xff",
        f"cotal.main.chat.{ALICE}.*",
        pytest.param(f"cotal.main.inst.{BOB}.local.{'a' * 400}", id="a sender too long to answer"),
        pytest.param(f"cotal.main.chat.{ALICE}.{'a' * 3000}", id="a channel too long to post on"),
        f"cotal.main.chat.{ALICE}.general\n",
    ],
)
def test_no_other_shape_is_a_delivery(subject):
    assert parse_subject(subject) is None


_tokens = st.sampled_from(["chat", "inst", "svc", "local", "a", "*", ""]) | st.text(max_size=3)


@given(st.lists(_tokens, max_size=7))
def test_any_subject_is_refused_or_is_exactly_what_its_address_writes(tokens):
    subject = ".".join(["cotal", "main", *tokens])
    address = parse_subject(subject)
    assert address is None or Space("main").delivery_subject(*address) == subject
