"""Judges a history against what the broker holds. Each property yields its violations."""

import itertools
import math
from collections import Counter, defaultdict
from functools import cached_property

from tests.faults import plan
from tests.faults.history import (
    POST_CALLS,
    TASK_CALLS,
    Answered,
    Handled,
    Heartbeat,
    Injected,
    Issued,
    LargeReceived,
    LargeSent,
    LifecycleCall,
    NotFound,
    PostHandled,
    Rebound,
    ReportedOffline,
    Settled,
    Starved,
    StillOnline,
    TurnEnded,
    Unexpected,
    Usage,
    Withdrawn,
    thread_of,
)

#: How late a call may end in a process that was never kept from running.
SLACK = 0.5
# A result passes through up to three threads, and each waits at least as long as the watching one.
_STARVATION_WEIGHT = 4
#: Seconds for which the longest fault, and the recovery from it, can keep a peer offline.
_LONGEST_ABSENCE = 30
#: Seconds after a fault in which a reply can still be lost, as in the election that follows a kill.
_AFTERMATH = 10
#: Seconds for which a stream waits for a reply that another process is holding.
_STREAM_WAIT = 1.0
_OUTAGES = ("kill_broker", "freeze_broker")
_WIPES = ("wipe_presence", "purge_presence")
#: The most that a process may hold: pools and caches are bounded, and a heap rarely shrinks.
ALLOWED = {
    "idle": {"threads": 48, "descriptors": 6, "objects": 150_000, "megabytes": 96},
    "stopped": {"threads": 0, "descriptors": 0, "objects": 15_000, "megabytes": 96},
}
#: How a call may end. Every fault passes, so an error that calls one permanent is untrue.
_OUTCOMES = {
    *("ok", "timeout", "send-timeout", "no-reply", "outcome-unknown"),
    *("endpoint-stopped", "credential-expired", "authentication-failed"),
}


class Checker:
    """The properties of one run."""

    def __init__(self, history, streams, *, auth=False):
        self._auth = auth
        #: The turns whose stream went on without an earlier reply that a sibling was holding.
        self.streams_with_gaps = set()
        self._history = history
        self._streams = streams
        self._calls = history[Settled]
        self._withdrawn = {each.number for each in history[Withdrawn]}
        self._starved = _grouped(history[Starved], lambda spell: spell.actor)
        self._posts = [call for call in self._calls if call.call in POST_CALLS]
        self._task_calls = [call for call in self._calls if call.call in TASK_CALLS]

    def violations(self):
        """The violations of each property that has any."""
        properties = (
            self.nothing_lost,
            self.stored_once,
            self.unsent_means_unstored,
            self.withdrawn_means_unhandled,
            self.acknowledged_means_handled,
            self.answers_reach_their_askers,
            self.turns_get_their_own_replies,
            self.durable_posts_reach_every_member,
            self.live_posts_have_no_gaps,
            self.posts_are_handled_once,
            self.large_messages_arrive_whole,
            self.every_call_settles,
            self.errors_are_true,
            self.deadlines_hold,
            self.live_peers_stay_online,
            self.silent_peers_go_offline,
            self.resources_return,
            self.nothing_breaks,
        )
        return {check.__name__: found for check in properties if (found := list(check()))}

    # DMs and tasks.

    def nothing_lost(self):
        for call in self._calls:
            due = call.stored == "yes" and call.call not in POST_CALLS
            if (
                due
                and call.number not in self._first_handled
                and call.number not in self._withdrawn
            ):
                yield f"never handled: {call}"

    def stored_once(self):
        for key, copies in Counter(row.key for row in self._streams.dms).items():
            if copies > 1:
                yield f"DM {key} is stored {copies} times"
        for call in self._calls:
            if call.stored == "yes" and call.call not in TASK_CALLS + POST_CALLS:
                seq = self._dm_seqs.get(call.number)
                if seq is None or call.seq not in (0, seq):
                    yield f"stored at {seq}: {call}"
        # Acknowledged tasks and old posts are gone, so their streams' counts have to speak.
        unsure = [call for call in self._task_calls if call.stored == "maybe"]
        withdrawn = sum(call.number in self._withdrawn for call in unsure)
        if not 0 <= self.surplus_tasks <= self._forgotten_tasks() + withdrawn:
            yield f"the queue stored {self.surplus_tasks:+} tasks more than reached it"
        posts = Counter(post.stored for post in self._posts)
        if not posts["yes"] <= self._streams.posts_stored <= posts["yes"] + posts["maybe"]:
            yield f"{self._streams.posts_stored} posts were stored, of {dict(posts)}"
        for seq, receipts in Counter(post.seq for post in self._posts if post.seq).items():
            if receipts > 1:
                yield f"{receipts} posts have a receipt for sequence {seq}"

    def unsent_means_unstored(self):
        shown = {post.number for post in self._history[PostHandled]}
        for call in self._calls:
            places = self._dm_seqs, self._tasks, shown
            if call.stored == "no" and any(call.number in place for place in places):
                yield f"sent after all: {call}"

    def withdrawn_means_unhandled(self):
        for number in self._withdrawn & self._first_handled.keys():
            yield f"question {number} was handled, although its cancel() returned True"

    def acknowledged_means_handled(self):
        for row in self._streams.dms:
            if row.acknowledged and row.key not in self._first_handled:
                yield f"DM {row.key} was acknowledged and never handled"
        for call in self._task_calls:
            if call.stored == "yes" and call.number not in self._tasks:
                yield f"task {call.number} left the queue and was never handled"

    def large_messages_arrive_whole(self):
        sent = dict(self._history[LargeSent])
        for number, checksum in self._history[LargeReceived]:
            if checksum != sent.get(number):
                yield f"message {number}, or its answer, arrived changed"

    # Answers.

    def answers_reach_their_askers(self):
        for answer in self._history[Answered]:
            if answer.answers != answer.number or answer.asked not in (
                answer.by,
                plan.role(answer.by),
            ):
                yield f"the wrong answer: {answer}"

    def turns_get_their_own_replies(self):
        """A turn that is done has had them all, a failed one the first few, and none is guessed."""
        replies = _grouped(self._streams.replies, lambda reply: reply.answers)
        for turn in self._history[TurnEnded]:
            expected = _replies_due(replies[turn.number])
            seqs = tuple(reply.seq for reply in expected)
            if turn.state == "done":
                right = turn.seqs == seqs and any(reply.last for reply in expected)
            else:
                right = turn.state == "failed" and turn.seqs == seqs[: len(turn.seqs)]
            if right:
                continue
            if self._auth and _skips_only_progress(turn, expected) and self._was_held_up(turn):
                self.streams_with_gaps.add(turn.number)
            else:
                yield f"its replies are at {seqs}: {turn}"

    # Posts.

    def durable_posts_reach_every_member(self):
        handled = {(post.actor, post.number) for post in self._history[PostHandled]}
        for post, member in itertools.product(self._confirmed("durable_post"), plan.WORKERS):
            if (member, post.number) not in handled:
                yield f"never handled by {member}: {post}"

    def live_posts_have_no_gaps(self):
        """From a start to the next stop or kill, a member gets a sender's posts in order."""
        by_sender = _grouped(self._confirmed("live_post"), lambda post: thread_of(post.number))
        for start, got, is_last in self._member_sessions():
            for posts in by_sender.values():
                sent = [post.number for post in posts]
                # Each post is made after the receipt of the one before it.
                owed = [
                    post.number
                    for before, post in itertools.pairwise(posts)
                    if before.at > start.at
                ]
                if flaw := _flaw_in_order(sent, got, owed if is_last else []):
                    yield f"{start.actor}, started at {start.began}, {flaw}"

    def posts_are_handled_once(self):
        """A running endpoint drops the repeats, and the durable copy of a post that came live."""
        runs = Counter((p.actor, p.session, p.number) for p in self._history[PostHandled])
        for (member, session, number), count in runs.items():
            if count > 1:
                yield f"{member}, started at {session}, handled {number} {count} times"

    # Calls.

    def every_call_settles(self):
        times = Counter(call.number for call in self._calls)
        for first, count in self._history[Issued]:
            for number in range(first, first + count):
                if times[number] != 1:
                    yield f"call {number} settled {times[number]} times"

    def errors_are_true(self):
        not_found = dict(self._history[NotFound])
        for call in self._calls:
            if peer := not_found.get(call.number):
                if self._was_live(peer, call.open_at - plan.PRESENCE_TTL, call.at):
                    yield f"the heartbeats of {peer} were reaching the broker: {call}"
            elif call.outcome == "peer-failed":
                if not self._was_agent_called_offline(call.at):
                    yield f"the agent was online, and its script never fails: {call}"
            elif call.outcome not in _OUTCOMES:
                yield f"no fault explains it: {call}"

    def deadlines_hold(self):
        for call in itertools.chain(self._calls, self._history[LifecycleCall]):
            open_at = call.at if isinstance(call, LifecycleCall) else call.open_at
            if (late := open_at - call.deadline) > SLACK:
                starved = _overlap(self._starved[call.actor], call.deadline - SLACK, call.at)
                if late > SLACK + _STARVATION_WEIGHT * starved:
                    yield f"{late:.2f} s late, and starved for {starved:.2f} s: {call}"

    # Presence.

    def live_peers_stay_online(self):
        for verdict in self._history[ReportedOffline]:
            if self._rebound_to_an_empty_bucket(verdict):
                continue
            # The news may be as old as the fault that held it up.
            recent = verdict.at - 2 * plan.PRESENCE_TTL
            faults = [f for f in self._history[Injected] if f.began < verdict.at and f.at > recent]
            since = min([recent, *(fault.began - plan.PRESENCE_TTL for fault in faults)])
            starved = _overlap(self._starved[verdict.actor], since, verdict.at)
            if starved < plan.PRESENCE_TTL / 2 and self._was_live(verdict.peer, since, verdict.at):
                yield f"its heartbeats were reaching the broker: {verdict}"

    def silent_peers_go_offline(self):
        for actor, peer in self._history[StillOnline]:
            yield f"{actor} still shows {peer} as online"

    # The processes and the broker.

    def resources_return(self):
        for usage in self._history[Usage]:
            if any(getattr(usage, what) > most for what, most in ALLOWED[usage.phase].items()):
                yield f"over {ALLOWED[usage.phase]}: {usage}"
        for name in self._streams.leftover_consumers:
            yield f"the consumer {name} was left on the broker"

    def nothing_breaks(self):
        for actor, what in self._history[Unexpected]:
            yield f"{actor}: {what}"

    # What the properties share.

    @cached_property
    def surplus_tasks(self):
        return self._streams.tasks_stored - len(self._tasks)

    @cached_property
    def _first_handled(self):
        return dict(sorted(self._history[Handled], key=lambda handled: -handled.at))

    @cached_property
    def _stops(self):
        stops = [call for call in self._history[LifecycleCall] if call.call == "stop"]
        return _grouped(stops, lambda stop: plan.address(stop.actor))

    @cached_property
    def _dm_seqs(self):
        return {row.key: row.seq for row in self._streams.dms}

    @cached_property
    def _tasks(self):
        """The numbers of the tasks that are known to have been in the queue."""
        handled = {call.number for call in self._task_calls if call.number in self._first_handled}
        confirmed = {call.number for call in self._task_calls if call.stored == "yes"}
        return handled | (confirmed & self._withdrawn) | set(self._streams.queued_tasks)

    def _confirmed(self, call):
        return [post for post in self._posts if post.call == call and post.stored == "yes"]

    def _member_sessions(self):
        """Each start of a member, the posts that it had until its stop, and whether it was last."""
        handled = _grouped(self._history[PostHandled], lambda post: (post.actor, post.session))
        for member in plan.WORKERS:
            calls = [call for call in self._history[LifecycleCall] if call.actor == member]
            starts = sorted(call for call in calls if (call.call, call.outcome) == ("start", "ok"))
            for start in starts:
                stops = (c.began for c in calls if c.call == "stop" and c.began >= start.at)
                stop = min(stops, default=math.inf)
                got = [post.number for post in handled[member, start.began] if post.at < stop]
                yield start, got, start == starts[-1]

    def _forgotten_tasks(self):
        """How often a task was done and deleted, and the broker died before its sender knew.

        A restarted broker knows only the ids of the messages that it still holds, so it stores
        such a task again when the sender repeats it.
        """
        kills = [fault for fault in self._history[Injected] if fault.kind == "kill_broker"]
        return sum(
            self._first_handled[call.number] < kill.at < call.at
            for call in self._task_calls
            if call.number in self._first_handled
            for kill in kills
        )

    def _rebound_to_an_empty_bucket(self, verdict):
        """Cotal has a caller whose watch fell silent take one broker's empty bucket at its word."""
        if any(fault.kind in plan.NODE_KINDS for fault in self._history[Injected]):
            return False
        rebound = any(
            rebind.actor == verdict.actor and abs(rebind.at - verdict.at) < SLACK
            for rebind in self._history[Rebound]
        )
        emptied = any(
            _empties_the_bucket(fault)
            and fault.began < verdict.at < fault.at + plan.PRESENCE_TTL / 2
            for fault in self._history[Injected]
        )
        return verdict.actor in plan.ASKERS and rebound and emptied

    def _was_held_up(self, turn):
        """Whether anything could keep one of a turn's replies from both askers for a second."""
        if any(
            fault.began < turn.at and turn.began < fault.at + _AFTERMATH
            for fault in self._history[Injected]
            if fault.target in plan.ASKERS or fault.kind in (*plan.NODE_KINDS, *_OUTAGES)
        ):
            return True
        starved = (_overlap(self._starved[asker], turn.began, turn.at) for asker in plan.ASKERS)
        return _STARVATION_WEIGHT * max(starved) > _STREAM_WAIT

    def _was_agent_called_offline(self, moment):
        """Whether an asker had just done so. ``live_peers_stay_online`` judges if it was right."""
        return any(
            verdict.actor in plan.ASKERS and -SLACK < moment - verdict.at < _LONGEST_ABSENCE
            for verdict in self._history[ReportedOffline]
            if verdict.peer == plan.address(plan.AGENT)
        )

    def _was_killed(self, peer, since, until):
        """Whether the peer's process was killed before ``until``, and was not back by ``since``."""
        beats = [beat.at for beat in self._history[Heartbeat] if beat.peer == peer]
        return any(
            kill.began <= until and not any(kill.at < beat <= since for beat in beats)
            for kill in self._history[Injected]
            if kill.kind == "kill_worker" and plan.address(kill.target) == peer
        )

    def _was_live(self, peer, since, until):
        """Whether the peer kept up its heartbeats for as long as there was a broker."""
        beats = [b for b in self._history[Heartbeat] if b.peer == peer and since <= b.at]
        # Our own news of a goodbye can come after the endpoint's.
        if any(beat.status == "offline" for beat in beats if beat.at <= until + SLACK):
            return False
        # The auditor's own node may be frozen or going down, and then it hears no goodbye.
        if any(since <= stop.at and stop.began <= until for stop in self._stops[peer]):
            return False
        if self._was_killed(peer, since, until):
            return False
        outages = [fault for fault in self._history[Injected] if fault.kind in _OUTAGES]
        beats = [beat for beat in beats if beat.at <= until]
        # Each silence is taken at its longest: from one row's writing until the next was seen.
        starts = [since, *(max(since, beat.at - beat.delay) for beat in beats)]
        ends = [*(beat.at for beat in beats), until]
        return all(
            end - start - _overlap(outages, start, end) < 0.75 * plan.PRESENCE_TTL
            for start, end in zip(itertools.accumulate(starts, max), ends, strict=True)
        )


def _skips_only_progress(turn, expected):
    """Whether a stream gave only its own replies, in order, and ended with the right answer."""
    given = [reply for reply in expected if reply.seq in turn.seqs]
    is_in_order = turn.seqs == tuple(reply.seq for reply in given)
    return turn.state == "done" and is_in_order and bool(given) and given[-1].last


def _replies_due(replies):
    """The replies to a turn's question, up to its first answer.

    A worker that is killed in the middle of a question leaves it to be run again, perhaps by the
    other, so there can be more.
    """
    due = []
    for reply in replies:
        due.append(reply)
        if reply.last:
            break
    return due


def _flaw_in_order(sent, got, owed):
    """What keeps ``got`` from holding an unbroken run of ``sent`` that has ``owed``, or None."""
    confirmed = set(sent)
    got = [number for number in dict.fromkeys(got) if number in confirmed]
    ends = got + owed
    if not ends:
        return None
    due = sent[sent.index(min(ends)) : sent.index(max(ends)) + 1]
    if missed := sorted(set(due) - set(got)):
        return f"missed {missed}"
    early = (f"got {had} too early" for had, right in zip(got, due, strict=True) if had != right)
    return next(early, None)


def _empties_the_bucket(fault):
    """Rows expire in a frozen broker too, and may be a heartbeat old when the freeze begins."""
    outlasts_rows = fault.at - fault.began > plan.PRESENCE_TTL * 2 / 3
    return fault.kind in _WIPES or (fault.kind == "freeze_broker" and outlasts_rows)


def _grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _overlap(spells, start, end):
    return sum(max(0, min(end, spell.at) - max(start, spell.began)) for spell in spells)
