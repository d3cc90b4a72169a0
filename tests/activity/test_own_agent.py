"""The program in docs/own-agent.md, with further lines inside its last ``with`` block."""

import sys
import textwrap

import pytest

from tests.test_docs import DOCS, program_of, run

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="pydantic-ai needs Python 3.11")

FURTHER = """
from pydantic_ai.models.function import FunctionModel

async def repeat_prompts(messages, info):
    for message in messages:
        for part in message.parts:
            if part.part_kind == "user-prompt":
                yield f"<{part.content}>"

agent.model = FunctionModel(stream_function=repeat_prompts)
asker = local.endpoint("asker")
chats = [asker.conversation("helper") for _ in range(12)]
turns = [chat.send(f"{n}{letter}") for letter in "ab" for n, chat in enumerate(chats)]
print(*(turn.result(30).text for turn in turns[12:]))
worker = local.connect("worker", role="helper")
worker.on_task(answer)
print(asker.map_role("helper", [{"order": 17}])[0].text)
"""


def test_the_agent_streams_asks_a_peer_and_keeps_a_history_for_each_conversation(tmp_path):
    program = program_of((DOCS / "own-agent.md").read_text()) + textwrap.indent(FURTHER, "    ")
    *tokens, answer, histories, row = run(tmp_path, program).splitlines()
    assert "Order 17 was refunded on Monday." in answer
    streamed = "".join(token.removeprefix("token: ") for token in tokens)
    assert streamed == answer.removeprefix("answer: ")
    assert histories.split() == [f"<{n}a><{n}b>" for n in range(12)]
    assert row == '<{"order": 17}>'
