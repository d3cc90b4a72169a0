"""Keeps users' log handlers off the loop thread, and out of endless loops.

A handler may block, hold a lock, or send through an endpoint. So a record that is made on the
loop thread, or while a loop is being made, is handled on another thread. And a message that
carries one of our records is never logged itself, or each record would cause the next.
"""

from __future__ import annotations

import logging
from contextvars import ContextVar

from cotal_sync._runtime.executor import Executor
from cotal_sync._runtime.threads import ThreadBackend, this_thread

_MAX_QUEUED = 50_000
#: Every logger that code on the loop thread writes to.
_LOGGERS = ("cotal_sync", "asyncio", "nats.aio.client", "aiohttp.client", "py.warnings")

#: Starts each record about a single message. A message whose content has this tag is not logged.
MESSAGE_TAG = "[cotal message]"

log = logging.getLogger("cotal_sync")
_in_message_record: ContextVar[bool] = ContextVar("cotal_in_message_record", default=False)


def log_message(content: str, template: str, *args: object) -> None:
    """Log a step of one message at DEBUG. ``content`` is only searched, and never logged."""
    if _in_message_record.get() or MESSAGE_TAG in content:
        return
    token = _in_message_record.set(True)
    try:
        log.debug(f"{MESSAGE_TAG} {template}", *args)
    finally:
        _in_message_record.reset(token)


def new_log_queue() -> Executor[logging.LogRecord]:
    """A queue whose thread exists only while it has records to handle."""
    queue = Executor("cotal-log", _handle, 1, ThreadBackend())
    queue.close()
    return queue


def _divert(record: logging.LogRecord) -> bool:
    queue = this_thread.log_queue
    if queue and queue.depth < _MAX_QUEUED:
        queue.submit(record)
    return queue is None


def _handle(record: logging.LogRecord) -> None:
    _in_message_record.set(str(record.msg).startswith(MESSAGE_TAG))
    try:
        logging.getLogger(record.name).handle(record)
    except Exception:
        # A handler has raised. This prints the traceback, as for one that fails to format.
        logging.Handler().handleError(record)


for _name in _LOGGERS:
    logging.getLogger(_name).addFilter(_divert)
