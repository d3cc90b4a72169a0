"""The order of live posts that come on two connections while history is being read."""

import pytest

from cotal_sync._engine.channels.held_posts import HeldPosts
from tests.support.wire import envelope

OLD, NEW = 0, 1
POSTS = [envelope(str(number), channel="general") for number in range(6)]


@pytest.mark.parametrize(
    "arrivals",
    [
        [(NEW, 3), (NEW, 4), (NEW, 5), (OLD, 0), (OLD, 1), (OLD, 2)],
        [(NEW, 3), (NEW, 4), (OLD, 0), (OLD, 1), (OLD, 2), (OLD, 3), (OLD, 4), (OLD, 5)],
        [(OLD, 0), (NEW, 2), (OLD, 1), (NEW, 3), (OLD, 2), (NEW, 4), (NEW, 5)],
    ],
)
def test_a_connection_that_was_held_up_brings_no_post_out_of_order(arrivals):
    held = HeldPosts()
    for connection, number in arrivals:
        held.add(POSTS[number], 1, connection)
    assert [held.envelope(key) for key in held.all_keys()] == POSTS
    assert list(held.before(POSTS[0], held.by_source())) == []
    assert [held.envelope(key) for key in held.before(POSTS[4], held.by_source())] == POSTS[:4]
