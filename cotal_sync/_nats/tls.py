"""The TLS context of an endpoint, wrapped so that a fork cannot interrupt OpenSSL."""

from __future__ import annotations

import ssl
from typing import Any

from cotal_sync._runtime.fork_gate import delay_forks


class Tls:
    """An endpoint's TLS state, which all of its connections share.

    ``option`` is the user's ``tls=``: a context, or whether TLS is required.
    """

    def __init__(self, option: bool | ssl.SSLContext = False) -> None:
        self.required = bool(option)
        #: Whether the last broker expected the TLS handshake before it sent its greeting.
        self.handshake_first = False
        self._context = option if isinstance(option, ssl.SSLContext) else None

    def context(self) -> ssl.SSLContext:
        """A context for one connection, whose calls into OpenSSL delay forks."""
        with delay_forks():
            # Loading the system's certificate authorities is slow and takes much memory, so
            # every reconnect uses the same context.
            inner = self._context = self._context or ssl.create_default_context()
            # The wrapper is empty and cheap. It is made now because gevent may have replaced the
            # class, and asyncio refuses an instance of the earlier one.
            wrapper = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

        def wrap_bio(*args: Any, **options: Any) -> Any:
            with delay_forks():
                return _ForkSafeSslObject(inner.wrap_bio(*args, **options))

        wrapper.wrap_bio = wrap_bio  # type: ignore[method-assign]
        return wrapper


class _ForkSafeSslObject:
    """An ``SSLObject`` whose calls into OpenSSL delay forks."""

    def __init__(self, inner: ssl.SSLObject) -> None:
        self._inner = inner
        for name in ("do_handshake", "read", "write", "unwrap"):
            setattr(self, name, delay_forks()(getattr(inner, name)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)
