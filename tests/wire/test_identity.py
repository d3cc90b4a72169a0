import re

import pytest

from cotal_sync._wire.credentials import parse_bearer, parse_creds
from cotal_sync._wire.grants import Grants
from cotal_sync._wire.identity import (
    Identity,
    IdentityOptions,
    check_renewal,
    describe_grants,
    identify,
)
from cotal_sync._wire.names import Space
from cotal_sync.errors import CredentialError
from cotal_sync.testing._authority import KeyPair
from tests.support.logins import AUTHORITY, OWNER, UID, Creds, make_bearer

MAIN = Space("main")
RIGHTS = {"owner": OWNER, "actor": "bot", "role": "qa"}
AGENT = Creds(read=("a", "b.>"), post=("a",), expires=2_000_000_000, **RIGHTS)
STATIC, BEARER = parse_creds(AGENT.text), parse_bearer(make_bearer())


def test_static_creds_give_the_principal_lifecycle_role_and_channel_rights():
    identity = identify(IdentityOptions(), STATIC, MAIN)
    assert identity == Identity(OWNER, "bot", UID, "qa", AGENT.key.public)
    assert (
        identify(IdentityOptions(OWNER, "bot", UID, "qa", AGENT.key.public), STATIC, MAIN)
        == identity
    )
    grants = describe_grants(STATIC, identity, MAIN)
    assert grants == Grants("agent", 2e12, ("qa",), ("a", "b.>"), ("a",))


def test_creds_without_an_inbox_take_the_principal_from_their_tags_or_their_key():
    observer = parse_creds(Creds("observer", owner=OWNER, actor="eye").text)
    assert identify(IdentityOptions(), observer, MAIN).id == f"{OWNER}.eye"
    key = KeyPair("user")
    for claims in ({}, {"tags": [f"actor:{key.public.lower()}"]}):
        creds = parse_creds(AUTHORITY.creds(key, "any", claims))
        assert identify(IdentityOptions(), creds, MAIN).id == f"local.{key.public}"


def test_a_bearer_gives_the_principal_and_lifecycle_and_a_new_connection_id():
    first, second = (identify(IdentityOptions(), BEARER, MAIN) for _ in range(2))
    assert (first.id, first.lifecycle_uid) == (f"{OWNER}.bot", UID)
    assert re.fullmatch(f"{OWNER}-bot-[0-9a-z]{{25}}", first.connection_id)
    assert first.connection_id != second.connection_id


@pytest.mark.parametrize(
    ("credential", "option"),
    [(STATIC, option) for option in ("owner", "actor", "lifecycle_uid", "role", "connection_id")]
    + [(BEARER, option) for option in ("owner", "actor", "lifecycle_uid")],
)
def test_an_option_that_contradicts_the_credential_is_refused(credential, option):
    with pytest.raises(CredentialError, match=f"{option}='other' conflicts"):
        identify(IdentityOptions(**{option: "other"}), credential, MAIN)


def test_creds_for_another_space_name_both():
    with pytest.raises(CredentialError, match="for space 'main', not 'demo'"):
        identify(IdentityOptions(), STATIC, Space("demo"))


@pytest.mark.parametrize(
    "change", [{"key": None}, {"actor": "x"}, {"lifecycle_uid": "c" * 26}, {"role": None}]
)
def test_a_renewal_may_change_channel_rights_but_not_who_holds_them(change):
    identity = identify(IdentityOptions(), STATIC, MAIN)
    same = RIGHTS | {"key": AGENT.key}
    check_renewal(identity, parse_creds(Creds(**same).text), MAIN)
    with pytest.raises(CredentialError, match="cannot renew"):
        check_renewal(identity, parse_creds(Creds(**same | change).text), MAIN)


def test_only_a_fixed_actor_and_lifecycle_make_an_open_inbox_inheritable():
    assert not identify(IdentityOptions(actor="a", lifecycle_uid=UID), None, MAIN).private
    assert identify(IdentityOptions(actor="a"), None, MAIN).private
    assert re.fullmatch(r"local\.[0-9a-f]{32}", identify(IdentityOptions(), None, MAIN).id)
