"""The ``up`` command."""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
import time
from collections.abc import Iterator

from cotal_sync._arguments import check_count
from cotal_sync._wire import names
from cotal_sync.cli import output
from cotal_sync.errors import BrokerUnreachableError
from cotal_sync.testing import LocalMesh
from cotal_sync.testing._broker import find_server, server_version


def up(args: argparse.Namespace) -> None:
    """Run a local mesh until Ctrl-C, and print its link."""
    if args.role and not args.auth:
        raise ValueError("--role needs --auth; on an open mesh, any endpoint may take any role")
    if args.port is not None:
        check_count(args.port, "--port", most=65535)
    roles = list(dict.fromkeys(map(names.check_role, args.role)))
    agents = _read_agents(args.agent)
    with _until_interrupted(), _start(args) as mesh:
        creds = _mint(mesh, roles) if args.auth else {}
        if not args.auth:
            # An open mesh is set up by its first endpoint, and until then looks like a typo.
            mesh.connect("set-up", register_presence=False, consume=False).stop()
        ids = {name: mesh.agent(name, role=role, events=True).id for name, role in agents.items()}
        if args.json:
            output.show_json({"link": mesh.link, "url": mesh.url, "creds": creds, "agents": ids})
        else:
            output.show(mesh.link)
            for holder, path in creds.items():
                output.show(f"creds for {holder}: {path}", sys.stderr)
            for name, role in agents.items():
                holding = f", with the role {role}" if role else ""
                output.show(f"a scripted stand-in agent is online as {name}{holding}", sys.stderr)
            output.show("The mesh is up. Ctrl-C stops it and deletes its messages.", sys.stderr)
        while mesh.pid:
            time.sleep(0.2)
        raise BrokerUnreachableError(f"the broker has ended; its log ends: {mesh.log()[-300:]}")


def _read_agents(given: list[str]) -> dict[str, str | None]:
    """The role of each stand-in agent, by its name."""
    agents: dict[str, str | None] = {}
    for name, has_role, role in (each.partition(":") for each in given):
        if names.fold(names.check_name(name)) in map(names.fold, agents):
            raise ValueError(f"two agents are called {name!r}; give each --agent its own NAME")
        agents[name] = names.check_role(role) if has_role else None
    return agents


def _start(args: argparse.Namespace) -> LocalMesh:
    server = find_server()
    config = {}
    # Every endpoint has consumers, and 2.15 brought a cap on them. Older brokers refuse the key.
    if server_version(server) >= (2, 15):
        config["jetstream"] = {"limits": {"default_max_consumers": -1}}
    return LocalMesh(args.space, auth=args.auth, port=args.port, config=config, server=server)


def _mint(mesh: LocalMesh, roles: list[str]) -> dict[str, str]:
    minted = {"agent": mesh.mint(read=[">"], post=[">"]), "observer": mesh.mint("observer")}
    for role in roles:
        minted[f"role {role}"] = mesh.mint(role=role, read=[">"], post=[">"])
    paths = {}
    for holder, creds in minted.items():
        path = creds.path.with_name(f"{holder.replace(' ', '-')}.creds")
        paths[holder] = str(creds.path.rename(path))
    return paths


@contextlib.contextmanager
def _until_interrupted() -> Iterator[None]:
    """Ctrl-C and SIGTERM are how this command is meant to end."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, before)
