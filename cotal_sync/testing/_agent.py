"""A stand-in for an LLM agent behind one of Cotal's connectors. A script plays the model."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NoReturn, get_args

from cotal_sync._arguments import check_flag, check_function
from cotal_sync._engine import now_ms
from cotal_sync._session.invoking import failure_observers
from cotal_sync._wire import marks, names
from cotal_sync._wire.messages import Message, Receipt, Sender, read_message
from cotal_sync._wire.presence import Condition
from cotal_sync.delivery import Delivery
from cotal_sync.endpoint import CotalEndpoint
from cotal_sync.errors import (
    AmbiguousPeerError,
    CotalError,
    EndpointStoppedError,
    UnknownPeerError,
    UsageError,
)
from cotal_sync.testing._agent_events import EventWriter
from cotal_sync.testing._daemon_wire import as_javascript
from cotal_sync.testing._peers import Recorder
from cotal_sync.types import ConditionCode, LiveStatus

_STOP_TIMEOUT = 2.0
#: Seconds between two turns. With no pause, their statuses could get the same timestamp.
_BETWEEN_TURNS = 0.002

_log = logging.getLogger("cotal_sync")


class _TurnFailed(BaseException):
    """What ``fail()`` raises. It is no ``Exception``, so that a script does not catch it."""

    def __init__(self, condition: Condition) -> None:
        self.condition = condition


class AgentTurn:
    """One turn of a stand-in agent: the message that began it, and what the model can do.

    The script sees no note. If the message had one, what the script says is marked as it asks.
    """

    def __init__(self, agent: StandInAgent, message: Message, code: str | None) -> None:
        self._agent = agent
        self._message = message
        self._code = code
        self._is_deferred = False
        self._is_finished = False
        #: The text and the data that were said last. The agent repeats them if it is reminded.
        self._last_words: tuple[str | None, Any] | None = None

    @property
    def message(self) -> Message:
        """The DM or task that began the turn."""
        return self._message

    @property
    def text(self) -> str:
        """The message's text."""
        return self._message.text

    @property
    def data(self) -> Any:
        """The message's data, or None."""
        return self._message.data

    @property
    def sender(self) -> Sender:
        """Who sent the message."""
        return self._message.sender

    def say(self, text: str | None = None, *, data: Any = None) -> Receipt:
        """Send the sender a DM that names no message.

        It is tied to the sender's oldest unanswered message, which need not be this turn's, or
        to nothing if there is none. A connector refuses it while the unanswered messages have
        different context ids. Like a model, this then names one: the turn's, if it is among them.

        Args:
            text: The text of the DM.
            data: Data to send after the text.

        Returns:
            The receipt.

        Raises:
            UnknownPeerError: The connector is old, and the sender has no roster row.
        """
        return self._send(text, data)

    def reply(self, text: str | None = None, *, data: Any = None) -> Receipt:
        """Send the sender a DM that names this turn's message.

        Args:
            text: The text of the DM.
            data: Data to send after the text.

        Returns:
            The receipt.

        Raises:
            UsageError: A DM has been tied to the message already.
            UnknownPeerError: The connector is old, and the sender has no roster row.
        """
        return self._send(text, data, reply_to=self._message.id)

    def defer(self) -> None:
        """Leave the request unfinished when the script returns, as to wait for a colleague.

        The agent goes idle and takes other messages. Call ``finish()`` later, from any thread.
        """
        self._is_deferred = True

    def finish(self, text: str | None = None, *, data: Any = None) -> Receipt:
        """Send the request's last DM, which holds the answer. Returning a string does the same.

        Args:
            text: The text of the DM.
            data: Data to send after the text.

        Returns:
            The receipt.
        """
        return self._send(text, data, is_last=True)

    def write(self, text: str) -> None:
        """Add to the model's own output, which ``activity()`` shows and nobody is sent.

        Args:
            text: The next piece of text. It goes nowhere unless the agent has ``events=True``.
        """
        self._agent._events.write(names.check_text(text, "text"))

    def use_tool(self, name: str, arguments: Any = None) -> AbstractContextManager[None]:
        """Show a tool call in ``activity()`` during a block. An exception makes the call an error.

        Args:
            name: The tool's name.
            arguments: Its arguments, as JSON.

        Returns:
            A context manager.
        """
        return self._agent._events.tool_call(names.check_text(name, "name"), arguments)

    def wait_for_approval(self) -> AbstractContextManager[None]:
        """Show the agent as ``waiting``, with the condition ``approval``, during a block.

        Returns:
            A context manager. The agent is ``working`` again after it.
        """
        return self._waiting("approval")

    def wait_for_input(self) -> AbstractContextManager[None]:
        """Show the agent as ``waiting``, with the condition ``input``, during a block.

        Returns:
            A context manager. The agent is ``working`` again after it.
        """
        return self._waiting("input")

    def fail(self, code: ConditionCode = "failed", message: str | None = None) -> NoReturn:
        """End the turn now. The agent goes ``idle`` with a condition, and sends nothing.

        Args:
            code: Why the turn failed, such as ``rate_limit``.
            message: An explanation for people.

        Returns:
            Never.
        """
        names.check_choice(code, "code", get_args(ConditionCode))
        if message is not None:
            names.check_text(message, "message")
        raise _TurnFailed(Condition(code, message, since=now_ms()))

    def __repr__(self) -> str:
        return f"<AgentTurn from {names.quoted(self.sender.name)}: {names.quoted(self.text)}>"

    def _send(
        self, text: str | None, data: Any, reply_to: str | None = None, *, is_last: bool = False
    ) -> Receipt:
        if text is not None or data is not None:
            self._last_words = text, data
        elif not (is_last and self._code):
            raise ValueError("the message is empty: give text or data")
        if self._code:
            mark = f"[{self._code} done]" if is_last else f"[{self._code}]"
            text = mark if text is None else f"{mark} {names.check_text(text, 'text')}"
        receipt = self._agent._send(self.sender.id, text, data, reply_to, fallback=self._message.id)
        self._is_finished = self._is_finished or is_last
        return receipt

    def _end(self, returned: object, *, wants_json: bool) -> None:
        """Send what the script has returned, or else mark what it said last as the answer."""
        # A script such as `lambda turn: turn.say(...)` returns a value that is not its answer.
        is_value = returned is not None and not isinstance(returned, Receipt)
        if isinstance(returned, str):
            self._send(returned, None, is_last=not self._is_deferred)
        elif isinstance(returned, dict) or (wants_json and is_value):
            self._send(None, returned, is_last=not self._is_deferred)
        elif self._code and self._last_words and not (self._is_deferred or self._is_finished):
            self.finish()

    @contextlib.contextmanager
    def _waiting(self, code: ConditionCode) -> Iterator[None]:
        self._agent._show("waiting")
        self._agent._show(Condition(code, since=now_ms()))
        try:
            yield
        finally:
            self._agent._show("working")


Script = Callable[[AgentTurn], object]


def _default_script(turn: AgentTurn) -> str:
    turn.say("on it")
    return f"answer to: {turn.text}"


class StandInAgent(Recorder):
    """A stand-in for a connector's agent, made by ``LocalMesh.agent``.

    It takes one turn for each DM or task, one at a time and in order of arrival.
    """

    def __init__(
        self,
        endpoint: CotalEndpoint,
        script: Script | None,
        old_connector: bool,
        ignores_note: bool,
        events: bool,
    ) -> None:
        super().__init__(endpoint)
        self._script = _default_script if script is None else check_function(script, "script")
        self._old_connector = check_flag(old_connector, "old_connector")
        self._ignores_note = check_flag(ignores_note, "ignores_note")
        self._events = EventWriter(endpoint, is_on=check_flag(events, "events"))
        #: By message id, oldest first. An old connector remembers no message and no sender.
        self._unanswered: dict[str, Message] = {}
        #: The name that each sender last used, by its id.
        self._senders: dict[str, str] = {}
        self._sending = threading.Lock()
        self._unread: deque[Callable[[], Condition | None]] = deque()
        #: Each request's turn, by its code. Under None is the latest request that had no note.
        self._requests: dict[str | None, AgentTurn] = {}
        self._current: AgentTurn | None = None
        self._changed = threading.Condition()
        self._stopping = False
        self._thread = threading.Thread(target=self._take_turns, name="cotal-agent", daemon=True)
        endpoint.on_dm(self._accept)
        if endpoint.card.role:
            endpoint.on_task(self._accept_task)
        # Setting a status keeps the endpoint from showing `working` while its handlers run.
        endpoint.set_status("idle")
        endpoint.start()
        self._thread.start()

    @property
    def unanswered(self) -> list[Message]:
        """The messages that no DM has been tied to yet, oldest first."""
        return list(self._unanswered.values())

    def say(
        self, to: str, text: str | None = None, *, data: Any = None, reply_to: str | None = None
    ) -> Receipt:
        """Send a DM as the model would, during a turn or after it.

        It is marked only if the turn that is running began with a note from that peer.

        Args:
            to: A peer's id or name. It needs no roster row if it has written to the agent.
            text: The text of the DM.
            data: Data to send after the text.
            reply_to: The id of that peer's unanswered message. The default is its oldest.

        Returns:
            The receipt.

        Raises:
            UsageError: ``reply_to`` is answered already, or it is left out while the peer has
                unanswered messages with different context ids.
            UnknownPeerError: The agent knows no such peer.
            AmbiguousPeerError: Several peers have used the name.
        """
        turn = self._current
        is_to_asker = turn and turn._code and to in (turn.sender.id, turn.sender.name)
        if turn and is_to_asker and threading.current_thread() is self._thread:
            return turn._send(text, data, reply_to)
        return self._send(names.check_text(to, "to"), text, data, reply_to)

    def stop(self) -> None:
        """Go offline, even in the middle of a turn. DMs that it has not read get no turn."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        self.endpoint.stop(_STOP_TIMEOUT)

    def _accept(self, delivery: Delivery) -> Callable[[], Condition | None]:
        """Queue a message for the model, which reads it as JavaScript has parsed it."""
        raw = delivery._attempt.inbound.envelope
        message = read_message(as_javascript(marks.hide(raw)))
        if not self._old_connector:
            self._senders[message.sender.id] = message.sender.name
            if message.id:
                self._unanswered[message.id] = message
        if code := marks.code_in_reminder(raw):
            work: Callable[[], Condition | None] = partial(self._answer_reminder, message, code)
        else:
            self._record(delivery)
            code = marks.code_in_note(raw)
            # A note that asks for JSON ends with its schema.
            wants_json = bool(code and not read_message(raw).text.endswith(marks.note(code, None)))
            work = partial(self._run_script, message, code, wants_json)
        with self._changed:
            self._unread.append(work)
            self._changed.notify_all()
        return work

    def _accept_task(self, delivery: Delivery) -> None:
        """Hold a task until its turn begins, which leaves the next ones for other holders."""
        work = self._accept(delivery)
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or work not in self._unread)
            if work in self._unread:
                delivery.nak()

    def _take_turns(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._stopping or self._unread)
                if self._stopping:
                    return
                work = self._unread.popleft()
                self._changed.notify_all()
            self._show("working")
            self._events.begin_run()
            failure = work()
            self._events.end_run(failed=failure is not None)
            if failure:
                self._show(failure)
            self._show("idle")
            if self._unread:
                time.sleep(_BETWEEN_TURNS)

    def _run_script(self, message: Message, code: str | None, wants_json: bool) -> Condition | None:
        """Take a turn, and return the condition that it failed with, if it did."""
        turn = self._current = AgentTurn(self, message, None if self._ignores_note else code)
        self._requests[code] = turn
        try:
            turn._end(self._script(turn), wants_json=wants_json)
            return None
        except BaseException as error:
            turn._last_words = None
            if isinstance(error, _TurnFailed):
                return error.condition
            if not isinstance(error, EndpointStoppedError):
                _log.exception("the script of the stand-in agent %r raised", self.name)
                for observer in list(failure_observers):
                    observer(self.endpoint.space, error)
            return Condition("failed", since=now_ms())
        finally:
            self._current = None

    def _answer_reminder(self, reminder: Message, code: str) -> None:
        """Say a request's answer again, if it has one. The script is not called for that."""
        request = self._requests.get(code) or self._requests.get(None)
        if request is None:
            return
        if not self._ignores_note:
            request._code = code  # The request itself may have come with no note.
        if request._last_words and (request._is_finished or not request._is_deferred):
            with contextlib.suppress(CotalError):
                AgentTurn(self, reminder, request._code)._send(*request._last_words, is_last=True)

    def _show(self, change: LiveStatus | Condition) -> None:
        with contextlib.suppress(CotalError):  # A connector writes presence as best it can.
            if isinstance(change, Condition):
                self.endpoint.set_condition(change)
            else:
                self.endpoint.set_status(change)

    def _send(
        self, to: str, text: str | None, data: Any, reply_to: str | None, fallback: str = ""
    ) -> Receipt:
        """Send a DM. If it is unclear which message it answers, it answers ``fallback``."""
        peer_id = to if to in self._senders else self._resolve(to)
        with self._sending:
            answered = self._answered_by(peer_id, reply_to, fallback)
            if answered is None:
                return self.endpoint.unicast(peer_id, text, data=data)
            context_id = answered.context_id or None
            receipt = self.endpoint.unicast(
                peer_id, text, data=data, reply_to=answered.id, context_id=context_id
            )
            del self._unanswered[answered.id]
            return receipt

    def _answered_by(self, peer_id: str, reply_to: str | None, fallback: str) -> Message | None:
        """The message whose id and context id a DM to this peer carries."""
        waiting = {each.id: each for each in self.unanswered if each.sender.id == peer_id}
        oldest = next(iter(waiting.values()), None)
        if reply_to and not self._old_connector:
            if reply_to not in waiting:
                raise UsageError(
                    f"message {names.quoted(reply_to)} is not waiting for an answer: an agent can "
                    "tie only one DM to each message, so use say()"
                )
            return waiting[reply_to]
        if len({message.context_id for message in waiting.values()}) <= 1:
            return oldest
        if not fallback:
            raise UsageError(
                f"{len(waiting)} messages from this peer are waiting, with different context ids, "
                "so the DM must name the one that it answers: give reply_to"
            )
        return waiting.get(fallback, oldest)

    def _resolve(self, to: str) -> str:
        """The id of a peer in the roster, or of an earlier sender that has no roster row."""
        rows = {row.card.id: row for row in self.endpoint.roster() if row.card.id != self.id}
        if to in rows:
            return to
        name = names.fold(names.trim(to))
        named = [row for row in rows.values() if names.fold(row.card.name) == name]
        named = [row for row in named if row.status != "offline"] or named
        senders = [key for key, used in self._senders.copy().items() if names.fold(used) == name]
        matches = [row.card.id for row in named] + [key for key in senders if key not in rows]
        if not matches:
            raise UnknownPeerError(f"the agent knows no peer {names.quoted(to)}", name=to)
        if len(matches) > 1:
            message = f"the agent knows {len(matches)} peers called {names.quoted(to)}"
            raise AmbiguousPeerError(
                f"{message}; address one by its id", name=to, candidates=tuple(named)
            )
        return matches[0]
