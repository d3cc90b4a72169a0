"""Reads an endpoint's options from the ``COTAL_*`` variables, and from the files that they name."""

from __future__ import annotations

import contextlib
import getpass
import json
import os
import re
import stat
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from cotal_sync._arguments import check_flag
from cotal_sync._runtime.fork_gate import BRIEFLY, delay_forks
from cotal_sync._wire import links, names
from cotal_sync.errors import CredentialError, UsageError

#: The variables whose text is the value of an option.
_PLAIN = {
    "COTAL_SERVERS": "servers",
    "COTAL_SPACE": "space",
    "COTAL_CREDS": "creds",
    "COTAL_TOKEN": "token",
    "COTAL_OWNER": "owner",
    "COTAL_ACTOR": "actor",
    "COTAL_SENTINEL_CREDS": "sentinel_creds",
    "COTAL_NAME": "name",
    "COTAL_DISPLAY_NAME": "name",
    "COTAL_ROLE": "role",
    "COTAL_KIND": "kind",
    "COTAL_ID": "connection_id",
    "COTAL_LIFECYCLE_UID": "lifecycle_uid",
}
#: The variables that describe an agent, rather than its mesh or its login.
_AGENTS_OWN = (
    *("COTAL_NAME", "COTAL_DISPLAY_NAME", "COTAL_ROLE", "COTAL_KIND", "COTAL_ID"),
    *("COTAL_LIFECYCLE_UID", "COTAL_AGENT_FILE", "COTAL_BACKFILL_FLOOR"),
    *("COTAL_SUBSCRIBE", "COTAL_ALLOW_SUBSCRIBE"),
)
#: The variables that the launch material replaces, with its keys for them, and those in userAuth.
_MATERIAL = {"COTAL_SERVERS": "servers", "COTAL_CREDS": "creds", "COTAL_TOKEN": "token"}
_USER_AUTH = {
    "COTAL_OWNER": "owner",
    "COTAL_ACTOR": "actor",
    "COTAL_SENTINEL_CREDS": "sentinelCredsPath",
    "COTAL_BEARER_CMD": "bearerCmd",
}
_LOGIN = ("creds", "bearer", "token", "user", "password")
_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")
_COMMAND_TIMEOUT = 30
_MAX_BEARER = 64 * 1024
_RATE_LIMITED = 2
_RETRY_AFTER = re.compile(rb"^retry-after ([0-9]{1,9}(?:\.[0-9]+)?)\s*$", re.MULTILINE)

# An agent file is the Markdown that defines one of Cotal's personas, in its front matter.
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_TEXTS = ("name", "role", "kind", "description")
_LISTS = ("tags", "subscribe", "allowSubscribe", "quiet", "muted")
# These keys are for the launcher. A card with ``connector`` would be taken for an LLM agent's.
_UNPUBLISHED = (
    *("allowPublish", "agent", "launchOptions", "eventPayloads", "capabilities", "endpoints"),
    *("owner", "connector"),
)
_RENAMED = {"channels": "subscribe", "publish": "allowPublish"}
_NOTHING = ("", "~", "null")


def options_from(
    environ: Mapping[str, str],
    overrides: Mapping[str, Any],
    *,
    as_agent: bool = False,
    default_name: str | None = None,
) -> tuple[str | None, dict[str, Any]]:
    """The join link and the options. An override that is not None wins over every variable.

    The options may include ``channel_modes``, which is for the endpoint's setter.
    """
    env = {key: value.strip() for key, value in environ.items() if value.strip()}
    material = _add_material(env) if "COTAL_LAUNCH_MATERIAL" in env else {}
    # Either of these shows that we run in an agent's shell, whose connector reads the inbox.
    is_agents_shell = "COTAL_CONTROL_SOCKET" in env or "controlKey" in material
    if not check_flag(as_agent, "as_agent") and is_agents_shell:
        if overrides.get("creds") is None and overrides.get("bearer") is None:
            raise UsageError(
                "the COTAL_* variables are those of the agent whose shell this is, so using them "
                "would take that agent's DMs and overwrite its roster row. Give this program an "
                "identity of its own, with a join link or with name= and creds=, or pass "
                "as_agent=True if it is meant to act as the agent"
            )
        environ = env = {key: value for key, value in env.items() if key not in _AGENTS_OWN}
    options = _read_agent_file(env["COTAL_AGENT_FILE"]) if "COTAL_AGENT_FILE" in env else {}
    _add_channels(options, environ)
    options = _override(options | _read_variables(env), overrides)
    link = env.get("COTAL_LINK")
    if link is None and "servers" in options and not options.keys() & {"creds", "bearer"}:
        options.setdefault("space", "demo")
    if "name" not in options:
        options["name"] = default_name or _default_name(link)
    return link, options


def _add_channels(options: dict[str, Any], environ: Mapping[str, str]) -> None:
    """The variables win over the agent file's lists. A blank variable is an empty list."""
    readable = options.pop("allowSubscribe", [])
    if "COTAL_ALLOW_SUBSCRIBE" in environ:
        readable = links.split_list(environ["COTAL_ALLOW_SUBSCRIBE"])
    if "COTAL_SUBSCRIBE" in environ:
        options["channels"] = links.split_list(environ["COTAL_SUBSCRIBE"])
    for channel in options.get("channels", []):
        if not any(names.covers(entry, channel) for entry in readable or [">"]):
            raise ValueError(
                f"COTAL_ALLOW_SUBSCRIBE, or else the agent file's allowSubscribe, does not cover "
                f"{names.quoted(channel)}"
            )


def _read_variables(env: Mapping[str, str]) -> dict[str, Any]:
    options: dict[str, Any] = {option: env[key] for key, option in _PLAIN.items() if key in env}
    if env.keys() & _USER_AUTH:
        if missing := [key for key in _USER_AUTH if key not in env]:
            raise ValueError(f"a bearer login also needs {', '.join(missing)}")
        options["bearer"] = _bearer_command(env["COTAL_BEARER_CMD"])
    if names.check_choice(env.get("COTAL_TLS", "off").lower(), "COTAL_TLS", _ON + _OFF) in _ON:
        options["tls"] = True
    if floor := env.get("COTAL_BACKFILL_FLOOR"):
        if not re.fullmatch(r"[0-9]{1,15}", floor):
            raise ValueError("COTAL_BACKFILL_FLOOR must be a whole number")
        options["backfill_floor"] = int(floor)
    return options


def _override(options: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    # None means "not given", except that it turns the environment label off.
    given = {k: v for k, v in overrides.items() if v is not None or k == "environment"}
    if given.keys() & _LOGIN:
        # Another way to log in replaces the whole of the old one.
        dropped = set(_LOGIN)
        if "bearer" in options and "bearer" not in given:
            dropped |= {"sentinel_creds", "owner", "actor"}
        if given.keys() & {"creds", "bearer"}:
            dropped |= {"connection_id", "lifecycle_uid"}
        options = {key: value for key, value in options.items() if key not in dropped}
    return options | given


def _default_name(link: str | None) -> str:
    if link:
        # A container's user often has no name. On Windows, getuser() may fail to import ``pwd``.
        with contextlib.suppress(KeyError, OSError, ImportError):
            return getpass.getuser()
    raise ValueError("set COTAL_NAME, or pass name= to from_env()")


def _add_material(env: dict[str, Any]) -> dict[str, Any]:
    """Read the *launch material*, a file in which Cotal's launcher hands an agent its login.

    The login is added to ``env``, as the variables that the file replaces.
    """
    if clashes := [key for key in ("COTAL_LINK", *_MATERIAL, *_USER_AUTH) if key in env]:
        raise ValueError(f"COTAL_LAUNCH_MATERIAL cannot be combined with {', '.join(clashes)}")
    path = env["COTAL_LAUNCH_MATERIAL"]
    what = f"the launch material {path!r}"
    material = _read_material(path, what)
    login = {variable: material[key] for variable, key in _MATERIAL.items() if material.get(key)}
    if "userAuth" in material:
        user = material["userAuth"]
        if not (isinstance(user, dict) and all(map(user.get, _USER_AUTH.values()))):
            raise CredentialError(f"userAuth in {what} needs {', '.join(_USER_AUTH.values())}")
        login |= {variable: user[key] for variable, key in _USER_AUTH.items()}
        login["COTAL_BEARER_CMD"] = json.dumps(user["bearerCmd"])
    if not login:
        raise CredentialError(f"{what} has none of servers, creds, token and userAuth")
    env.update(login)
    return material


def _read_material(path: str, what: str) -> dict[str, Any]:
    try:
        shared = stat.S_IMODE(os.stat(path).st_mode) & 0o077
        material = json.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise CredentialError(f"cannot read {what}: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise CredentialError(f"{what} is not UTF-8 JSON") from None
    # Windows guards files with access lists, and reports every file's mode as open to all.
    if shared and sys.platform != "win32":
        raise CredentialError(f"{what} is open to other users; chmod 600 it")
    return material if isinstance(material, dict) else {}


def _bearer_command(text: str) -> Callable[[], str]:
    """A function that runs the command. Its arguments may hold a secret, so nothing shows them."""
    try:
        command = json.loads(text)
    except (ValueError, RecursionError):
        command = None
    if not (isinstance(command, list) and command and all(isinstance(a, str) for a in command)):
        raise ValueError(
            "COTAL_BEARER_CMD, or the launch material's bearerCmd, must be a JSON array of "
            "strings: a program and its arguments"
        )

    def run() -> str:
        try:
            # A child that was forked as the command starts would keep its pipes open.
            with delay_forks(BRIEFLY):
                done = subprocess.run(
                    command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMMAND_TIMEOUT
                )
        except subprocess.TimeoutExpired:
            raise CredentialError(f"the bearer command took over {_COMMAND_TIMEOUT} s") from None
        if done.returncode == _RATE_LIMITED and (asked := _RETRY_AFTER.search(done.stdout)):
            seconds = float(asked[1])
            raise CredentialError(
                f"the bearer command is rate limited for {seconds:g} s", retry_after=seconds
            )
        if done.returncode:
            complaint = done.stderr.decode(errors="replace").strip()
            raise CredentialError(f"the bearer command exited with {done.returncode}: {complaint}")
        if len(done.stdout) > _MAX_BEARER:
            raise CredentialError(f"the bearer command printed over {_MAX_BEARER} bytes")
        return done.stdout.decode(errors="replace")

    return run


def _read_agent_file(path: str) -> dict[str, Any]:
    """The endpoint's options, and also ``allowSubscribe`` and ``channel_modes``."""
    try:
        return _pick(_front_matter(Path(path).read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ValueError(f"cannot use the agent file {path!r}: {error}") from None


def _front_matter(text: str) -> dict[str, Any]:
    found = _FRONT_MATTER.match(text)
    if found is None:
        raise ValueError("it must start with front matter between two lines of ---")
    # Pad with newlines, so that a YAML error gives the line's number in the file.
    lines_before = "\n" * text.count("\n", 0, found.start(1))
    # Every scalar stays text, since PyYAML's other loaders read a channel called "on" as True.
    front = yaml.load(lines_before + found[1], yaml.BaseLoader) or {}
    if not isinstance(front, dict):
        raise ValueError("its front matter must be key: value pairs")
    return {key: value for key, value in front.items() if value not in _NOTHING}


def _pick(front: dict[str, Any]) -> dict[str, Any]:
    for old, new in _RENAMED.items():
        if old in front:
            raise ValueError(f"the key {old} is now called {new}")
    picked = {key: front[key] for key in _TEXTS + _LISTS if key in front}
    for key, value in picked.items():
        if key in _TEXTS and not isinstance(value, str):
            raise ValueError(f"{key} must be text")
        if key in _LISTS and not (type(value) is list and all(type(v) is str for v in value)):
            raise ValueError(f"{key} must be a list of names, such as [a, b]")
    if "subscribe" in picked:
        picked["channels"] = picked.pop("subscribe")
    if modes := _channel_modes(picked):
        picked["channel_modes"] = modes
    known = _TEXTS + _LISTS + _UNPUBLISHED
    meta = {key: value for key, value in front.items() if key not in known and type(value) is str}
    return picked | {"meta": meta} if meta else picked


def _channel_modes(picked: dict[str, Any]) -> dict[str, str]:
    """Takes ``quiet`` and ``muted`` out of the picked keys."""
    readable = picked.get("allowSubscribe") or picked.get("channels", [])
    modes: dict[str, str] = {}
    for mode in ("quiet", "muted"):
        for channel in picked.pop(mode, []):
            if not names.is_concrete(names.check_pattern(channel)):
                raise ValueError(f"{mode} takes channels, and {channel!r} is a pattern")
            if not any(names.covers(entry, channel) for entry in readable):
                raise ValueError(
                    f"allowSubscribe, or else subscribe, does not cover {channel!r} in {mode}"
                )
            if modes.setdefault(channel, mode) != mode:
                raise ValueError(f"{channel!r} is both quiet and muted")
    return modes
