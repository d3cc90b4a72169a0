import base64
import json
import stat
from importlib import resources

import pytest

pytestmark = pytest.mark.mesh(auth=True, daemon=False)

TABLE = json.loads(resources.files("cotal_sync.testing").joinpath("grants.json").read_text())
PLAIN = {"role": None, "read": [], "post": []}
FULL = {"role": "qa", "read": ["a", "b.>"], "post": ["c.*", "d"]}


def claims_of(minted):
    return json.loads(base64.urlsafe_b64decode(minted.text.splitlines()[1].split(".")[1] + "=="))


def rows_for(groups, minted, rights):
    nkey = minted.key.public
    holds = ["always"] + ["any_role"] * bool(rights["role"])
    holds += ["any_subscribe_channel"] * bool(rights["read"])
    fill = {"space": "main", "owner": "local", "actor": nkey, "uid": minted.lifecycle_uid}
    fill |= {"connId": nkey, "readerId": nkey, "role": rights["role"]}
    each = {
        "publish_channel": rights["post"],
        "subscribe_channel": rights["read"],
        "call": [],
        "slot": range(8),
    }
    return {
        subject.format(**fill, channel=value, slot=value)
        for group in groups
        if group["when"] in holds
        for value in each.get(group.get("each"), [None])
        for subject in group["subjects"]
    }


def test_a_minted_jwt_holds_exactly_the_rows_of_its_profile(mesh):
    for profile, table in TABLE["profiles"].items():
        for rights in (PLAIN, FULL):
            minted = mesh.mint(profile, provision=False, **rights)
            claims = claims_of(minted)
            assert (claims["name"], claims["sub"]) == (profile, minted.key.public)
            for direction in ("pub", "sub"):
                for effect in ("allow", "deny"):
                    expected = rows_for(table[f"{direction}_{effect}"], minted, rights)
                    assert set(claims["nats"][direction].get(effect, ())) == expected


def test_a_dm_reader_gets_three_rows_and_its_inbox_in_a_private_file(mesh):
    minted = mesh.mint("dm-reader", actor="gate")
    durable = f"DM_main.dm_local-gate-{minted.lifecycle_uid}"
    nats = claims_of(minted)["nats"]
    rows = [f"$JS.API.CONSUMER.INFO.{durable}", f"$JS.API.CONSUMER.MSG.NEXT.{durable}"]
    assert nats["pub"] == {"allow": [*rows, f"$JS.ACK.{durable}.>"]}
    assert nats["sub"] == {"allow": [f"_INBOX_{minted.key.public}.>"]}
    assert stat.S_IMODE(minted.path.stat().st_mode) == 0o600


def test_minted_creds_format_as_their_path(mesh):
    minted = mesh.mint()
    assert f"--creds {minted}" == f"--creds {minted.path}"


def test_minting_for_a_principal_again_replaces_only_its_own_acl_row(mesh, wire):
    holders = [mesh.mint(actor=actor) for actor in ("gate", "gate2", "gate")]
    prefix = "$KV.cotal_acl_main."
    info = wire.api("STREAM.INFO.KV_cotal_acl_main", {"subjects_filter": prefix + ">"})
    kept = {f"{prefix}{each.id}.{each.lifecycle_uid}" for each in holders[1:]}
    assert info["state"]["subjects"].keys() == kept
