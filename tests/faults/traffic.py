"""The numbered calls that senders and askers make, each kind on a thread of its own."""

import itertools
import random
import threading
import time
from typing import NamedTuple

from cotal_sync import (
    CotalEndpoint,
    CotalError,
    NoReplyError,
    NotSentError,
    OutcomeUnknownError,
    Receipt,
    UnknownPeerError,
)
from cotal_sync._wire.progress import read_seq
from tests.faults import handlers, plan
from tests.faults.history import (
    QUESTION_CALLS,
    Answered,
    Issued,
    Journal,
    LargeSent,
    NotFound,
    Settled,
    TurnEnded,
    Withdrawn,
    first_number,
)

#: How many seconds of sending may be unsettled at once.
_WINDOW = 1.5
_POLL = 0.04
_TASK_SHARE = 0.02
_TIMEOUT = 12.0
# A lost answer costs a whole timeout, in which its thread tests nothing.
_ANSWER_TIMEOUT = 4.0
#: One call in twenty gets a deadline that most faults outlast.
_SHORT_TIMEOUT = 0.3
#: How long past its deadline a future is waited for, before the checker is left to miss it.
_LONGEST_WAIT = 30.0
#: The powers of two between which a large message's size lies: 64 KiB to about 950 KiB.
_LARGE_EXPONENTS = (16, 19.9)


class Context(NamedTuple):
    """What the threads of one actor share. They run until ``ending`` is set."""

    endpoint: CotalEndpoint
    journal: Journal
    actor: str
    seed: int
    ending: threading.Event


class Caller(threading.Thread):
    """A thread with a range of numbers to itself, which makes one call after another.

    It goes on past the end until each of its ``kinds`` of call has worked, so that what a run
    covers does not depend on the machine's speed.
    """

    #: The most seconds between two calls.
    pause = 0.1
    #: One message in so many is large.
    large_every = 200

    def __init__(self, context, index, *kinds):
        super().__init__(name=f"{context.actor}-{index}", daemon=True)
        self._endpoint, self._journal, self._actor, seed, self._ending = context
        self._first = first_number(plan.ACTORS.index(self._actor) * 10 + index)
        self._numbers = itertools.count(self._first)
        self._rng = random.Random(f"{seed} {self.name}")
        self._yet_to_work = set(kinds)

    def run(self):
        try:
            self._make_calls()
        finally:
            self._journal.note(Issued(self._first, next(self._numbers) - self._first))

    def _make_calls(self):
        while self._yet_to_work or not self._ending.is_set():
            time.sleep(self._rng.uniform(0, self.pause))
            self._call()

    def _call(self):
        raise NotImplementedError

    def _next_message(self, replies=0):
        """The number and the data of a message that asks for so many replies."""
        number = next(self._numbers)
        data = {"number": number, "replies": replies}
        if number % self.large_every == 2:
            size = int(2 ** self._rng.uniform(*_LARGE_EXPONENTS))
            data["padding"] = self._rng.randbytes(size // 2).hex()
            self._journal.note(LargeSent(number, handlers.checksum(data["padding"])))
        return number, data

    def _draw_timeout(self, usual):
        return _SHORT_TIMEOUT if self._rng.random() < 0.05 else usual

    def _draw_holder(self, role):
        """Its name one time in ten, and otherwise its id."""
        holder = self._rng.choice(plan.ROLES[role])
        return holder if self._rng.random() < 0.1 else plan.address(holder)

    def _settle(self, number, call, deadline, open_at, result):
        """``result`` is a receipt, an answer or an error. Returns whether it proves a store."""
        outcome = result.code if isinstance(result, CotalError) else "ok"
        receipt = result.receipt if isinstance(result, NoReplyError) else result
        seq = receipt.seq if isinstance(receipt, Receipt) else 0
        if outcome == "ok" or seq:
            stored = "yes"
        else:
            stored = "maybe" if _may_be_stored(call, result) else "no"
        if outcome == "ok" and (call != "agent_turn" or handlers.is_deferred(number)):
            self._yet_to_work.discard(call)
        if isinstance(result, UnknownPeerError):
            self._journal.note(NotFound(number, plan.address(result.name)))
        times = deadline, open_at, time.monotonic()
        self._journal.note(Settled(self._actor, number, call, outcome, stored, seq, *times))
        return stored == "yes"


def _may_be_stored(call, error):
    # An ask can fail, say by stop(), while its stored question waits for the answer.
    if call in QUESTION_CALLS:
        return not isinstance(error, NotSentError)
    return isinstance(error, OutcomeUnknownError)


class Sender(Caller):
    """Pipelines DMs and tasks at ``rate``, and goes on past the end until it has its ``quota``."""

    large_every = 5000

    def __init__(self, context, index, *, rate, quota):
        super().__init__(context, index, "unicast", "anycast")
        self._rate = rate
        self._quota = quota
        #: Each unsettled future's number, method and deadline.
        self._open = {}
        self._receipts = 0
        self._looked_at = 0.0

    def _make_calls(self):
        started = time.monotonic()
        while self._yet_to_work or self._receipts < self._quota or not self._ending.is_set():
            due = int((time.monotonic() - started) * self._rate) + 1 - self._receipts
            while len(self._open) < min(due, self._rate * _WINDOW) and self._call():
                pass
            self._collect()
        deadline = time.monotonic() + _TIMEOUT + _LONGEST_WAIT
        while self._open and time.monotonic() < deadline:
            self._collect()

    def _call(self):
        is_task = self._rng.random() < _TASK_SHARE
        call, to = ("anycast", "workers") if is_task else ("unicast", self._draw_holder("workers"))
        number, data = self._next_message()
        timeout = self._draw_timeout(_TIMEOUT)
        send = getattr(self._endpoint.futures, call)
        sent = number, call, time.monotonic() + timeout
        try:
            self._open[send(to, data=data, timeout=timeout)] = sent
        except CotalError as error:
            return self._settle(*sent, time.monotonic(), error)
        return True

    def _collect(self):
        # Polled, since a done-callback that runs late would not show that its future was late.
        time.sleep(_POLL)
        open_at = self._looked_at
        self._looked_at = time.monotonic()
        for future in [future for future in self._open if future.done()]:
            try:
                result = future.result()
            except CotalError as error:
                result = error
            self._receipts += self._settle(*self._open.pop(future), open_at, result)


class Poster(Caller):
    """Posts on one channel, and waits for each receipt, so that its posts have an order."""

    def __init__(self, context, index, channel):
        super().__init__(context, index, f"{channel}_post")
        self._channel = channel
        # The broker keeps 1,000 copies for a member, which must outlast two ack waits.
        self.pause = 0.8 if channel == "durable" else 0.1

    def _call(self):
        number, data = self._next_message()
        timeout = self._draw_timeout(_TIMEOUT)
        data["made_at"] = time.monotonic()
        deadline = data["made_at"] + timeout
        try:
            result = self._endpoint.multicast(self._channel, data=data, timeout=timeout)
        except CotalError as error:
            result = error
        self._settle(number, f"{self._channel}_post", deadline, time.monotonic(), result)


class Asker(Caller):
    """Asks one question at a time, of a role or of a holder, blocking or through a future."""

    def __init__(self, context, index, role):
        super().__init__(context, index, "ask", "ask_role")
        self._role = role

    def _call(self):
        is_task = self._rng.random() < 0.5
        call, to = ("ask_role", self._role) if is_task else ("ask", self._draw_holder(self._role))
        number, data = self._next_message(replies=self._rng.choice((1, 1, 1, 2)))
        timeout = self._draw_timeout(_ANSWER_TIMEOUT)
        deadline = time.monotonic() + timeout
        try:
            if number % 2:
                result = getattr(self._endpoint, call)(to, data=data, timeout=timeout)
            else:
                future = getattr(self._endpoint.futures, call)(to, data=data, timeout=timeout)
                result = future.result(timeout + _LONGEST_WAIT)
        except CotalError as error:
            result = error
        else:
            answer = result.data
            asked = to.removeprefix("local.")
            # Progress answers nothing.
            answers = answer["answers"] if answer["last"] else -1
            self._journal.note(Answered(number, answers, asked, result.sender.name))
            handlers.note_if_large(self._journal, number, answer)
        self._settle(number, call, deadline, time.monotonic(), result)


class TurnTaker(Caller):
    """Takes turns in conversations, each of which has one to four replies."""

    pause = 0.4

    def _take_turn(self, call, conversation, timeout):
        number, data = self._next_message(replies=self._rng.randint(1, 4))
        began = time.monotonic()
        deadline = began + timeout
        turn = None
        error = None
        seqs = []
        try:
            turn = conversation.send(data=data, timeout=timeout)
            for reply in turn.stream(max(0.001, deadline - time.monotonic())):
                seqs.append(read_seq(reply.seq)[0])
                handlers.note_if_large(self._journal, reply.data["answers"], reply.data)
        except CotalError as failure:
            error = failure
        self._settle(number, call, deadline, time.monotonic(), error)
        state = "failed" if error else "done" if turn.confirmed else "guessed"
        self._journal.note(TurnEnded(number, state, tuple(seqs), began, time.monotonic()))
        if turn and error and turn.cancel():
            self._journal.note(Withdrawn(number))


class PeerTurnTaker(TurnTaker):
    """Talks to the responders, by address and by role, in conversations that both askers share."""

    def __init__(self, context, index):
        super().__init__(context, index, "peer_turn")

    def _call(self):
        if self._rng.random() < 0.3:
            call = "role_turn"
            # A new one, since a conversation that has a holder sends it DMs in place of tasks.
            conversation = self._endpoint.conversation(role="responders")
        else:
            call = "peer_turn"
            conversation = self._endpoint.conversation(self._draw_holder("responders"), id="shared")
        self._take_turn(call, conversation, _TIMEOUT)


class AgentTurnTaker(TurnTaker):
    """Talks to the stand-in agent, which may have the other threads' questions open too."""

    def __init__(self, context, index, ack_wait):
        super().__init__(context, index, "agent_turn")
        # Its own question may wait for a redelivery, and so may another thread's before it.
        self._timeout = 2 * ack_wait + _LONGEST_WAIT

    def _call(self):
        conversation = self._endpoint.conversation(plan.address(plan.AGENT), id=self.name)
        self._take_turn("agent_turn", conversation, self._timeout)
