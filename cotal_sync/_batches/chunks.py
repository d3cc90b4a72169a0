"""Chunks: tasks that hold many items, their replies, and the handlers that answer them.

A chunk is a task with one extension part, which has JSON ``values`` or an ``arrow`` table::

    {"kind": "cotal-sync.chunk", "budget": 0.25, "limit": 983040, "values": [1, "x", 3, 4]}

A worker begins no further item once ``budget`` seconds have passed, and sends no more answers than
fit in ``limit`` bytes. So its reply covers only the first ``count`` items, and the batch sends the
rest again. Each of those items has either an entry in ``errors`` or the next of the ``values``::

    {"kind": "cotal-sync.answers", "count": 3, "seconds": 0.3, "values": [2, 6],
     "errors": [{"offset": 1, "text": "the handler raised TypeError", "type": "TypeError"}]}

An error with no ``text`` asks the batch to send that item again alone, so that the handler's own
retries apply. A ``count`` of 0 says that the chunk was redelivered after a worker died, and was not
run.

While it is not known that all holders take frames, each row goes as a plain task. That task also
carries the row as a chunk, in a member of the envelope that only an ``on_frame`` worker reads.
"""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from cotal_sync._arguments import check_function
from cotal_sync._batches import frames, ipc
from cotal_sync._batches.items import DEPTH
from cotal_sync._runtime.executor import reject_deferred
from cotal_sync._session import invoking
from cotal_sync._wire import jsontext, names
from cotal_sync._wire.extensions import find_part
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.parts import DataPart
from cotal_sync._wire.shapes import read_as
from cotal_sync._wire.unstructure import copy_data, json_rows
from cotal_sync.delivery import Delivery
from cotal_sync.errors import BadMessageError

CHUNK = "cotal-sync.chunk"
ANSWERS = "cotal-sync.answers"
#: The key in a card's ``meta`` that says what a worker takes, and on how many threads.
CARD_KEY = "cotal-sync.batch"


class ChunkSupport(msgspec.Struct):
    """The entry under ``CARD_KEY`` in the card of a worker that takes chunks."""

    takes: Literal["items", "frames"]
    threads: Annotated[int, msgspec.Meta(ge=1)]


class Chunk(msgspec.Struct):
    """The part that holds a chunk's items. ``library`` is that of the frame they came from."""

    budget: float
    limit: int
    library: str | None = None
    values: list[Any] = []
    arrow: str | None = None


class ItemError(msgspec.Struct):
    """The failure of one item in a chunk."""

    offset: int
    text: str | None = None
    type: str | None = None


class Answers(msgspec.Struct):
    """The part that holds a worker's reply to a chunk."""

    count: int
    seconds: float = 0
    errors: list[ItemError] = []
    values: list[Any] = []
    arrow: str | None = None


def make_part(kind: str, fields: Json, values: Any) -> Json:
    """A part with some fields, and a list of JSON or an Arrow table."""
    if isinstance(values, list):
        return {"kind": kind, **fields, "values": values}
    return {"kind": kind, **fields, "arrow": ipc.write_table(values)}


def values_in(part: Chunk | Answers) -> Any:
    """A part's list of JSON, or its Arrow table."""
    return part.values if part.arrow is None else ipc.read_table(part.arrow)


def read_answers(reply: Delivery, most: int) -> tuple[Answers, Any]:
    """The checked reply to a chunk that had ``most`` items, and the reply's values."""
    try:
        answers = read_as(find_part(reply._envelope, ANSWERS), Answers)
        values = values_in(answers)
    except (ValueError, OSError) as error:
        raise BadMessageError(f"no reply to a chunk: {error}", reason="malformed-json") from None
    failed = {error.offset for error in answers.errors if 0 <= error.offset < answers.count}
    adds_up = len(failed) == len(answers.errors) == answers.count - len(values)
    if not adds_up or answers.count > most:
        raise BadMessageError("the reply to a chunk miscounts its items", reason="malformed-json")
    return answers, values


def write_content(part: Json) -> str:
    """The members of an envelope that has only this part."""
    if "arrow" not in part:
        return f'"parts":[{jsontext.to_text(part)}]'
    # Base64 holds nothing that JSON escapes, so a megabyte of it need not be searched for that.
    head = jsontext.to_text({key: value for key, value in part.items() if key != "arrow"})
    return f'"parts":[{head[:-1]},"arrow":"{part["arrow"]}"}}]'


class EncodedPart(Struct, frozen=True):
    """A part with some number of ``items``, and the envelope's ``content`` of ``size`` bytes."""

    items: int
    part: Json
    content: str
    size: int


def fit(count: int, make: Callable[[int], Json], limit: int) -> EncodedPart:
    """Make a part for as many of ``count`` items as fit in ``limit`` bytes, and at least one."""
    while True:
        part = make(count)
        content = write_content(part)
        size = len(content) if content.isascii() else len(jsontext.to_bytes(content))
        if size <= limit or count <= 1:
            return EncodedPart(count, part, content, size)
        count = max(1, int(count * limit / size * 0.9))


class UnsendableAnswer(ValueError):
    """A function's answer cannot be sent. The text is this package's, so the asker may read it."""


class ItemHandler:
    """The task handler behind ``on_item``. It answers chunks and plain tasks with ``func``."""

    takes: ClassVar[str] = "items"

    def __init__(self, function: Callable[[Any], Any]) -> None:
        #: Named as in ``functools.partial``, so that logs and notebooks see the user's function.
        self.func = check_function(function, "a handler")

    def __eq__(self, other: object) -> bool:
        """A handler equals the user's function, so that ``off(function)`` finds it."""
        return bool(self.func == getattr(other, "func", other))

    def __hash__(self) -> int:
        return hash(self.func)

    def card_meta(self, threads: int) -> dict[str, Any]:
        """The card's ``meta`` entries for a worker with this handler."""
        return {CARD_KEY: {"takes": self.takes, "threads": threads}}

    def __call__(self, task: Delivery) -> None:
        part = find_part(task._envelope, CHUNK)
        if self.takes == "frames":
            part = part or task._envelope.get(CHUNK)
        elif part and "arrow" in part:
            task.reply("this worker takes no frames")  # The batch then sends plain tasks.
            return
        if part:
            task.reply(parts=[self._answer_chunk(task, msgspec.convert(part, Chunk))])
            return
        item = task.data if find_part(task._envelope, "data") else task.text
        (answer,) = self._call(task, [item], None)
        if isinstance(answer, str):
            task.reply(answer)
        else:
            task.reply(parts=[DataPart(answer)])

    def _answer_chunk(self, task: Delivery, chunk: Chunk) -> Json:
        items = values_in(chunk)
        handler = task._attempt.handler
        may_be_retry = len(items) == 1 and handler and handler.retry_on
        if task.delivery_count > 1 and not may_be_retry:
            # A redelivery means that a worker died with this chunk. Running it again might kill
            # this worker too, so hand it back, and let the batch find the item at fault.
            return make_part(ANSWERS, {"count": 0}, [])
        began = monotonic()
        results = []
        errors: list[ItemError] = []
        done = 0
        # The function is called on spans of items, whose ends are on this stack. A span that raises
        # is split: if row 5 of 8 is bad, the spans are 0-8, 0-4, 4-8, 4-6, 4-5, 5-6, 6-8.
        span = max(1, len(items)) if self.takes == "frames" else 1
        ends = list(range(len(items), 0, -span))
        while ends and not (done and (monotonic() > began + chunk.budget or task.stopping)):
            try:
                results.append(self._call(task, items[done : ends[-1]], chunk.library))
            except BaseException as error:
                if ends[-1] - done > 1:
                    ends.append((done + ends[-1]) // 2)
                    continue
                if len(items) == 1 and _is_retried(task, error):
                    raise
                errors.append(_item_error(task, done, error))
            done = ends.pop()
        seconds = (monotonic() - began) / max(1, done)
        if results and chunk.arrow is not None:
            values = frames.join_tables(results)
        else:
            values = [answer for answers in results for answer in answers]

        def make(count: int) -> Json:
            failed = msgspec.to_builtins([error for error in errors if error.offset < count])
            fields = {"count": count, "seconds": seconds * count, "errors": failed}
            return make_part(ANSWERS, fields, values[: count - len(failed)])

        return fit(done, make, chunk.limit).part

    def _call(self, task: Delivery, items: Any, library: str | None) -> Any:
        """The answers to a span of items: a list of JSON for a list, and a table for a table."""
        answer = self.func(items[0])
        reject_deferred(answer, "the handler")
        # A copy, since the function may change the same object for the chunk's next item.
        try:
            return [copy_data(answer, "the answer", DEPTH, task._session.settings.converter)]
        except (TypeError, ValueError) as error:
            raise UnsendableAnswer(str(error)) from error


class FrameHandler(ItemHandler):
    """The task handler behind ``on_frame``, whose ``func`` gets a whole chunk as a frame."""

    takes = "frames"

    def __init__(self, function: Callable[[Any], Any], library: str | None) -> None:
        super().__init__(function)
        frames.load("pyarrow")
        if library is not None:
            frames.load(names.check_choice(library, "library", frames.LIBRARIES))
        self._library = library
        # glibc returns freed megabytes to the system until it has freed one larger block, so each
        # chunk would otherwise fault its pages in again. See M_MMAP_THRESHOLD in mallopt(3).
        bytes(2**24)

    def _call(self, task: Delivery, items: Any, library: str | None) -> Any:
        if library not in frames.LIBRARIES:
            library = frames.default_library()
        if isinstance(items, list):
            frame = frames.from_values(items, frames.ITEM, self._library or library)
        else:
            frame = frames.from_arrow(items, self._library or library)
        result = self.func(frame)
        try:
            table = frames.result_to_arrow(result, items)
            if not isinstance(items, list):
                return table
            converter = task._session.settings.converter
            return json_rows(frames.answers_in(table), converter, "the answer")
        except (TypeError, ValueError) as error:
            raise UnsendableAnswer(str(error)) from error


def _is_retried(task: Delivery, error: BaseException) -> bool:
    """Whether the handler's options give an item another attempt after this error."""
    handler = task._attempt.handler
    assert handler
    return handler.max_attempts != 1 and isinstance(error, handler.retry_on)


def _item_error(task: Delivery, offset: int, error: BaseException) -> ItemError:
    failure = invoking.report_failure(task._session, task._attempt, error)
    if _is_retried(task, error):
        return ItemError(offset)
    if isinstance(error, UnsendableAnswer):
        return ItemError(offset, str(error), type(error.__cause__).__name__)
    return ItemError(offset, failure.public_text, failure.exception_type)
