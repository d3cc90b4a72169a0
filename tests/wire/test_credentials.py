import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from nacl.signing import VerifyKey

from cotal_sync._wire.credentials import MAX_CREDENTIAL, parse_bearer, parse_creds, redact
from cotal_sync._wire.identity import IdentityOptions, describe_grants, identify
from cotal_sync._wire.names import Space
from cotal_sync.errors import CredentialError
from cotal_sync.testing._authority import KeyPair, creds_text
from tests.support.logins import OWNER, UID, Creds, make_bearer, shows_part_of

CREDS = Creds("dm-reader", expires=2_000_000_000)
TEXT, JWT, SEED = CREDS.text, CREDS.jwt, CREDS.seed

SAVED = {
    "crlf": TEXT.replace("\n", "\r\n"),
    "bom": "\ufeff" + TEXT,
    "blank lines": "\n\n" + TEXT.replace("\n", "\n\n"),
    "indented": "  " + TEXT.replace("\n", " \n\t"),
    "no last newline": TEXT.rstrip(),
    "wrapped": TEXT.replace(JWT, f"{JWT[:70]}\n{JWT[70:]}"),
    "with a notice": TEXT.replace("\n\n", "\n\n***** IMPORTANT *****\nKeep this private.\n\n"),
}
DAMAGED = {
    "empty": (" \n", "empty"),
    "cut in the JWT": (TEXT[:200], "truncated in the NATS USER JWT"),
    "cut in the seed": (TEXT[: TEXT.index(SEED) + 30], "truncated in the USER NKEY SEED"),
    "no seed": (TEXT.partition("\n\n")[0], "no USER NKEY SEED block"),
    "no JWT": (TEXT.partition("\n\n")[2], "no NATS USER JWT block"),
    "half a JWT": (TEXT.replace(JWT, JWT[:200]), "not a JWT"),
    "mistyped seed": (TEXT.replace(SEED, SEED[:20] + SEED[20:40][::-1] + SEED[40:]), "checksum"),
    "another key's seed": (TEXT.replace(SEED, KeyPair("user").seed), "another key"),
    "an account's seed": (TEXT.replace(SEED, KeyPair("account").seed), "not a user seed"),
    "oversized": (TEXT + " " * MAX_CREDENTIAL, "limit"),
}


@pytest.mark.parametrize("way", SAVED)
def test_creds_are_read_however_an_editor_saved_them(way):
    creds = parse_creds(SAVED[way])
    assert (creds.jwt, creds.key.public, creds.expires_at) == (JWT, CREDS.key.public, 2e9)


@pytest.mark.parametrize("damage", DAMAGED)
def test_damaged_creds_name_the_cause_and_show_no_secret(damage):
    text, cause = DAMAGED[damage]
    with pytest.raises(CredentialError, match=cause) as caught:
        parse_creds(text)
    assert not shows_part_of(JWT + SEED, repr(caught.value))


def test_the_key_signs_a_nonce_as_its_public_key():
    key = parse_creds(TEXT).key
    verifier = VerifyKey(base64.b32decode(key.public)[1:33])
    assert verifier.verify(b"nonce", base64.b64decode(key.sign("nonce"))) == b"nonce"


def test_a_bearer_is_trimmed_and_must_name_a_principal():
    token = make_bearer()
    assert parse_bearer(f"\ufeff{token}\r\n").jwt == token
    for text, cause in [
        ("", "empty"),
        (f"Bearer {token}", "not a JWT"),
        (make_bearer(actor=None), "no principal"),
        ("x" * (MAX_CREDENTIAL + 1), "limit"),
        (jwt_of(b"[" * 100_000), "not a JWT"),
    ]:
        with pytest.raises(CredentialError, match=cause):
            parse_bearer(text)


def test_redacting_hides_jwts_and_seeds_but_not_public_keys():
    public = "UASU" + "A" * 52
    assert redact(f"a {JWT}, b={SEED} {public}") == f"a <secret>, b=<secret> {public}"


@given(st.integers(0, len(TEXT)), st.integers(0, 80), st.text(max_size=5))
def test_edited_creds_keep_their_key_or_are_refused(at, cut, inserted):
    try:
        assert parse_creds(TEXT[:at] + inserted + TEXT[at + cut :]).key.public == CREDS.key.public
    except CredentialError as error:
        assert not shows_part_of(SEED, str(error))


def jwt_of(payload):
    return f"e30.{base64.urlsafe_b64encode(payload).decode().rstrip('=')}.c2ln"


words = st.sampled_from([OWNER, UID, "bot", "owner:a-b", "actor:", ">", "a.*", "$JS.API.>"])
values = st.recursive(
    words | st.none() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=2),
    max_leaves=4,
)


def shaped(**members):
    return values | st.fixed_dictionaries({}, optional=members)


rules = shaped(allow=st.lists(words) | values, deny=st.lists(words) | values)
claims = st.fixed_dictionaries(
    {"act": st.fixed_dictionaries({"actor": words}, optional={"lifecycleUid": values}) | values},
    optional={"exp": values, "name": values, "nats": shaped(pub=rules, sub=rules, tags=values)},
)


@given(claims, st.booleans())
def test_any_claims_give_a_routable_identity_or_a_credential_error(claims, static):
    jwt = jwt_of(json.dumps(claims | {"sub": CREDS.key.public if static else OWNER}).encode())
    try:
        credential = parse_creds(creds_text(jwt, CREDS.key)) if static else parse_bearer(jwt)
        identity = identify(IdentityOptions(), credential, Space("main"))
    except CredentialError as error:
        assert jwt not in str(error)
    else:
        assert identity.id.replace("_", "0").replace(".", "", 1).isalnum()
        expires_at = describe_grants(credential, identity, Space("main")).expires_at
        assert expires_at is None or expires_at == float(claims["exp"]) * 1000
