"""Turns at an agent that is shared, and that also gets our plain messages, in every order."""

import itertools
from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from cotal_sync._rules import agent_turns, turn_ending, turn_replies, turns
from cotal_sync._rules.status_history import StatusHistory
from cotal_sync._rules.turn_ending import Evidence
from cotal_sync._rules.turn_queue import plan_sends
from cotal_sync._rules.turns import TurnRecord
from tests.rules.test_turns import AGENT, ME, dm, evidence, open_turn, row

FAILURE = "rate_limit"


class World:
    """A model of an agent that takes one message in each turn, and of one asker."""

    def __init__(self, questions, *, skips_rows):
        #: For each question, how many replies it gets and whether its turn then fails.
        self.questions = questions
        self.skips_rows = skips_rows
        self.turns = [
            TurnRecord(f"q{n}", "chat.1", {"id": ME}, peer=AGENT, to_agent=True)
            for n in range(len(questions))
        ]
        self.replies = {turn.id: [] for turn in self.turns}
        self.now = 0
        self.seqs = itertools.count(1)
        self.unread = deque()
        self.untied = deque()
        self.doing = None
        self.row = row()
        self.history = StatusHistory(self.row, 0)
        self.skipped = 0
        self.plain_to_send = 3
        self.has_failed = False
        self.idle_since = 0

    def write(self, status, *, skip=False, **members):
        self.now += 1
        written = row(status, self.now, **members)
        self.has_failed = "condition" in written
        self.idle_since = written["statusSince"]
        if skip:
            self.skipped += 1
        else:
            self.row = written
            self.history.add(written, self.skipped)

    def other_sender(self, choice):
        if len(self.unread) < 8:
            self.unread.append(["theirs", 0, choice < 3])

    def plain(self, choice):
        """One at a time: behind two, a question's replies can look exactly like a lone one's."""
        has_one = any(each and each[0].startswith("plain") for each in (self.doing, *self.unread))
        if self.plain_to_send and not has_one:
            self.plain_to_send -= 1
            self.untied.append(name := f"plain{next(self.seqs)}")
            self.unread.append([name, 1 + choice % 3, False])

    def agent(self, choice):
        if self.doing and self.doing[1]:
            self.doing[1] -= 1
            self.say(self.doing[0])
        elif self.doing:
            failure = {"condition": {"code": FAILURE, "since": self.now}} if self.doing[2] else {}
            skip = self.skips_rows and choice < 3 and bool(self.unread)
            self.write("idle", skip=skip, **failure)
            self.doing = None
            if skip:
                self.agent(choice)
        elif self.unread:
            self.doing = self.unread.popleft()
            if self.has_failed:
                # A connector clears the condition in a write of its own.
                skip = self.skips_rows and choice == 0
                self.write("idle", skip=skip, statusSince=self.idle_since)
            self.write("working")
        elif choice == 9:
            self.now += 2000
            self.row = self.row | {"ts": self.now}
            self.history.add(self.row, self.skipped)

    def say(self, about):
        self.now += 1
        tie = {"replyTo": self.untied.popleft()} if self.untied else {}
        if tie.get("replyTo", "").startswith("q"):
            tie["contextId"] = "chat.1"
        reply = dm(next(self.seqs), ts=self.now, about=about, **tie)
        if isinstance(turn := turn_replies.attribute(reply, self.sent()), TurnRecord):
            turn_replies.add_reply(turn, reply)
            self.replies[turn.id].append((reply.seq, reply.envelope))

    def poll(self, _):
        view = self.history.view(self.row, trusted=True)
        for turn in self.sent():
            evidence = Evidence(view, 10**6, 0, True, 6, replies=self.replies[turn.id])
            turn_ending.advance(turn, evidence)
        waiting = [turn for turn in self.turns if turn.phase == "waiting"]
        for turn in list(plan_sends(waiting, self.sent(), {AGENT: self.row}, {}, 0)):
            if number := self.turns.index(turn):
                turn.plain_ahead = agent_turns.plain_left_by(self.turns[number - 1], view)
            turn.busy_ts = self.row["ts"] if self.row["status"] == "working" else 0
            turns.mark_sent(turn, next(self.seqs))
            self.untied.append(turn.id)
            self.unread.append([turn.id, *self.questions[number]])

    def sent(self):
        return [turn for turn in self.turns if turn.phase in ("sending", "open")]

    def run(self, schedule):
        for step, choice in [*schedule, *[("agent", 9), ("poll", 0)] * 300]:
            getattr(self, step)(choice)
        assert all(turn.phase == "closed" for turn in self.turns)

    def is_right(self, turn):
        count, fails = self.questions[self.turns.index(turn)]
        own = [seq for seq, envelope in self.replies[turn.id] if envelope["about"] == turn.id]
        if fails:
            return turn.state == "failed"
        return turn.state == "done" and len(own) == count and turn.result_seq == own[-1]


STEPS = ["agent"] * 6 + ["poll"] * 3 + ["other_sender"] * 2
questions = st.lists(st.tuples(st.integers(1, 3), st.booleans()), min_size=1, max_size=5)


def schedules(*more):
    step = st.tuples(st.sampled_from([*STEPS, *more]), st.integers(0, 9))
    return st.lists(step, min_size=40, max_size=150)


@settings(max_examples=300, derandomize=True)
@given(questions, schedules())
def test_other_askers_and_their_failures_leave_every_turn_right_and_confirmed(questions, schedule):
    world = World(questions, skips_rows=False)
    world.run(schedule)
    assert all(world.is_right(turn) and not turn.end_unseen for turn in world.turns)


@settings(max_examples=300, derandomize=True)
@given(questions, schedules("plain"))
def test_no_plain_messages_answer_is_ever_a_result(questions, schedule):
    world = World(questions, skips_rows=False)
    world.run(schedule)
    assert all(world.is_right(turn) for turn in world.turns if turn.state == "done")


@settings(max_examples=300, derandomize=True)
@given(questions, schedules("plain"))
def test_a_turn_that_is_confirmed_is_right_although_rows_are_skipped(questions, schedule):
    world = World(questions, skips_rows=True)
    world.run(schedule)
    assert all(world.is_right(turn) for turn in world.turns if not turn.end_unseen)


def ended(rows, *stamps, **members):
    """A turn whose agent wrote these rows, and replies with these stamps."""
    turn = open_turn(to_agent=True, **members)
    replies = [dm(seq, ts=ts) for seq, ts in enumerate(stamps, 1)]
    for reply in replies:
        turn_replies.add_reply(turn, reply)
    replies = [(reply.seq, reply.envelope) for reply in replies]
    turn_ending.advance(turn, evidence(*rows)._replace(replies=replies))
    return turn.state, not turn.end_unseen


def test_an_idle_row_in_the_millisecond_of_the_last_reply_ends_the_turn():
    def rows(next_turn):
        failed = row("idle", 90, condition={"code": FAILURE, "since": 90})
        return row("working", 1), row("idle", 50), row("working", next_turn), failed

    assert ended(rows(next_turn=51), 10, 50) == ("done", True)
    assert ended(rows(next_turn=50), 10, 50) == ("failed", False)


def test_replies_in_more_turns_than_there_were_messages_are_not_confirmed():
    rows = row("working", 1), row("idle", 20), row("working", 21), row("idle", 40)
    assert ended(rows, 10, 30) == ("done", False)
    assert ended(rows, 25, 30) == ("done", True)


def test_a_failure_long_after_an_answer_within_another_askers_turn_is_not_ours():
    def with_failure_at(failed_at):
        rows = [row("working", 1), row("idle", 20)]
        for began in (30, 40, 50):
            failure = {"condition": {"code": FAILURE, "since": began}} if began == failed_at else {}
            rows += [row("working", began), row("idle", began + 5, **failure)]
        return ended([*rows, rows[-1] | {"ts": 2000}], 10, busy_ts=1)

    assert with_failure_at(30) == ("failed", False)
    assert with_failure_at(40) == ("done", False)


def test_the_clearing_of_a_failure_is_not_the_end_of_another_turn():
    rows = [row("working", 1)]
    for began in range(20, 120, 10):
        failed = row("idle", began, condition={"code": FAILURE, "since": began})
        rows += [failed, row("idle", began + 1, statusSince=began), row("working", began + 2)]
    assert ended(rows, 10, plain_ahead=1)[0] == "sent"


def test_a_first_look_at_an_idle_agent_that_stamps_no_status_ends_a_turn():
    idle = row("idle", 5000)
    del idle["statusSince"]
    assert ended([idle], 10, plain_ahead=1) == ("done", False)


def test_an_answer_within_another_askers_turn_ends_ours_once_the_agent_has_had_the_question():
    def after(turns_since, idle_for):
        rows = [row("working", 1), row("idle", 20)]
        for began in range(30, 30 + 10 * turns_since, 10):
            rows += [row("working", began), row("idle", began + 5)]
        return ended([*rows, rows[-1] | {"ts": rows[-1]["ts"] + idle_for}], 10, busy_ts=1)

    assert after(0, idle_for=0)[0] == after(14, idle_for=999)[0] == "sent"
    assert after(0, idle_for=1000) == ("done", True)
    assert after(1, idle_for=1000) == after(15, idle_for=0) == ("done", False)
