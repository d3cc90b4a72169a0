"""The store's queues, on both databases."""

from cotal_sync._rules.store_queue import QueuedMessage, QueueRequest
from cotal_sync._store.queue import exchange
from tests.store.support import open_store


def claim(store, queue, **wanted):
    return [row.seq for row in exchange(store, QueueRequest(queue, **wanted)).claimed]


def test_new_messages_and_retries_are_claimed_once_each_when_due(store_location):
    store = open_store(store_location)
    rows = [(1, 0, 0), (2, 1, 0), (3, 0, 0), (4, 1, 600), (5, 0, 600), (1, 0, 0)]
    put = [(QueuedMessage(seq, seq, b"{}", failures=failures), due) for seq, failures, due in rows]
    assert exchange(store, QueueRequest("inbox", put)).more
    assert claim(store, "another", room=9, room_for_retries=9) == []
    assert claim(store, "inbox", room=1) == [1]
    assert claim(store, "inbox", room=9, room_for_retries=9) == [2, 3]
    state = exchange(store, QueueRequest("inbox", room=9, room_for_retries=9))
    assert (state.claimed, state.more, state.next_retry > 0) == ((), False, True)


def test_a_private_inboxs_queue_goes_once_it_is_30_days_old(store_location):
    store = open_store(store_location)
    rows = [("dm_in_use", 0), ("dm_in_use", 31), ("dm_ended", 31), ("inbox", 31), ("dm_new", 0)]
    for seq, (queue, days_ago) in enumerate(rows):
        exchange(store, QueueRequest(queue, [(QueuedMessage(seq, seq, b"{}"), -days_ago * 86400)]))
    left = [claim(store, queue, room=9) for queue in ("dm_in_use", "dm_ended", "inbox", "dm_new")]
    assert left == [[0, 1], [], [3], [4]]
