"""The sends and asks in the form that returns a future."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from cotal_sync._arguments import deadline_after
from cotal_sync._config.options import ASK_TIMEOUT
from cotal_sync._session import services
from cotal_sync._session.manager import SessionManager
from cotal_sync._wire.envelopes import (
    Parts,
    Recipient,
    Route,
    check_message_id,
    clean_mentions,
    route_to,
)
from cotal_sync._wire.messages import Receipt
from cotal_sync._wire.services.values import Target
from cotal_sync.delivery import Delivery
from cotal_sync.values import ServiceDescription


class Futures:
    """An endpoint's sends and asks, each returning a ``concurrent.futures.Future`` at once.

    A call blocks only while 10,000 futures, or 64 MiB of them, are unsettled.
    ``cancel()`` works until the message is written, and then it is never sent.
    """

    def __init__(self, sessions: SessionManager) -> None:
        self._sessions = sessions

    def multicast(
        self,
        channel: str,
        text: str | None = None,
        *,
        data: Any = None,
        parts: Parts | None = None,
        mentions: Iterable[str] | None = None,
        reply_to: str | None = None,
        context_id: str | None = None,
        message_id: str | None = None,
        timeout: float | None = None,
    ) -> Future[Receipt]:
        """Like ``CotalEndpoint.multicast``, whose arguments it takes, but without waiting.

        Returns:
            A future for the receipt, or for the error. A bad argument raises at the call.
        """
        route = route_to("channel", channel)
        mentioned = clean_mentions(mentions)
        content = self._sessions.write_content(text, data, parts, reply_to, context_id, mentioned)
        return self._send(route, content, mentioned, message_id, timeout)

    def unicast(
        self,
        to: Recipient,
        text: str | None = None,
        *,
        data: Any = None,
        parts: Parts | None = None,
        reply_to: str | None = None,
        context_id: str | None = None,
        message_id: str | None = None,
        timeout: float | None = None,
    ) -> Future[Receipt]:
        """Like ``CotalEndpoint.unicast``, whose arguments it takes, but without waiting.

        Returns:
            A future for the receipt, or for the error. A bad argument raises at the call.
        """
        content = self._sessions.write_content(text, data, parts, reply_to, context_id)
        return self._send(route_to("dm", to), content, (), message_id, timeout)

    def anycast(
        self,
        role: str,
        text: str | None = None,
        *,
        data: Any = None,
        parts: Parts | None = None,
        reply_to: str | None = None,
        context_id: str | None = None,
        message_id: str | None = None,
        timeout: float | None = None,
    ) -> Future[Receipt]:
        """Like ``CotalEndpoint.anycast``, whose arguments it takes, but without waiting.

        Returns:
            A future for the receipt, or for the error. A bad argument raises at the call.
        """
        content = self._sessions.write_content(text, data, parts, reply_to, context_id)
        return self._send(route_to("anycast", role), content, (), message_id, timeout)

    def ask(
        self,
        to: Recipient,
        text: str | None = None,
        *,
        data: Any = None,
        parts: Parts | None = None,
        reply_to: str | None = None,
        returns: Any = None,
        timeout: float | None = ASK_TIMEOUT,
    ) -> Future[Delivery]:
        """Like ``CotalEndpoint.ask``, whose arguments it takes, but without waiting.

        Returns:
            A future for the answer, or for the error. A bad argument raises at the call.
        """
        content = self._sessions.write_content(text, data, parts, reply_to)
        return self._ask(route_to("dm", to), content, returns, timeout)

    def ask_role(
        self,
        role: str,
        text: str | None = None,
        *,
        data: Any = None,
        parts: Parts | None = None,
        reply_to: str | None = None,
        returns: Any = None,
        timeout: float | None = ASK_TIMEOUT,
    ) -> Future[Delivery]:
        """Like ``CotalEndpoint.ask_role``, whose arguments it takes, but without waiting.

        Returns:
            A future for the answer, or for the error. A bad argument raises at the call.
        """
        content = self._sessions.write_content(text, data, parts, reply_to)
        return self._ask(route_to("anycast", role), content, returns, timeout)

    def describe_service(
        self, service: str, *, instance: str | None = None, timeout: float | None = None
    ) -> Future[ServiceDescription]:
        """Like ``CotalEndpoint.describe_service``, whose arguments it takes, but without waiting.

        Returns:
            A future for the description, or for the error. A bad argument raises at the call.
        """
        return services.describe(self._sessions, service, instance, timeout).start()

    def invoke_service(
        self,
        service: str,
        command: str,
        args: Any = None,
        *,
        target: Target | None = None,
        instance: str | None = None,
        timeout: float | None = None,
    ) -> Future[Any]:
        """Like ``CotalEndpoint.invoke_service``, whose arguments it takes, but without waiting.

        Returns:
            A future for the reply's data, or for the error. A bad argument raises at the call.
        """
        call = services.invoke(self._sessions, service, command, args, target, instance, timeout)
        return call.start()

    def _send(
        self,
        route: Route,
        content: str,
        mentions: tuple[str, ...],
        message_id: str | None,
        timeout: float | None,
    ) -> Future[Receipt]:
        message_id = check_message_id(message_id)
        deadline = self._sessions.deadline(timeout)
        session = self._sessions.connected(deadline)
        return session.send_later(route, content, mentions, deadline, message_id)

    def _ask(
        self, route: Route, content: str, returns: Any, timeout: float | None
    ) -> Future[Delivery]:
        deadline = deadline_after(timeout, ASK_TIMEOUT)
        return self._sessions.connected(deadline).ask_later(route, content, deadline, returns)
