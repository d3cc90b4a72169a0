"""A notebook display that is redrawn in place while other cells run."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from time import monotonic
from typing import Any

from cotal_sync._runtime.threads import Latch
from cotal_sync.errors import CotalError

_INTERVAL = 0.5
_TICK = 0.1
#: After a redraw, a display waits this many times as long as the redraw took. A huge roster
#: therefore takes little time from the cell that is running.
_PAUSE_FACTOR = 20
_LONGEST_PAUSE = 10.0
_CLOSE_TIMEOUT = 3.0


class Source:
    """The content of a live view. A new view replaces any earlier view with the same title."""

    title: str
    #: Whether the content will never change again.
    is_finished = False

    def refresh(self) -> None:
        """Read the content again. After a ``CotalError`` the last content is shown as stale."""

    def html(self, notes: list[str], alert: str) -> str:
        raise NotImplementedError

    def close(self) -> None:
        pass


class LiveView:
    """A notebook display that updates itself, until ``close()`` or the endpoint's stop.

    The display of a turn or a batch also ends when that does.
    """

    def __init__(self, shell: Any, source: Source) -> None:
        self._shell = shell
        self._source = source
        # A cell that captures its output swaps the shell's publisher, and would swallow updates.
        self._publisher = shell.display_pub
        self._id = uuid.uuid4().hex
        self._closing = Latch()
        self._ended = Latch()
        self._html = self._render("")
        self._shown_in: int | None = None
        self._ipython_display_()

    @property
    def closed(self) -> bool:
        """Whether the display has stopped updating."""
        return self._ended.is_set

    def close(self) -> None:
        """Stop updating. The last picture stays, marked as no longer live."""
        self._closing.set()
        self._ended.wait(monotonic() + _CLOSE_TIMEOUT)

    def __enter__(self) -> LiveView:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LiveView of {self._source.title}>"

    def _ipython_display_(self) -> None:
        # IPython calls this again if the view is its cell's last value. Show it only once.
        if self._shown_in != self._shell.execution_count:
            self._shown_in = self._shell.execution_count
            self._publish(update=False)

    def _publish(self, *, update: bool) -> None:
        data = {"text/html": self._html, "text/plain": repr(self)}
        self._publisher.publish(data, transient={"display_id": self._id}, update=update)

    def _run(self, is_stopping: Callable[[], bool]) -> None:
        """Redraw until the view ends. This runs on a thread of the endpoint's."""
        due = monotonic() + _INTERVAL
        try:
            while not self._source.is_finished:
                if self._closing.wait(monotonic() + _TICK) or is_stopping():
                    why = "closed" if self._closing.is_set else "endpoint stopped"
                    self._draw(f"no longer live: {why}")
                    return
                if (began := monotonic()) >= due:
                    self._redraw()
                    pause = max(_INTERVAL, _PAUSE_FACTOR * (monotonic() - began))
                    due = monotonic() + min(pause, _LONGEST_PAUSE)
        finally:
            self._source.close()
            self._ended.set()

    def _redraw(self) -> None:
        try:
            self._source.refresh()
        except CotalError as error:
            self._draw(f"stale: {error}")
        else:
            self._draw("")

    def _draw(self, alert: str) -> None:
        html = self._render(alert)
        if html != self._html:
            self._html = html
            self._publish(update=True)

    def _render(self, alert: str) -> str:
        return self._source.html([] if alert or self._source.is_finished else ["live"], alert)
