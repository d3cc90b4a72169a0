"""The commands that look at peers: ``roster``, ``agents`` and ``watch``."""

from __future__ import annotations

import contextlib
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from itertools import groupby

import attrs

from cotal_sync._notebook.markup import age, describe_call
from cotal_sync._wire.activity import ActivityEvent
from cotal_sync._wire.presence import Presence
from cotal_sync._wire.services.values import AgentInfo
from cotal_sync.cli import output, target
from cotal_sync.values import Roster, presence_ages


def roster(args: Namespace) -> None:
    """List who is on a mesh."""
    with target.onlooker(args) as endpoint:
        roster = endpoint.roster()
    value = {"space": endpoint.space, "view": roster.view.state, "peers": roster.records()}
    output.report(args, value, roster_table(roster) or f"nobody is in the space {endpoint.space!r}")
    if not roster.view.fresh:
        output.complain(f"the roster is {roster.view.state}, so this is only the last known state")


def roster_table(roster: Roster) -> str:
    return output.table(("NAME", "ROLE", "STATUS", "FOR", "ACTIVITY", "ID"), map(_peer_row, roster))


def _peer_row(peer: Presence) -> tuple[str | None, ...]:
    status = peer.status + (f" ({peer.condition.code})" if peer.condition else "")
    since = age(presence_ages(peer).status_since)
    return peer.card.name, peer.card.role, status, since, peer.activity, peer.card.id


def agents(args: Namespace) -> None:
    """List the agents that the manager runs."""
    with target.reader(args) as endpoint:
        agents = endpoint.list_agents(instance=args.instance)
    pairs = zip(agents.records(), agents, strict=True)
    listed = [record | {"fields": agent.fields} for record, agent in pairs]
    heads = ("NAME", "ROLE", "HARNESS", "STATUS", "PRESENCE", "UP", "ID")
    table = output.table(heads, map(_agent_row, agents))
    absence = f"the manager runs no agent in the space {endpoint.space!r}"
    output.report(args, {"space": endpoint.space, "agents": listed}, table or absence)


def _agent_row(agent: AgentInfo) -> tuple[str | None, ...]:
    uptime = age(agent.uptime)
    return agent.name, agent.role, agent.harness, agent.status, agent.presence, uptime, agent.id


def watch(args: Namespace) -> None:
    """Print an agent's text and tool calls as it works, until Ctrl-C or until it leaves."""
    (agent,) = target.take_words(args, 1, 1)
    with (
        target.onlooker(args) as endpoint,
        endpoint.activity(agent, replay=args.replay) as activity,
        contextlib.suppress(KeyboardInterrupt),
    ):
        output.show("Watching. Ctrl-C stops it.", sys.stderr)
        events = _until_the_end(activity, once=args.once)
        for (kind, _), group in groupby(events, lambda event: (event.type, event.message_id)):
            if kind in ("text", "reasoning", "prompt") and not args.json:
                _show_words(kind, group)
            else:
                for event in group:
                    output.report(args, attrs.asdict(event), output.one_line(_describe(event)))


def _until_the_end(events: Iterable[ActivityEvent], *, once: bool) -> Iterator[ActivityEvent]:
    for event in events:
        yield event
        if once and event.type == "run_end":
            return
    output.show("The agent has left the mesh.", sys.stderr)


def _show_words(kind: str, pieces: Iterable[ActivityEvent]) -> None:
    """Print one message as it comes. The words are indented, so they cannot pose as an event."""
    sys.stdout.write("    " if kind == "text" else f"{kind}: ")
    try:
        for piece in pieces:
            output.show(output.indented(piece.text or ""), end="")
    finally:
        output.show()


def _describe(event: ActivityEvent) -> str:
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
    return ""
