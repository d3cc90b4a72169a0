"""A stand-in for an LLM agent behind one of Cotal's connectors. A script plays the model."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NoReturn, get_args

from cotal_sync._arguments import check_flag, check_function
from cotal_sync._engine import now_ms
from cotal_sync._session.invoking import failure_observers
from cotal_sync._wire import names
from cotal_sync._wire.messages import Message, Receipt, Sender
from cotal_sync._wire.presence import Condition
from cotal_sync.delivery import Delivery
from cotal_sync.endpoint import CotalEndpoint
from cotal_sync.errors import CotalError, EndpointStoppedError, UsageError
from cotal_sync.testing._agent_messaging import AgentMessaging
from cotal_sync.testing._peers import Recorder
from cotal_sync.types import ConditionCode, LiveStatus

_STOP_TIMEOUT = 2.0
#: Seconds that a harness takes to begin a turn. Without any, two turns can share one stamp.
_BETWEEN_TURNS = 0.002

_log = logging.getLogger("cotal_sync")


class _TurnFailed(BaseException):
    """What ``fail()`` raises. It is no ``Exception``, so that a script does not catch it."""

    def __init__(self, condition: Condition) -> None:
        self.condition = condition


class AgentTurn:
    """One turn of a stand-in agent: the message that began it, and what the model can do."""

    def __init__(self, agent: StandInAgent, message: Message) -> None:
        self._agent = agent
        self._message = message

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
        try:
            return self._agent.say(self.sender.id, text, data=data)
        except UsageError:
            waiting = [each.id for each in self._agent._messaging.unanswered(self.sender.id)]
            if not waiting:
                raise
        chosen = self._message.id if self._message.id in waiting else waiting[0]
        return self._agent.say(self.sender.id, text, data=data, reply_to=chosen)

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
        return self._agent.say(self.sender.id, text, data=data, reply_to=self._message.id)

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

    @contextlib.contextmanager
    def _waiting(self, code: ConditionCode) -> Iterator[None]:
        self._agent._show_status("waiting")
        self._agent._show_condition(Condition(code, since=now_ms()))
        try:
            yield
        finally:
            self._agent._show_status("working")


Script = Callable[[AgentTurn], str | None]


def _default_script(turn: AgentTurn) -> str:
    turn.say("on it")
    return f"answer to: {turn.text}"


class StandInAgent(Recorder):
    """A stand-in for a connector's agent, made by ``LocalMesh.agent``.

    It takes one turn for each DM or task, one at a time and in order of arrival.
    """

    def __init__(
        self, endpoint: CotalEndpoint, script: Script | None, *, old_connector: bool = False
    ) -> None:
        super().__init__(endpoint)
        self._script = _default_script if script is None else check_function(script, "script")
        old_connector = check_flag(old_connector, "old_connector")
        self._messaging = AgentMessaging(endpoint, old_connector=old_connector)
        self._unread: deque[Message] = deque()
        self._changed = threading.Condition()
        self._stopping = False
        self._thread = threading.Thread(target=self._take_turns, name="cotal-agent", daemon=True)
        endpoint.on_dm(self._accept)
        if endpoint.card.role:
            endpoint.on_task(self._accept_task)
        # The status is the agent's own from the start, whatever its handlers are doing.
        endpoint.set_status("idle")
        endpoint.start()
        self._thread.start()

    @property
    def unanswered(self) -> list[Message]:
        """The messages that no DM has been tied to yet, oldest first."""
        return self._messaging.unanswered()

    def say(
        self, to: str, text: str | None = None, *, data: Any = None, reply_to: str | None = None
    ) -> Receipt:
        """Send a DM as the model would, during a turn or after it.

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
        return self._messaging.send(to, text, data, reply_to)

    def stop(self) -> None:
        """Go offline, even in the middle of a turn. DMs that it has not read get no turn."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        self.endpoint.stop(_STOP_TIMEOUT)

    def _accept(self, delivery: Delivery) -> Message:
        message = delivery.message
        self._messaging.note_arrival(message)
        self._record(delivery)
        with self._changed:
            self._unread.append(message)
            self._changed.notify_all()
        return message

    def _accept_task(self, delivery: Delivery) -> None:
        """Hold a task until its turn begins, which leaves the next ones for other holders."""
        message = self._accept(delivery)
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or message not in self._unread)
            if message in self._unread:
                delivery.nak()

    def _take_turns(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._stopping or self._unread)
                if self._stopping:
                    return
                message = self._unread.popleft()
                self._changed.notify_all()
            self._show_status("working")
            if failure := self._run_script(AgentTurn(self, message)):
                self._show_condition(failure)
            self._show_status("idle")
            if self._unread:
                time.sleep(_BETWEEN_TURNS)

    def _run_script(self, turn: AgentTurn) -> Condition | None:
        """Returns the condition that the turn failed with, if it did."""
        try:
            last_words = self._script(turn)
            if isinstance(last_words, str):
                turn.say(last_words)
        except _TurnFailed as failed:
            return failed.condition
        except BaseException as error:
            if not isinstance(error, EndpointStoppedError):
                _log.exception("the script of the stand-in agent %r raised", self.name)
                for observer in list(failure_observers):
                    observer(self.endpoint.space, error)
            return Condition("failed", since=now_ms())
        return None

    def _show_status(self, status: LiveStatus) -> None:
        with contextlib.suppress(CotalError):  # A connector's presence writes are best effort.
            self.endpoint.set_status(status)

    def _show_condition(self, condition: Condition) -> None:
        with contextlib.suppress(CotalError):
            self.endpoint.set_condition(condition)
