import getpass
import json
import os
import sys

import pytest

from cotal_sync import CotalEndpoint
from cotal_sync._config.environment import options_from
from cotal_sync.errors import CredentialError, DmDurableMissingError, UsageError
from tests.support import echo
from tests.support.logins import Creds

BEARER = {"OWNER": "local", "ACTOR": "a", "SENTINEL_CREDS": "s.creds", "BEARER_CMD": '["x"]'}
PERSONA = """---
name: builder
role: qa  # a comment
kind: endpoint
description: "Builds: things"
tags: [edit, 2024]
subscribe:
  - on
  - team.a
allowSubscribe: [on, team.>]
model: large
---
You build things.
---
"""


def read(overrides=None, **variables):
    environ = {f"COTAL_{key}": str(value) for key, value in ({"NAME": "a"} | variables).items()}
    return options_from(environ, overrides or {})[1]


def write(path, content, mode=0o600, **how):
    path.write_text(content if isinstance(content, str) else json.dumps(content), **how)
    path.chmod(mode)
    return path


@pytest.fixture
def from_env(monkeypatch, cleanup):
    def make(**variables):
        for key in [key for key in os.environ if key.startswith("COTAL_")]:
            monkeypatch.delenv(key)
        for key, value in variables.items():
            monkeypatch.setenv(f"COTAL_{key}", str(value))
        return cleanup.enter_context(CotalEndpoint.from_env())

    return make


def test_each_variable_sets_its_option():
    assert read(
        DISPLAY_NAME="Ann",
        SPACE=" s\r",
        ROLE="qa\r",
        KIND="endpoint",
        ID="me",
        LIFECYCLE_UID="u",
        SERVERS="h,i",
        CREDS="a.creds",
        TOKEN="",
        TLS="Yes",
        SUBSCRIBE="a, b.c,",
        ALLOW_SUBSCRIBE="a,b.*",
        BACKFILL_FLOOR="0",
    ) == {
        "name": "Ann",
        "space": "s",
        "role": "qa",
        "kind": "endpoint",
        "connection_id": "me",
        "lifecycle_uid": "u",
        "servers": "h,i",
        "creds": "a.creds",
        "tls": True,
        "channels": ["a", "b.c"],
        "backfill_floor": 0,
    }


def test_the_space_is_demo_with_only_servers_and_the_name_is_the_users_with_one(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "me")
    assert read() == {"name": "a"}
    assert read(SERVERS="h") == {"name": "a", "servers": "h", "space": "demo"}
    assert read(NAME="", LINK="cotals://h/s", TLS="off") == {"name": "me"}


def test_an_override_wins_unless_it_is_none():
    options = read({"name": "b", "role": None, "token": None}, ROLE="qa", CREDS="c")
    assert options == {"name": "b", "role": "qa", "creds": "c"}


def test_an_overriding_login_replaces_the_whole_of_the_old_one():
    assert read({"creds": "c"}, **BEARER) == {"name": "a", "creds": "c"}
    assert read({"bearer": "b"}, **BEARER)["sentinel_creds"] == "s.creds"


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"NAME": ""}, "set COTAL_NAME"),
        ({"TLS": "maybe"}, "COTAL_TLS"),
        ({"BACKFILL_FLOOR": "-1"}, "COTAL_BACKFILL_FLOOR"),
        ({"SUBSCRIBE": "a.>", "ALLOW_SUBSCRIBE": "a.*"}, "does not cover 'a.>'"),
        ({"OWNER": "local", "ACTOR": "a"}, "needs COTAL_SENTINEL_CREDS, COTAL_BEARER_CMD"),
        (BEARER | {"BEARER_CMD": "get --key hunter2"}, "JSON array"),
        (BEARER | {"BEARER_CMD": "[]"}, "JSON array"),
        ({"LAUNCH_MATERIAL": "m.json", "TOKEN": "hunter2"}, "combined with COTAL_TOKEN"),
        ({"LAUNCH_MATERIAL": "missing.json"}, "missing.json.*No such file"),
        ({"AGENT_FILE": "missing.md"}, "missing.md.*No such file"),
    ],
)
def test_a_bad_variable_is_named(variables, complaint):
    with pytest.raises(ValueError, match=complaint) as caught:
        read(**variables)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "mode", "complaint"),
    [
        ({"token": "hunter2"}, 0o640, "chmod 600"),
        ('{"token": "hunter2', 0o600, "not UTF-8 JSON"),
        ({"future": "hunter2"}, 0o600, "none of"),
        (["hunter2"], 0o600, "none of"),
        ({"userAuth": {"bearerCmd": ["hunter2"]}}, 0o600, "needs owner"),
    ],
)
def test_bad_launch_material_is_refused(tmp_path, content, mode, complaint):
    with pytest.raises(CredentialError, match=complaint) as caught:
        read(LAUNCH_MATERIAL=write(tmp_path / "m.json", content, mode))
    assert "hunter2" not in str(caught.value)


def test_the_mode_of_launch_material_is_not_judged_on_windows(tmp_path, monkeypatch):
    path = write(tmp_path / "m.json", {"token": "t"}, 0o666)
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", "win32")
        options = read(LAUNCH_MATERIAL=path)
    assert options["token"] == "t"


def test_an_agent_file_gives_defaults_that_variables_replace(tmp_path):
    path = write(tmp_path / "a.md", PERSONA, encoding="utf-8-sig", newline="\r\n")
    assert read(AGENT_FILE=path, NAME="") == {
        "name": "builder",
        "role": "qa",
        "kind": "endpoint",
        "description": "Builds: things",
        "tags": ["edit", "2024"],
        "channels": ["on", "team.a"],
        "meta": {"model": "large"},
    }
    options = read(AGENT_FILE=path, ROLE="dev", SUBSCRIBE="")
    assert (options["name"], options["role"], options["channels"]) == ("a", "dev", [])
    with pytest.raises(ValueError, match="does not cover 'other'"):
        read(AGENT_FILE=path, SUBSCRIBE="other")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("name: a\n", "front matter"),
        ("---\nname: a\n", "front matter"),
        ("---\n- a\n---\n", "key: value"),
        ("---\nname: [a\n---\n", "flow sequence"),
        ("\n---\nname: a\nrole: b: c\n---\n", "line 4"),
        ("---\nrole: [a]\n---\n", "role must be text"),
        ("---\nsubscribe: a\n---\n", "subscribe must be a list"),
        ("---\nchannels: [a]\n---\n", "now called subscribe"),
        ("---\nsubscribe: [a]\nquiet: [a]\nmuted: [a]\n---\n", "both quiet and muted"),
        ("---\nsubscribe: [a.*]\nquiet: [a.*]\n---\n", "is a pattern"),
        ("---\nsubscribe: [a]\nmuted: [b]\n---\n", "does not cover"),
    ],
)
def test_a_bad_agent_file_is_refused_rather_than_ignored(tmp_path, content, complaint):
    with pytest.raises(ValueError, match=f"(?s)a.md.*{complaint}"):
        read(AGENT_FILE=write(tmp_path / "a.md", content))


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("raise SystemExit('sign in again')", "exited with 1: sign in again"),
        ("print('x' * 70000)", "printed over 65536"),
    ],
)
def test_a_failing_bearer_command_reports_its_stderr_but_not_its_arguments(script, complaint):
    command = json.dumps([sys.executable, "-IS", "-c", script, "hunter2"])
    with pytest.raises(CredentialError, match=complaint) as caught:
        read(**BEARER | {"BEARER_CMD": command})["bearer"]()
    assert "hunter2" not in str(caught.value)


@pytest.mark.mesh(token="hunter2")
def test_a_link_and_an_agent_file_make_a_peer(mesh, make_wire, from_env, tmp_path):
    persona = write(tmp_path / "a.md", PERSONA)
    peer = from_env(LINK=mesh.link, AGENT_FILE=persona, ID="me", ENVIRONMENT="staging")
    row = make_wire(mesh, token="hunter2").get("presence", "local.me")
    assert (row["card"]["name"], row["card"]["tags"]) == ("builder", ["edit", "2024"])
    assert row["environment"] == "staging"
    assert sorted(peer.joined_channels()) == ["on", "team.a"]


@pytest.mark.mesh(auth=True)
@pytest.mark.violates_permissions
def test_a_launched_script_connects_with_creds_or_a_bearer_command(mesh, from_env, tmp_path):
    peer = mesh.connect("echo")
    peer.on_dm(echo)
    minted, bearer = mesh.mint(), mesh.bearer()
    owner, actor = bearer.id.split(".")
    sentinel = str(write(tmp_path / "s.creds", bearer.sentinel_creds))
    # A shell would split this name at the space and the semicolon.
    command = ["cat", str(write(tmp_path / "the bearer;1", bearer() + "\n"))]
    user = {"owner": owner, "actor": actor, "sentinelCredsPath": sentinel, "bearerCmd": command}
    static = {"servers": mesh.url, "creds": str(minted.path), "controlToken": "unknown"}
    by_hand = {"OWNER": owner, "ACTOR": actor, "SENTINEL_CREDS": sentinel}
    launches = [
        (minted, {"LAUNCH_MATERIAL": write(tmp_path / "1", static), "ID": minted.key.public}),
        (
            bearer,
            {"LAUNCH_MATERIAL": write(tmp_path / "2", {"servers": mesh.url, "userAuth": user})},
        ),
        (bearer, by_hand | {"SERVERS": mesh.url, "BEARER_CMD": json.dumps(command)}),
    ]
    for holder, variables in launches:
        with from_env(NAME="a", SPACE="main", LIFECYCLE_UID=holder.lifecycle_uid, **variables) as a:
            assert (a.id, a.ask(peer.id, "hi").text) == (holder.id, "hi")


def test_other_creds_replace_the_identity_that_the_variables_give():
    options = read({"creds": "other.creds"}, CREDS="a.creds", ID="UA", LIFECYCLE_UID="a" * 26)
    assert options == {"name": "a", "creds": "other.creds"}


def test_the_environment_label_can_be_turned_off():
    assert read({"environment": None, "role": None}).items() - read().items() == {
        ("environment", None)
    }


def test_the_text_of_a_creds_file_is_not_taken_for_a_path():
    text = Creds().text.strip()
    assert read(CREDS=text)["creds"] == text


def test_an_agent_files_modes_and_extra_keys_are_published(mesh, wire, from_env, tmp_path):
    extra = "quiet: [on]\nmuted: [team.b]\ntheme: dark\nconnector: claude\nowner: x\nmodel:"
    peer = from_env(
        LINK=mesh.link, AGENT_FILE=write(tmp_path / "a", PERSONA.replace("model:", extra))
    )
    row = wire.get("presence", peer.id)
    assert row["channelModes"] == {"on": "quiet", "team.b": "muted"}
    assert row["card"]["meta"] == {"theme": "dark", "model": "large"}


@pytest.mark.mesh(auth=True)
@pytest.mark.parametrize("sign", ["socket", "key"])
def test_an_agents_shell_is_refused_unless_the_program_opts_in_or_has_its_own_creds(
    mesh, monkeypatch, tmp_path, cleanup, sign
):
    agents = mesh.mint(role="builder", read=["team"])
    material = {"servers": mesh.url, "creds": str(agents.path)}
    if sign == "key":
        material["controlKey"] = "hunter2"
    else:
        monkeypatch.setenv("COTAL_CONTROL_SOCKET", str(tmp_path / "unused"))
    variables = {"NAME": "claude", "ROLE": "builder", "SUBSCRIBE": "team", "SPACE": "main"}
    variables |= {"LAUNCH_MATERIAL": write(tmp_path / "m.json", material)}
    for key, value in variables.items():
        monkeypatch.setenv(f"COTAL_{key}", str(value))
    for overrides in ({}, {"name": "script"}):
        with pytest.raises(UsageError, match=r"take that agent's DMs.*creds=.*as_agent=True"):
            CotalEndpoint.from_env(**overrides)
    own = mesh.mint()
    with CotalEndpoint.from_env(name="script", creds=own) as script:
        assert (script.id, script.card.role, script.joined_channels()) == (own.id, None, [])
    with CotalEndpoint.from_env(as_agent=True) as agent:
        assert (agent.id, agent.card.name) == (agents.id, "claude")


@pytest.mark.mesh(auth=True)
def test_a_rate_limited_bearer_command_is_left_alone_for_as_long_as_it_asks(mesh, tmp_path):
    runs = tmp_path / "runs"
    script = f"open({str(runs)!r}, 'a').write('x'); print('retry-after 3600'); raise SystemExit(2)"
    variables = BEARER | {"BEARER_CMD": json.dumps([sys.executable, "-IS", "-c", script])}
    options = read({"sentinel_creds": mesh.bearer().sentinel_creds}, **variables)
    endpoint = CotalEndpoint(mesh.link, **options)
    for _ in range(3):
        with pytest.raises(CredentialError, match="rate limited for 3600 s") as caught:
            endpoint.start()
        assert 3000 < caught.value.retry_after <= 3600
    assert runs.read_text() == "x"


@pytest.mark.mesh(auth=True)
@pytest.mark.violates_permissions
def test_a_bearer_with_no_inbox_is_not_told_to_mint(mesh):
    with pytest.raises(DmDurableMissingError, match="operator") as caught:
        mesh.connect("a", bearer=mesh.bearer(provision=False))
    assert "--provision" not in str(caught.value)
