"""Notices a sibling process that shares this endpoint's inbox and not its store."""

from __future__ import annotations

import math
from time import monotonic

from cotal_sync._engine.receiving.store_queue import StoreQueue

#: Seconds after an ask by which its process has recorded its fingerprint in its store.
RECORDED_WITHIN = 2.5
_REPORTED_FOR = 300.0
_MOST_REMEMBERED = 10
_PROBLEM = (
    "another process has this identity and a different store, so DMs and replies can be stranded "
    "in one of them; give them all the same store="
)


class OtherStores:
    """The evidence, from siblings' messages, that one of them uses a different store.

    A sibling's turns and probes name its store by the *scope*, which only one store has. Its quick
    asks use no store, and carry only a *fingerprint* of the path. Two paths may lead to one file,
    so an unknown fingerprint counts only if its process fails to record it in our store.
    """

    def __init__(self, queue: StoreQueue) -> None:
        self._queue = queue
        #: Each scope that a sibling has named, with when that last happened.
        self._scopes: dict[str, float] = {}
        #: The fingerprints that are being looked up in our store, each since when.
        self.fingerprints: dict[str, float] = {}
        self._found_at = -math.inf

    def note_found(self) -> None:
        """A sibling is known to use a different store."""
        self._found_at = monotonic()

    def note_scope(self, scope: object) -> None:
        """A sibling has named its store, which may be ours or a different one."""
        if type(scope) is str and len(self._scopes) < _MOST_REMEMBERED:
            if scope not in self._scopes:
                self._queue.exchange_soon()  # Our own store may have been created since we looked.
            self._scopes[scope] = monotonic()

    def note_fingerprint(self, fingerprint: str) -> None:
        if len(self.fingerprints) < _MOST_REMEMBERED:
            self.fingerprints.setdefault(fingerprint, monotonic())
            self._queue.refresh()

    def check_fingerprints(self) -> None:
        """Judge the fingerprints whose processes have had time to record them."""
        queue = self._queue
        for fingerprint, since in list(self.fingerprints.items()):
            if monotonic() - since > RECORDED_WITHIN:
                del self.fingerprints[fingerprint]
                if queue.available and queue.state and fingerprint in queue.state.strangers:
                    self.note_found()

    def problem(self) -> str | None:
        since = monotonic() - _REPORTED_FOR
        self._scopes = {scope: at for scope, at in self._scopes.items() if at > since}
        state = self._queue.state
        has_other_scope = state is not None and bool(self._scopes.keys() - {state.scope})
        return _PROBLEM if has_other_scope or self._found_at > since else None
