"""The ``demo`` command."""

from __future__ import annotations

import argparse
import time
from collections import Counter

from cotal_sync.cli import output, peers
from cotal_sync.delivery import Delivery
from cotal_sync.endpoint import CotalEndpoint
from cotal_sync.testing import AgentTurn, LocalMesh

_WORKERS = ("worker-1", "worker-2")
_NUMBERS = (91, 360, 1001, 2027, 4096, 9999)
_WORK_SECONDS = 0.1
_THINKING_SECONDS = 0.4
_TIMEOUT = 30.0
_CONVERSATION_ID = "ticket-17"


def demo(args: argparse.Namespace) -> None:
    """Start a local mesh, and watch a few threaded peers use it."""
    with LocalMesh("demo") as mesh:
        alice = mesh.connect("alice", channels=["general"], timeout=_TIMEOUT)
        output.show(f"nats-server {alice.health()['server_version']} is up at {mesh.link}")
        bob = mesh.connect("bob", channels=["general"], timeout=_TIMEOUT)
        bob.on_dm(_count_words)
        bob.set_status("waiting", "counting words on request")
        for name in _WORKERS:
            mesh.connect(name, role="factorizer", timeout=_TIMEOUT).on_task(_factorize)
        mesh.agent("stand-in", _play_agent, timeout=_TIMEOUT)
        _show_roster(alice)
        _show_post(alice, bob)
        _show_ask(alice)
        _show_tasks(alice)
        _show_conversation(alice)
    output.show("\nThe mesh has stopped. `cotal-sync up` starts one for your own peers.")


def _count_words(question: Delivery) -> None:
    question.reply(f"{len(question.text.split())} words")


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
    time.sleep(_WORK_SECONDS)  # While one worker is busy, the next task goes to the other.
    task.reply(" x ".join(factors))


def _play_agent(turn: AgentTurn) -> str:
    """A script in the place of a model. Like one, it says several things before it answers."""
    words = turn.text.rstrip("?").split()
    for remark in ("On it.", f"Comparing {len(words)} words."):
        turn.say(remark)
        time.sleep(_THINKING_SECONDS)
    return f"The longest is {max(words, key=len)!r}."


def _show_roster(alice: CotalEndpoint) -> None:
    for name in ("bob", "stand-in", *_WORKERS):
        alice.wait_for_peer(name)
    output.show("\nThe roster, as alice sees it")
    peers.show_roster(alice.roster(), indent="  ")


def _show_post(alice: CotalEndpoint, bob: CotalEndpoint) -> None:
    output.show("\nA channel post")
    receipt = alice.multicast("general", "Good morning, everyone")
    output.show(f"  alice posted on #{receipt.message.channel}; the broker stored it")
    with bob.receive(_TIMEOUT) as post:
        output.show(f"  bob received from {post.sender.name}: {post.text}")


def _show_ask(alice: CotalEndpoint) -> None:
    question = "How many words are in this question?"
    output.show(f"\nAn ask\n  alice asked bob: {question}")
    began = time.monotonic()
    answer = alice.ask("bob", question)
    took = (time.monotonic() - began) * 1000
    output.show(f"  {answer.sender.name} answered in {took:.1f} ms: {answer.text}")


def _show_tasks(alice: CotalEndpoint) -> None:
    output.show(f"\n{len(_NUMBERS)} tasks for the role factorizer")
    asked = [alice.futures.ask_role("factorizer", str(number)) for number in _NUMBERS]
    shares: Counter[str] = Counter()
    for number, future in zip(_NUMBERS, asked, strict=True):
        answer = future.result()
        shares[answer.sender.name] += 1
        output.show(f"  {answer.sender.name}: {number} = {answer.text}")
    output.show("  " + ", ".join(f"{name} took {count}" for name, count in sorted(shares.items())))


def _show_conversation(alice: CotalEndpoint) -> None:
    output.show("\nA conversation with a scripted stand-in for an LLM agent")
    chat = alice.conversation("stand-in", id=_CONVERSATION_ID)
    for question in ("Which word in this question is the longest?", "And in this shorter one?"):
        output.show(f"  alice asked: {question}")
        began = time.monotonic()
        for reply in chat.send(question).stream(_TIMEOUT):
            output.show(f"    {time.monotonic() - began:.1f} s  {reply.sender.name}: {reply.text}")
    turns = alice.conversation("stand-in", id=_CONVERSATION_ID).turns
    replies = sum(len(turn.replies()) for turn in turns)
    output.show(f"  The store has {len(turns)} turns and {replies} replies for {_CONVERSATION_ID}")
