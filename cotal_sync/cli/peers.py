"""The commands that look at peers: ``roster``, ``agents`` and ``watch``."""

from __future__ import annotations

import argparse
import contextlib
import sys

import attrs

from cotal_sync._notebook.markup import age, describe_call
from cotal_sync._wire.activity import ActivityEvent
from cotal_sync._wire.presence import Presence
from cotal_sync._wire.services.values import AgentInfo
from cotal_sync.cli import output
from cotal_sync.cli.target import Target, split_words
from cotal_sync.values import Roster, presence_ages


def roster(args: argparse.Namespace) -> None:
    """List who is on a mesh."""
    with Target(args.link, args, only_looks=True).onlooker() as endpoint:
        roster = endpoint.roster()
    if args.json:
        view = roster.view.state
        output.show_json({"space": endpoint.space, "view": view, "peers": roster.records()})
    elif roster:
        show_roster(roster)
    else:
        output.show(f"nobody is in the space {endpoint.space!r}")
    if not roster.view.fresh:
        output.complain(f"the roster is {roster.view.state}, so this is only the last known state")


def show_roster(roster: Roster, indent: str = "") -> None:
    heads = ("NAME", "ROLE", "STATUS", "FOR", "ACTIVITY", "ID")
    output.show_table(heads, map(_peer_row, roster), indent)


def _peer_row(peer: Presence) -> tuple[str | None, ...]:
    status = peer.status + (f" ({peer.condition.code})" if peer.condition else "")
    since = age(presence_ages(peer).status_since)
    return peer.card.name, peer.card.role, status, since, peer.activity, peer.card.id


def agents(args: argparse.Namespace) -> None:
    """List the agents that the manager runs."""
    with Target(args.link, args, only_looks=True).reader() as endpoint:
        agents = endpoint.list_agents(instance=args.instance)
    if args.json:
        rows = zip(agents.records(), agents, strict=True)
        listed = [record | {"fields": agent.fields} for record, agent in rows]
        output.show_json({"space": endpoint.space, "agents": listed})
    elif agents:
        heads = ("NAME", "ROLE", "HARNESS", "STATUS", "PRESENCE", "UP", "ID")
        output.show_table(heads, map(_agent_row, agents))
    else:
        output.show(f"the manager runs no agent in the space {endpoint.space!r}")


def _agent_row(agent: AgentInfo) -> tuple[str | None, ...]:
    uptime = age(agent.uptime)
    return agent.name, agent.role, agent.harness, agent.status, agent.presence, uptime, agent.id


def watch(args: argparse.Namespace) -> None:
    """Print an agent's text and tool calls as it works, until Ctrl-C or until it leaves."""
    link, (agent,) = split_words(args, 1, 1)
    printer = _Printer()
    with (
        Target(link, args, only_looks=True).onlooker() as endpoint,
        endpoint.activity(agent, replay=args.replay) as events,
        contextlib.suppress(KeyboardInterrupt),
    ):
        output.show("Watching. Ctrl-C stops it.", sys.stderr)
        for event in events:
            if args.json:
                output.show_json(attrs.asdict(event))
            else:
                printer.show(event)
            if args.once and event.type == "run_end":
                break
        else:
            output.show("The agent has left the mesh.", sys.stderr)
    printer.end_line()


class _Printer:
    """The printer of events. The agent's words are indented, so they cannot pose as an event."""

    def __init__(self) -> None:
        #: The type and id of the message whose last line is unfinished.
        self._writing: tuple[str, str | None] | None = None

    def show(self, event: ActivityEvent) -> None:
        if event.type in ("text", "reasoning", "prompt"):
            if self._writing != (event.type, event.message_id):
                self.end_line()
                self._writing = event.type, event.message_id
                sys.stdout.write("    " if event.type == "text" else f"{event.type}: ")
            output.show(output.indented(event.text or ""), end="")
            return
        self.end_line()
        if line := _describe_event(event):
            output.show(output.one_line(line))

    def end_line(self) -> None:
        if self._writing:
            self._writing = None
            output.show()


def _describe_event(event: ActivityEvent) -> str | None:
    match event.type:
        case "run_start":
            return "run started"
        case "run_end":
            return f"run {event.outcome}"
        case "tool_start" if event.call:
            return f"tool {describe_call(event.call)}"
        case "tool_end" if event.call and event.call.is_error:
            return f"tool {event.tool} failed"
        case "gap" | "unreadable":
            return f"{event.type}: {event.text}"
    return None
