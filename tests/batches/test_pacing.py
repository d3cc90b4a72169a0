"""A batch's window and timeouts, against simulated workers on a simulated clock."""

import heapq
import math
import random
import statistics
from collections import deque
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotal_sync._batches.pacing import BatchWindow, TaskTimeouts

ROUND_TRIP = 0.001


class Outcome(NamedTuple):
    seconds: float
    sizes: list
    timed_out: set


def simulate(durations, threads, workers, timeout=math.inf):
    """``workers`` are in the roster, and have ``threads`` between them."""
    window = BatchWindow(workers)
    timeouts = TaskTimeouts(timeout, workers)
    unsent = deque(enumerate(durations))
    free_at = [0.0] * threads
    answers = []
    unanswered = set()
    outcome = Outcome(0, [], set())
    now = 0.0
    while unsent or unanswered:
        while unsent and len(unanswered) < window.size:
            number, seconds = unsent.popleft()
            ends = max(now, heapq.heappop(free_at)) + seconds + ROUND_TRIP
            heapq.heappush(free_at, ends)
            heapq.heappush(answers, (ends, number, now))
            timeouts.add(number)
            unanswered.add(number)
        if expired := timeouts.expire(now):
            outcome.timed_out.update(expired)
            unanswered.difference_update(expired)
        elif timeouts.next_deadline() < answers[0][0]:
            now = timeouts.next_deadline()
        else:
            now, number, sent_at = heapq.heappop(answers)
            window.note_answer(sent_at, now, timeouts.note_answer(number, now))
            unanswered.discard(number)
            outcome.sizes.append(window.size)
    return outcome._replace(seconds=now)


def with_a_full_queue(durations, threads):
    free_at = [0.0] * threads
    for seconds in durations:
        heapq.heappush(free_at, heapq.heappop(free_at) + seconds + ROUND_TRIP)
    return max(free_at)


SHAPES = {
    "constant": lambda draw, n: 1,
    "steady": lambda draw, n: draw.uniform(0.9, 1.1),
    "spread": lambda draw, n: draw.uniform(0.5, 1.5),
    "exponential": lambda draw, n: draw.expovariate(1),
    "long tail": lambda draw, n: draw.lognormvariate(0, 1),
    "some slow": lambda draw, n: 2 if draw.random() < 0.05 else 0.05,
    "some instant": lambda draw, n: 0 if draw.random() < 0.01 else draw.uniform(0.9, 1.1),
    "first instant": lambda draw, n: 0 if n == 0 else draw.uniform(0.9, 1.1),
    "first slow": lambda draw, n: 5 if n == 0 else draw.uniform(0.9, 1.1),
    "turning slow": lambda draw, n: 0 if n < 300 else draw.uniform(0.9, 1.1),
    "slowing": lambda draw, n: 0.1 + n / 500,
    "quickening": lambda draw, n: 9 - n / 500,
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("threads", "workers"), [(1, 1), (3, 3), (8, 1), (12, 3), (48, 3)])
def test_the_workers_stay_busy_and_the_queue_stays_short(shape, threads, workers):
    draw = random.Random(1)
    durations = [SHAPES[shape](draw, n) for n in range(4000)]
    outcome = simulate(durations, threads, workers)
    assert outcome.seconds <= 1.15 * with_a_full_queue(durations, threads)
    # These two hide for a while how quick most tasks are.
    factor = 3 if shape in ("quickening", "some instant") else 2
    assert statistics.median(outcome.sizes) <= factor * threads + 2


def test_trivial_tasks_are_kept_in_flight_by_the_dozen():
    assert 30 <= statistics.median(simulate([0] * 2000, 4, 4).sizes) <= 100


@given(
    st.lists(st.floats(0, 0.99) | st.floats(1.01, 2.9), max_size=60),
    st.integers(1, 4),
    st.integers(1, 3),
)
def test_time_in_the_queue_never_times_a_task_out(durations, workers, threads_each):
    outcome = simulate(durations, workers * threads_each, workers, timeout=1)
    assert all(durations[number] > 1 for number in outcome.timed_out)


def test_every_task_times_out_on_workers_that_are_stuck():
    assert simulate([1e6] * 20, 3, 3, timeout=1).timed_out == set(range(20))
