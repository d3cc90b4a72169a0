"""The commands that start a mesh on this machine: ``up`` and ``demo``."""

from __future__ import annotations

import signal
import sys
import textwrap
import time
from argparse import Namespace
from collections import Counter

from cotal_sync._arguments import check_count
from cotal_sync._wire import names
from cotal_sync.cli import output, peers
from cotal_sync.delivery import Delivery
from cotal_sync.endpoint import CotalEndpoint
from cotal_sync.errors import BrokerUnreachableError
from cotal_sync.testing import AgentTurn, LocalMesh
from cotal_sync.testing._broker import find_server, server_version

_DEMO_TIMEOUT = 30.0


def up(args: Namespace) -> None:
    """Run a local mesh until Ctrl-C, and print its link."""
    if args.role and not args.auth:
        raise ValueError("--role needs --auth; on an open mesh, any endpoint may take any role")
    if args.port is not None:
        check_count(args.port, "--port", most=65535)
    roles = list(dict.fromkeys(map(names.check_role, args.role)))
    agents: dict[str, str | None] = {}
    for name, has_role, role in (each.partition(":") for each in args.agent):
        if names.fold(names.check_name(name)) in map(names.fold, agents):
            raise ValueError(f"two agents are called {name!r}; give each --agent its own NAME")
        agents[name] = names.check_role(role) if has_role else None
    # Ctrl-C and SIGTERM are how this command is meant to end.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _serve(args, roles, agents)
    except KeyboardInterrupt:
        pass
    finally:
        signal.signal(signal.SIGTERM, before)


def _serve(args: Namespace, roles: list[str], agents: dict[str, str | None]) -> None:
    """``agents`` has the role of each stand-in agent, by its name."""
    server = find_server()
    config = {}
    # Every endpoint has consumers, and 2.15 brought a cap on them. Older brokers refuse the key.
    if server_version(server) >= (2, 15):
        config["jetstream"] = {"limits": {"default_max_consumers": -1}}
    mesh = LocalMesh(args.space, auth=args.auth, port=args.port, config=config, server=server)
    with mesh:
        creds = _mint(mesh, roles) if args.auth else {}
        if not args.auth:
            # Create the space's streams now, or commands such as `doctor` would not find the space.
            mesh.connect("set-up", register_presence=False, consume=False).stop()
        ids = {name: mesh.agent(name, role=role, events=True).id for name, role in agents.items()}
        value = {"link": mesh.link, "url": mesh.url, "creds": creds, "agents": ids}
        output.report(args, value, mesh.link)
        if not args.json:
            for holder, path in creds.items():
                output.show(f"creds for {holder}: {path}", sys.stderr)
            for name, role in agents.items():
                holding = f", with the role {role}" if role else ""
                output.show(f"a scripted stand-in agent is online as {name}{holding}", sys.stderr)
            output.show("The mesh is up. Ctrl-C stops it and deletes its messages.", sys.stderr)
        while mesh.pid:
            time.sleep(0.2)
        raise BrokerUnreachableError(f"the broker has ended; its log ends: {mesh.log()[-300:]}")


def _mint(mesh: LocalMesh, roles: list[str]) -> dict[str, str]:
    minted = {"agent": mesh.mint(read=[">"], post=[">"]), "observer": mesh.mint("observer")}
    for role in roles:
        minted[f"role {role}"] = mesh.mint(role=role, read=[">"], post=[">"])
    paths = {}
    for holder, creds in minted.items():
        path = creds.path.with_name(f"{holder.replace(' ', '-')}.creds")
        paths[holder] = str(creds.path.rename(path))
    return paths


def demo(args: Namespace) -> None:
    """Start a local mesh, and watch a few threaded peers use it."""
    with LocalMesh("demo") as mesh:
        alice = mesh.connect("alice", channels=["general"], timeout=_DEMO_TIMEOUT)
        output.show(f"nats-server {alice.health()['server_version']} is up at {mesh.link}")
        bob = mesh.connect("bob", channels=["general"], timeout=_DEMO_TIMEOUT)
        bob.on_dm(lambda question: question.reply(f"{len(question.text.split())} words"))
        bob.set_status("waiting", "counting words on request")
        for name in ("worker-1", "worker-2"):
            mesh.connect(name, role="factorizer", timeout=_DEMO_TIMEOUT).on_task(_factorize)
        mesh.agent("stand-in", _play_agent, timeout=_DEMO_TIMEOUT)

        for name in ("bob", "stand-in", "worker-1", "worker-2"):
            alice.wait_for_peer(name)
        output.show("\nThe roster, as alice sees it")
        output.show(textwrap.indent(peers.roster_table(alice.roster()), "  "))

        output.show("\nA channel post")
        receipt = alice.multicast("general", "Good morning, everyone")
        output.show(f"  alice posted on #{receipt.message.channel}; the broker stored it")
        with bob.receive(_DEMO_TIMEOUT) as post:
            output.show(f"  bob received from {post.sender.name}: {post.text}")

        question = "How many words are in this question?"
        output.show(f"\nAn ask\n  alice asked bob: {question}")
        began = time.monotonic()
        answer = alice.ask("bob", question)
        took = (time.monotonic() - began) * 1000
        output.show(f"  {answer.sender.name} answered in {took:.1f} ms: {answer.text}")

        _show_tasks(alice)
        _show_conversation(alice)
    output.show("\nThe mesh has stopped. `cotal-sync up` starts one for your own peers.")


def _factorize(task: Delivery) -> None:
    number = int(task.text)
    factors = []
    divisor = 2
    while number > 1:
        if number % divisor:
            divisor += 1
        else:
            number //= divisor
            factors.append(str(divisor))
    time.sleep(0.1)  # While one worker is busy, the next task goes to the other.
    task.reply(" x ".join(factors))


def _play_agent(turn: AgentTurn) -> str:
    """The stand-in agent's script. Like a model, it says several things before it answers."""
    words = turn.text.rstrip("?").split()
    for remark in ("On it.", f"Comparing {len(words)} words."):
        turn.say(remark)
        time.sleep(0.4)
    return f"The longest is {max(words, key=len)!r}."


def _show_tasks(alice: CotalEndpoint) -> None:
    numbers = (91, 360, 1001, 2027, 4096, 9999)
    output.show(f"\n{len(numbers)} tasks for the role factorizer")
    asked = [alice.futures.ask_role("factorizer", str(number)) for number in numbers]
    shares: Counter[str] = Counter()
    for number, future in zip(numbers, asked, strict=True):
        answer = future.result()
        shares[answer.sender.name] += 1
        output.show(f"  {answer.sender.name}: {number} = {answer.text}")
    output.show("  " + ", ".join(f"{name} took {count}" for name, count in sorted(shares.items())))


def _show_conversation(alice: CotalEndpoint) -> None:
    output.show("\nA conversation with a scripted stand-in for an LLM agent")
    chat = alice.conversation("stand-in", id="ticket-17")
    for question in ("Which word in this question is the longest?", "And in this shorter one?"):
        output.show(f"  alice asked: {question}")
        began = time.monotonic()
        for reply in chat.send(question).stream(_DEMO_TIMEOUT):
            output.show(f"    {time.monotonic() - began:.1f} s  {reply.sender.name}: {reply.text}")
    turns = alice.conversation("stand-in", id=chat.id).turns
    replies = sum(len(turn.replies()) for turn in turns)
    output.show(f"  The store has {len(turns)} turns and {replies} replies for {chat.id}")
