"""Which count of an earlier call a short wait may rely on."""

import asyncio
import math
from time import monotonic
from unittest import mock

import pytest

from cotal_sync._engine.receiving import replies


def inbox_info(delivered, unacknowledged):
    return {
        "created": "once",
        "num_pending": 0,
        "num_ack_pending": unacknowledged,
        "ack_floor": {"stream_seq": 8},
        "delivered": {"stream_seq": delivered, "consumer_seq": delivered},
    }


@pytest.mark.parametrize(("idle_before_asking", "expected"), [(True, 10), (False, None)])
def test_a_count_stands_only_if_it_was_asked_for_after_the_agent_went_idle(
    monkeypatch, idle_before_asking, expected
):
    monkeypatch.setattr(replies, "_RECORDING_TIME", 0)
    agents = mock.Mock()
    inbox = mock.Mock(await_store=mock.AsyncMock(), held_elsewhere={})
    inbox.known_not_replies.return_value = {9}
    reader = replies.ReplyReader(mock.Mock(), inbox, agents)

    async def count_then_see_idle(_):
        # The broker's answer and the agent's row can come in one read of the socket.
        agents.changed_at.return_value = -math.inf if idle_before_asking else monotonic()
        return inbox_info(10, 1)

    async def read_twice():
        inbox.consumer.check = count_then_see_idle
        assert await reader.read_inbox(mock.Mock(), "agent", 0, math.inf) == 10
        # A sibling has DM 11, and has not stored it yet.
        inbox.consumer.check = mock.AsyncMock(return_value=inbox_info(11, 2))
        return await reader.read_inbox(mock.Mock(), "agent", 0, math.inf)

    assert asyncio.run(read_twice()) == expected
