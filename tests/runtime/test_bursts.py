import asyncio

from cotal_sync._runtime.bursts import burst_of
from tests.support.scripted import on_a_loop


@on_a_loop
async def test_deferred_calls_end_a_burst_newest_first_even_if_one_fails_or_defers_another(caplog):
    burst, ran = burst_of(), []
    with burst:
        burst.defer(lambda: ran.append("oldest"))
        burst.defer(lambda: 1 / 0)
        burst.defer(lambda: burst.defer(lambda: ran.append("added")))
        assert ran == []
    assert ran == ["added", "oldest"]
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]
    caplog.clear()


@on_a_loop
async def test_outside_a_burst_a_call_is_made_soon():
    ran = []
    for number in range(2):
        burst_of().defer(lambda: ran.append("call"))
        assert len(ran) == number
        await asyncio.sleep(0)
    assert ran == ["call", "call"]
