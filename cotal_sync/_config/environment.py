"""Reads an endpoint's options from the ``COTAL_*`` variables that Cotal's launcher sets."""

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

from cotal_sync._arguments import check_flag
from cotal_sync._config.agent_file import read_agent_file
from cotal_sync._config.sources import is_creds_text
from cotal_sync._runtime.fork_gate import BRIEFLY, delay_forks
from cotal_sync._wire import links, names
from cotal_sync.errors import CredentialError, UsageError

_BEARER_VARIABLES = ("COTAL_OWNER", "COTAL_ACTOR", "COTAL_SENTINEL_CREDS", "COTAL_BEARER_CMD")
_REPLACED_BY_MATERIAL = ("COTAL_LINK", "COTAL_SERVERS", "COTAL_CREDS", "COTAL_TOKEN")
#: The variables whose text is the value of an option.
_PLAIN = {
    "COTAL_SPACE": "space",
    "COTAL_NAME": "name",
    "COTAL_DISPLAY_NAME": "name",
    "COTAL_ROLE": "role",
    "COTAL_KIND": "kind",
    "COTAL_ID": "connection_id",
    "COTAL_LIFECYCLE_UID": "lifecycle_uid",
}
#: The variables that describe an agent, rather than its mesh.
_AGENTS_OWN = (
    *(key for key in _PLAIN if key != "COTAL_SPACE"),
    *("COTAL_AGENT_FILE", "COTAL_BACKFILL_FLOOR", "COTAL_SUBSCRIBE", "COTAL_ALLOW_SUBSCRIBE"),
)
_LOGIN = ("creds", "bearer", "token", "user", "password")
_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")
_COMMAND_TIMEOUT = 30
_MAX_BEARER = 64 * 1024
_RATE_LIMITED = 2
_RETRY_AFTER = re.compile(rb"^retry-after ([0-9]{1,9}(?:\.[0-9]+)?)\s*$", re.MULTILINE)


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
    if not check_flag(as_agent, "as_agent") and _is_agents_shell(env):
        _check_own_login(overrides)
        env = {key: value for key, value in env.items() if key not in _AGENTS_OWN}
        environ = env
    options = read_agent_file(env["COTAL_AGENT_FILE"]) if "COTAL_AGENT_FILE" in env else {}
    readable = options.pop("allowSubscribe", [])
    if "subscribe" in options:
        options["channels"] = options.pop("subscribe")
    options |= {option: env[key] for key, option in _PLAIN.items() if key in env}
    if "COTAL_SUBSCRIBE" in environ:
        options["channels"] = links.split_list(environ["COTAL_SUBSCRIBE"])
    has_material = "COTAL_LAUNCH_MATERIAL" in env
    options |= _login_in_material(env) if has_material else _login_in_variables(env)
    options |= _tls_and_backfill(env)
    if "COTAL_ALLOW_SUBSCRIBE" in environ:
        readable = links.split_list(environ["COTAL_ALLOW_SUBSCRIBE"])
    _check_readable(options.get("channels", []), readable or [">"])
    link = env.get("COTAL_LINK")
    options = _override(options, overrides)
    if link is None and "servers" in options and not options.keys() & {"creds", "bearer"}:
        options.setdefault("space", "demo")
    if "name" not in options:
        options["name"] = default_name or _default_name(link)
    return link, options


def _is_agents_shell(env: Mapping[str, str]) -> bool:
    """Whether the variables belong to an agent, whose connector is reading its inbox."""
    if "COTAL_CONTROL_SOCKET" in env:
        return True
    path = env.get("COTAL_LAUNCH_MATERIAL")
    try:
        return path is not None and "controlKey" in _read_material(path)
    except CredentialError:
        return False  # The error is raised later, when the login is read from the file.


def _check_own_login(overrides: Mapping[str, Any]) -> None:
    if overrides.get("creds") is None and overrides.get("bearer") is None:
        raise UsageError(
            "the COTAL_* variables are those of the agent whose shell this is, so using them would "
            "take that agent's DMs and overwrite its roster row. Give this program an identity of "
            "its own, with a join link or with name= and creds=, or pass as_agent=True if it is "
            "meant to act as the agent"
        )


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


def _tls_and_backfill(env: Mapping[str, str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if names.check_choice(env.get("COTAL_TLS", "off").lower(), "COTAL_TLS", _ON + _OFF) in _ON:
        options["tls"] = True
    if floor := env.get("COTAL_BACKFILL_FLOOR"):
        if not re.fullmatch(r"[0-9]{1,15}", floor):
            raise ValueError("COTAL_BACKFILL_FLOOR must be a whole number")
        options["backfill_floor"] = int(floor)
    return options


def _check_readable(channels: list[str], readable: list[str]) -> None:
    for channel in channels:
        if not any(names.covers(entry, channel) for entry in readable):
            raise ValueError(
                f"COTAL_ALLOW_SUBSCRIBE, or else the agent file's allowSubscribe, does not cover "
                f"{names.quoted(channel)}"
            )


def _login_in_variables(env: Mapping[str, str]) -> dict[str, Any]:
    options = _login(env.get("COTAL_SERVERS"), env.get("COTAL_CREDS"), env.get("COTAL_TOKEN"))
    missing = [key for key in _BEARER_VARIABLES if key not in env]
    if len(missing) == len(_BEARER_VARIABLES):
        return options
    if missing:
        raise ValueError(f"a bearer login also needs {', '.join(missing)}")
    try:
        command = json.loads(env["COTAL_BEARER_CMD"])
    except (ValueError, RecursionError):
        command = None
    owner, actor, sentinel = (env[key] for key in _BEARER_VARIABLES[:3])
    return options | _bearer_login(owner, actor, sentinel, command, "COTAL_BEARER_CMD")


def _login(servers: Any, creds: Any, token: Any) -> dict[str, Any]:
    if creds and not is_creds_text(creds):
        creds = Path(names.check_text(creds, "the creds path"))
    options = {"servers": servers, "creds": creds, "token": token}
    return {key: value for key, value in options.items() if value}


def _bearer_login(owner: Any, actor: Any, sentinel: Any, command: Any, what: str) -> dict[str, Any]:
    if not (isinstance(command, list) and command and all(isinstance(a, str) for a in command)):
        raise ValueError(f"{what} must be a JSON array of strings: a program and its arguments")
    sentinel = Path(names.check_text(sentinel, "the sentinel creds path"))
    return {
        "owner": owner,
        "actor": actor,
        "sentinel_creds": sentinel,
        "bearer": _bearer_command(command),
    }


def _login_in_material(env: Mapping[str, str]) -> dict[str, Any]:
    """The *launch material* is a file in which Cotal's launcher hands an agent its login."""
    if clashes := [key for key in _REPLACED_BY_MATERIAL + _BEARER_VARIABLES if key in env]:
        raise ValueError(f"COTAL_LAUNCH_MATERIAL cannot be combined with {', '.join(clashes)}")
    path = env["COTAL_LAUNCH_MATERIAL"]
    what = f"the launch material {path!r}"
    material = _read_material(path)
    options = _login(*map(material.get, ("servers", "creds", "token")))
    if "userAuth" in material:
        keys = ("owner", "actor", "sentinelCredsPath", "bearerCmd")
        user = material["userAuth"]
        if not (isinstance(user, dict) and all(user.get(key) for key in keys)):
            raise CredentialError(f"userAuth in {what} needs {', '.join(keys)}")
        options |= _bearer_login(
            user["owner"], user["actor"], user["sentinelCredsPath"], user["bearerCmd"], "bearerCmd"
        )
    if not options:
        raise CredentialError(f"{what} has none of servers, creds, token and userAuth")
    return options


def _read_material(path: str) -> dict[str, Any]:
    what = f"the launch material {path!r}"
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


def _bearer_command(command: list[str]) -> Callable[[], str]:
    def run() -> str:
        # The arguments may hold a secret, so no message repeats them.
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
