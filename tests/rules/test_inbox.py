"""What becomes of a DM: one case for each outcome, and for each rule that outranks another."""

import pytest

from cotal_sync._rules.asking import Match, Sibling
from cotal_sync._rules.inbox import Action, Facts, ReplyMatch, classify
from cotal_sync._wire import extensions

SIBLING = Sibling("a" * 12, 0)
NO_READER = {"has_reader": False}
CROWDED = NO_READER | {"is_crowded": True, "can_store": True, "age": 2}
FOREIGN = {"reply_match": ReplyMatch.FOREIGN, "is_authenticated": True}
UNKNOWN_MARK = {"reply_match": ReplyMatch.UNKNOWN_MARK, "is_authenticated": True}
CASES = [
    ("text", {}, "DELIVER"),
    ("text", {"is_notice": True, "may_be_reply": True}, "CHECK_NOTICE"),
    ("text", {"may_be_reply": True, "match": None}, "RECORD"),
    ("text", {"reply_match": ReplyMatch.RECORDED, "is_stopping": True}, "DROP"),
    ("text", {"reply_match": ReplyMatch.NOT_A_REPLY}, "DELIVER"),
    ("text", {"reply_match": ReplyMatch.NOT_A_REPLY, "is_stopping": True}, "MATCH_LATER"),
    ("text", {"reply_match": ReplyMatch.TRY_LATER}, "MATCH_LATER"),
    ("text", FOREIGN | {"age": 7200}, "PASS_TO_OTHER_STORE"),
    ("text", FOREIGN | {"age": 7200, "is_crowded": True}, "DELIVER"),
    ("text", FOREIGN | {"is_authenticated": False}, "DROP"),
    ("text", FOREIGN | {"is_from_broker": False}, "DELIVER"),
    ("text", UNKNOWN_MARK, "PASS_TO_OTHER_STORE"),
    ("text", UNKNOWN_MARK | {"age": 180}, "DELIVER"),
    ("text", UNKNOWN_MARK | {"is_authenticated": False}, "DELIVER"),
    ("text", {"match": None}, "ANSWER"),
    (extensions.PROGRESS, {"match": None}, "DROP"),
    (extensions.PROGRESS, {}, "DELIVER"),
    (extensions.BARRIER, {"is_own": True}, "DROP"),
    (extensions.PROBE, {}, "DELIVER"),
    (extensions.PROBE, {"is_own": True}, "DROP"),
    (extensions.PROBE, {"is_own": True, "is_behind": True, "can_store": True}, "HAND_BACK"),
    (extensions.PROBE, CROWDED | {"is_own": True}, "HAND_BACK"),
    (extensions.PROBE, NO_READER | {"is_own": True, "age": 3600}, "DROP"),
    ("text", {"match": Match.LATE, "listens_for_late": True}, "DELIVER"),
    ("text", NO_READER | {"match": Match.LATE, "listens_for_late": True}, "EMIT_LATE"),
    ("text", {"match": SIBLING, "is_private": True}, "DROP"),
    ("text", {"match": SIBLING, "sibling_is_gone": True}, "DELIVER"),
    ("text", CROWDED | {"match": SIBLING}, "PASS_TO_SIBLING"),
    ("text", CROWDED | {"match": SIBLING, "sibling_shares_store": True}, "STORE_FOR_SIBLING"),
    ("text", {"is_behind": True, "can_store": True}, "STORE"),
    ("text", {"is_behind": True}, "DELIVER"),
    ("text", NO_READER | {"is_private": True}, "PARK"),
    ("text", NO_READER | {"is_polling": True}, "PARK"),
    ("text", NO_READER | {"can_store": True}, "HAND_BACK"),
    ("text", CROWDED, "STORE"),
    ("text", CROWDED | {"can_store": False}, "HAND_BACK"),
]


@pytest.mark.parametrize(("kind", "facts", "outcome"), CASES)
def test_the_outcome(kind, facts, outcome):
    dm = {"from": {"id": "local.me"}, "to": "local.me", "parts": [{"kind": kind}]}
    usual = {"match": Match.ORDINARY, "has_reader": True, "is_behind": False}
    assert classify(dm, Facts(**usual | facts)) is Action[outcome]


def test_every_outcome_has_a_case():
    assert {outcome for _, _, outcome in CASES} == set(Action.__members__)
