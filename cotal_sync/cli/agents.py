"""List the agents that the manager runs."""

from __future__ import annotations

import argparse

from cotal_sync._notebook.markup import age
from cotal_sync._wire.services.values import AgentInfo
from cotal_sync.cli import output, target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    target.add_link(parser)
    parser.add_argument("--instance", metavar="ID", help="the manager to ask, if there are several")
    target.add_options(parser)


def run(args: argparse.Namespace) -> int:
    mesh = target.Target(args.link, args, only_looks=True)
    with mesh.caller(**target.READ_ONLY) as endpoint:
        agents = endpoint.list_agents(instance=args.instance)
    if args.json:
        rows = zip(agents.records(), agents, strict=True)
        listed = [record | {"fields": agent.fields} for record, agent in rows]
        output.show_json({"space": endpoint.space, "agents": listed})
    elif agents:
        heads = ("NAME", "ROLE", "HARNESS", "STATUS", "PRESENCE", "UP", "ID")
        output.show_table(heads, map(_describe, agents))
    else:
        output.show(f"the manager runs no agent in the space {endpoint.space!r}")
    return 0


def _describe(agent: AgentInfo) -> tuple[str | None, ...]:
    uptime = age(agent.uptime)
    return agent.name, agent.role, agent.harness, agent.status, agent.presence, uptime, agent.id
