"""The rules of turns, against a model of an agent that is scheduled in every order."""

import itertools
from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from cotal_sync._rules import turn_ending, turn_replies, turns
from cotal_sync._rules.agents import AgentView, Holders, holders_of
from cotal_sync._rules.status_history import StatusHistory
from cotal_sync._rules.turn_ending import Evidence
from cotal_sync._rules.turn_queue import plan_sends
from cotal_sync._rules.turn_replies import Dm, Unattributed
from cotal_sync._rules.turns import TurnRecord

ME, AGENT = "local.me", "local.agent"
PROGRESS = {"kind": "cotal-sync.progress"}


def dm(seq, sender=AGENT, from_agent=True, deliveries=1, **members):
    envelope = {"id": f"m{seq}", "from": {"id": sender, "role": "r"}, "to": ME} | members
    return Dm(seq, envelope, from_agent, deliveries)


def row(status="idle", ts=0, peer=AGENT, meta=None, **members):
    card = {"id": peer, "role": "r", "meta": {"connector": "c"} if meta is None else meta}
    return {"card": card, "status": status, "ts": ts, "statusSince": ts} | members


def open_turn(turn_id="q", **members):
    defaults = {"peer": AGENT, "state": "sent", "phase": "open", "after_seq": 0}
    return TurnRecord(turn_id, "context", {"id": ME}, **defaults | members)


def watched(rows):
    if not rows:
        return AgentView(trusted=True)
    history = StatusHistory(rows[0], 0)
    for each in rows[1:]:
        history.add(each, 0)
    return history.view(rows[-1], trusted=True)


def evidence(*rows, read_seq=1000, now=0, contended=False):
    return Evidence(watched(rows), read_seq, now, contended, 6)


class World:
    """An agent that ties DMs as a connector does, other senders, and us, one step at a time."""

    def __init__(self, reply_counts):
        self.reply_counts = reply_counts
        self.turns = [
            TurnRecord(f"q{n}", "context", {"id": ME}, peer=AGENT, to_agent=True)
            for n in range(len(reply_counts))
        ]
        self.clock, self.seqs = itertools.count(1), itertools.count(1)
        self.rows, self.rows_seen = [row()], 1
        self.unread, self.unanswered, self.doing = deque(), deque(), None
        self.in_flight, self.recorded = [], {turn.id: [] for turn in self.turns}
        self.last_seq = 0

    def other_sender(self, _):
        self.unread.append((None, 0))

    def agent(self, _):
        if self.doing is None and self.unread:
            self.doing = self.unread.popleft()
            self.rows.append(row("working", next(self.clock)))
        elif self.doing and self.doing[1]:
            question, left = self.doing
            self.doing = question, left - 1
            tie = {"replyTo": self.unanswered.popleft()} if self.unanswered else {}
            self.last_seq = next(self.seqs)
            self.in_flight.append(dm(self.last_seq, ts=next(self.clock), about=question, **tie))
        elif self.doing:
            self.doing = None
            self.rows.append(row("idle", next(self.clock)))

    def watch(self, _):
        self.rows_seen = min(len(self.rows), self.rows_seen + 1)

    def record(self, choice):
        """Siblings record DMs in any order."""
        if self.in_flight:
            reply = self.in_flight.pop(choice % len(self.in_flight))
            turn = turn_replies.attribute(reply, self.sent())
            turn_replies.add_reply(turn, reply)
            self.recorded[turn.id].append(reply)

    def poll(self, _):
        read_seq = None if self.in_flight else self.last_seq
        seen = self.rows[: self.rows_seen]
        for turn in self.sent():
            turn_ending.advance(turn, evidence(*seen, read_seq=read_seq, contended=True))
        waiting = [turn for turn in self.turns if turn.phase == "waiting"]
        for turn in list(plan_sends(waiting, self.sent(), {AGENT: seen[-1]}, {}, 0)):
            turns.mark_sent(turn, next(self.seqs))
            self.unanswered.append(turn.id)
            self.unread.append((turn.id, self.reply_counts[int(turn.id[1:])]))
        assert len(self.sent()) <= 1

    def cancel(self, choice):
        turns.cancel(self.turns[choice % len(self.turns)])

    def sent(self):
        return [turn for turn in self.turns if turn.phase in ("sending", "open")]


FAIR = ["agent", "watch", "record", "poll"]
steps = st.tuples(st.sampled_from([*FAIR * 4, "other_sender", "cancel"]), st.integers(0, 9))


@settings(max_examples=300)
@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=4), st.lists(steps, min_size=30, max_size=120)
)
def test_every_turn_gets_exactly_its_own_replies_in_any_schedule(reply_counts, schedule):
    world = World(reply_counts)
    for step, choice in [*schedule, *((step, 0) for step in FAIR * 150)]:
        getattr(world, step)(choice)
    for turn, count in zip(world.turns, reply_counts, strict=True):
        replies = world.recorded[turn.id]
        was_sent = turn.after_seq is not None
        assert [reply.envelope["about"] for reply in replies] == [turn.id] * count * was_sent
        assert turn.phase == "closed"
        if turn.state != "cancelled":
            assert (turn.state, turn.result_seq) == ("done", max(reply.seq for reply in replies))


@given(st.lists(st.booleans(), min_size=1, max_size=6).filter(lambda p: not all(p)), st.randoms())
def test_a_peers_turn_ends_at_its_first_reply_that_is_not_progress(is_progress, random):
    turn = open_turn()
    replies = [
        dm(seq, from_agent=False, replyTo="q", parts=[PROGRESS] * progress)
        for seq, progress in enumerate(is_progress, 1)
    ]
    for reply in random.sample(replies * 2, 2 * len(replies)):
        if turn_replies.attribute(reply, [turn]) is turn:
            turn_replies.add_reply(turn, reply)
        turn_ending.advance(turn, evidence(read_seq=None))
        assert turn.state == "sent"
    turn_ending.advance(turn, evidence())
    assert (turn.state, turn.result_seq) == ("done", is_progress.index(False) + 1)


junk = st.none() | st.integers() | st.lists(st.text()) | st.sampled_from(["q", "context", ""])


@given(st.booleans(), st.booleans(), junk, junk)
def test_no_dm_from_another_sender_is_ever_a_reply(to_agent, from_agent, reply_to, context):
    stranger = dm(5, "local.eve", from_agent, replyTo=reply_to, contextId=context)
    assert (
        turn_replies.attribute(stranger, [open_turn(to_agent=to_agent)]) is Unattributed.NOT_A_REPLY
    )


def test_with_two_questions_at_an_agent_only_tied_replies_count():
    first, second = open_turn("a", to_agent=True), open_turn("b", to_agent=True)
    assert turn_replies.attribute(dm(5, replyTo="b"), [first, second]) is second
    assert turn_replies.attribute(dm(5), [first, second]) is Unattributed.NOT_A_REPLY
    second.tied_only = True
    assert turn_replies.attribute(dm(5), [second]) is Unattributed.NOT_A_REPLY


def test_a_dm_from_before_the_question_is_no_reply_and_one_beside_it_waits():
    assert (
        turn_replies.attribute(dm(4), [open_turn(to_agent=True, after_seq=5)])
        is Unattributed.NOT_A_REPLY
    )
    sending = open_turn(to_agent=True, phase="sending", after_seq=None)
    assert turn_replies.attribute(dm(4), [sending]) is Unattributed.TOO_EARLY
    assert turn_replies.attribute(dm(4, replyTo="q"), [sending]) is sending
    assert turn_replies.attribute(dm(4, deliveries=99), [sending]) is Unattributed.NOT_A_REPLY


def test_an_untied_dm_waits_for_an_untaken_task_only_if_its_sender_holds_the_role():
    def outcome(role, deliveries):
        return turn_replies.attribute(
            dm(4, deliveries=deliveries), [open_turn(peer=None, role=role)]
        )

    assert outcome("r", 10) is Unattributed.TOO_EARLY
    assert outcome("r", 99) is outcome("other", 1) is Unattributed.NOT_A_REPLY


def test_a_failure_from_before_the_question_says_nothing_about_it():
    failed = row(ts=5, condition={"code": "rate_limit", "since": 5})
    turn = TurnRecord("q", "context", {"id": ME}, peer=AGENT, to_agent=True)
    list(plan_sends([turn], [], {AGENT: failed}, {}, 0))
    turns.mark_sent(turn, 1)
    turn_ending.advance(turn, evidence(failed | {"ts": 9000}, now=9))
    assert turn.state == "sent"
    failed_again = row(ts=9500, condition={"code": "auth", "since": 9500})
    for now in (9.5, 10):
        turn_ending.advance(turn, evidence(failed, failed_again, now=now))
    assert (turn.state, turn.failure["condition"]["code"]) == ("failed", "auth")


def test_a_failure_before_any_reply_is_not_ours_while_the_agent_has_more_to_do():
    def state_after(*rows):
        turn = open_turn(to_agent=True, asked_idle=True)
        for now in (0, 1):
            turn_ending.advance(turn, evidence(row(), *rows, now=now))
        return turn.state

    failed = row(ts=20, condition={"code": "rate_limit", "since": 20})
    assert state_after(failed) == "failed"
    assert state_after(failed, row("working", 21)) == "sent"
    others = [row(status, ts) for ts in range(30, 300, 10) for status in ("idle", "working")]
    assert state_after(failed, *others) == "sent"


def test_a_question_that_an_idle_agent_ignores_holds_it_only_while_no_other_waits_or_briefly():
    def state_after(seconds, idle_since=1, **options):
        turn = open_turn(to_agent=True, given_up=options.pop("given_up", False))
        idle = row(ts=idle_since) | {"ts": seconds * 1000}
        turn_ending.advance(turn, evidence(idle, now=seconds, **options))
        return turn.phase

    assert [state_after(1000), state_after(100, contended=True)] == ["open", "open"]
    assert state_after(121, contended=True) == "closed"
    assert [state_after(n, contended=True, given_up=True) for n in (2, 4)] == ["open", "closed"]
    # An agent that has not stirred since it was asked has yet to get the question.
    unseen = [state_after(n, idle_since=0, contended=True, given_up=True) for n in (100, 121)]
    assert unseen == ["open", "closed"]


def test_an_agent_with_no_row_is_offline_only_after_a_ttl_and_keeps_the_question():
    turn = open_turn(to_agent=True)
    for now, state in [(100, "sent"), (105, "sent"), (107, "failed")]:
        turn_ending.advance(turn, evidence(now=now))
        assert (turn.state, turn.phase) == (state, "open")


def test_a_role_with_any_other_holder_goes_to_its_queue():
    turn = TurnRecord("q", "context", {"id": ME}, role="r")
    rows = {AGENT: row(), "local.worker": row(peer="local.worker", meta={})}
    assert list(plan_sends([turn], [], rows, {}, 0, {"r"})) == [turn]
    assert (turn.phase, turn.peer) == ("sending", None)


def tasks(count):
    return [TurnRecord(f"q{n}", f"context{n}", {"id": ME}, role="r") for n in range(count)]


@given(st.integers(1, 5), st.booleans(), st.booleans())
def test_a_role_with_no_worker_has_one_untaken_task_even_if_cancelled(count, cancel, agent_comes):
    first, *rest = waiting = tasks(count)
    assert list(plan_sends(waiting, [], {}, {}, 0)) == [first]
    turns.mark_sent(first, None)
    if cancel:
        turns.cancel(first)
    rows = {AGENT: row()} if agent_comes else {}
    by_name = TurnRecord("dm", "other", {"id": ME}, peer=AGENT, to_agent=True)
    assert list(plan_sends(rest + [by_name] * agent_comes, [first], rows, {}, 0)) == []
    assert list(plan_sends(rest, [first], {}, {}, 0, {"r"})) == rest


def test_a_task_is_passed_over_once_no_agent_can_have_had_it_for_three_seconds():
    def untaken_after(*looks):
        task = open_turn(peer=None, role="r")
        for now, holders, queued in looks:
            turn_ending.advance_untaken(task, holders, queued=queued, now=now)
        return task.untaken

    idle, working = row() | {"ts": 9000}, row("working")
    assert not untaken_after((10, [idle], True), (13, [idle], True))
    assert not untaken_after((10, [], False), (13, [], False))
    assert untaken_after((10, [], True), (1000, [], True))
    assert untaken_after((10, [idle, working], True), (1000, [idle, working], True))
    assert untaken_after((10, [idle], True), (12, [working], True), (13, [idle], True))
    assert untaken_after((10, [idle], True), (13, [row(ts=9000)], True))


def test_a_peer_that_had_no_row_when_asked_may_turn_out_to_be_an_agent():
    turn = open_turn()
    for reply in (dm(2, ts=2), dm(1, ts=1, replyTo="q")):
        assert turn_replies.attribute(reply, [turn]) is turn
        turn_replies.add_reply(turn, reply)
    turn_ending.advance(turn, evidence(row(ts=3)))
    assert (turn.state, turn.result_seq) == ("done", 2)


def test_the_idleness_of_a_restarted_agent_does_not_make_progress_an_answer():
    def state_with_start_at(started_at):
        turn = open_turn(to_agent=True)
        turn_replies.add_reply(turn, dm(1, ts=50, replyTo="q"))
        turn_ending.advance(turn, evidence(row(ts=99, runtime={"startedAt": started_at})))
        return turn.state, turn.phase

    assert state_with_start_at(60) == ("failed", "closed")
    assert state_with_start_at(40) == state_with_start_at("junk") == ("done", "closed")


def test_a_role_is_judged_by_its_live_holders_or_else_by_those_that_left():
    agent, worker, left = row(), row(meta={}), {"status": "offline"}
    assert holders_of([]) is Holders.UNKNOWN
    assert holders_of([agent, worker]) is Holders.BOTH
    assert holders_of([agent, worker | left]) is Holders.AGENTS
    assert holders_of([agent | left, worker | left]) is Holders.AGENTS
    assert holders_of([agent | left, worker]) is holders_of([worker | left]) is Holders.WORKERS
    assert holders_of([], has_unlisted_worker=True) is Holders.WORKERS


def test_a_peers_later_reply_that_is_noted_before_the_receipt_hides_no_earlier_one():
    turn = open_turn(state="queued", phase="sending", after_seq=None)
    turn_replies.add_reply(turn, dm(42, from_agent=False, replyTo="q", parts=[PROGRESS]))
    assert turns.unread_after(turn) == 0
    turns.mark_sent(turn, 39)
    turn.question_seq = 39
    assert turns.unread_after(turn) == 39


def test_a_workers_later_reply_that_is_noted_first_hides_no_earlier_one():
    task = open_turn(peer=None, role="r", after_seq=39, question_seq=1)
    turn_replies.add_reply(task, dm(42, from_agent=False, replyTo="q", parts=[PROGRESS]))
    assert turns.unread_after(task) == 39


def test_only_a_holder_of_its_role_takes_a_task_over_and_nobody_takes_over_a_dm():
    def outcome(role, **members):
        turn = open_turn(peer="local.first", role=role, **members)
        answer = dm(5, "local.next", from_agent=False, replyTo="q", contextId="context")
        return turn_replies.attribute(answer, [turn]) is turn

    assert outcome("r", is_task=True)
    assert not outcome("another", is_task=True)
    assert not outcome("r", is_task=False)
