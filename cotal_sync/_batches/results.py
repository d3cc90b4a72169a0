"""What became of a batch's items: as answers one by one, and as a frame."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from functools import partial
from itertools import chain, repeat
from typing import Any

import narwhals
from cattrs import BaseConverter
from msgspec import Struct

from cotal_sync._batches import frames
from cotal_sync._batches.items import DEPTH, Items, Job
from cotal_sync._wire.extensions import find_part
from cotal_sync._wire.jsontext import Json
from cotal_sync._wire.messages import Message, read_message
from cotal_sync._wire.schema import json_in
from cotal_sync._wire.structure import data_as
from cotal_sync._wire.unstructure import to_plain, write_data
from cotal_sync.delivery import Delivery
from cotal_sync.errors import DataMismatchError

_DETAILS = ("error", "peer", "attempts", "seconds")
_UNTYPED = object()


class Result(Struct):
    """The outcome of some items of one task: either their answers, or one item's error."""

    #: Empty for an error whose item has been asked again.
    positions: Sequence[int]
    attempts: int = 0
    #: The time for one item.
    seconds: float | None = None
    peer: str | None = None
    reply: Delivery | None = None
    #: The answers in the reply to a chunk, as a list of JSON or an Arrow table.
    values: Any = None
    #: The answers as the batch's ``returns`` type.
    typed: list[Any] | None = None
    error: Exception | None = None

    def plain_values(self) -> list[Any]:
        """Each item's answer: its data, or else its text."""
        assert self.reply
        if self.values is None:
            return [self.reply.data if find_part(self.reply._envelope, "data") else self.reply.text]
        if isinstance(self.values, list):
            return self.values
        return list(frames.answers_in(self.values).to_pylist())

    def read_as(self, job: Job) -> list[Any]:
        """Each answer as the batch's ``returns`` type. Raises DataMismatchError."""
        assert self.reply and job.schema is not None
        typed = []
        for answer in self.plain_values():
            try:
                typed.append(_read_answer(answer, job))
            except DataMismatchError:
                if not isinstance(answer, str) or find_part(self.reply._envelope, "data"):
                    raise
                # Text that does not fit as it stands is read as JSON, as ask() reads it.
                typed.append(_read_answer(json_in(answer, job.schema), job))
        return typed

    def answers(self) -> Iterator[tuple[int, Any]]:
        """Each item's position, with its ``Delivery`` or its error."""
        answers: list[Any]
        if self.error or self.reply is None:
            answers = [self.error] * len(self.positions)
        elif self.values is None and self.typed is None:
            answers = [self.reply]
        else:
            values = self.plain_values()
            kind = _TypedAnswer if self.values is None else _ChunkAnswer
            typed = self.typed or repeat(_UNTYPED)
            answers = list(map(partial(kind, self.reply), values, typed))
        return zip(self.positions, answers, strict=True)


def _read_answer(answer: Any, job: Job) -> Any:
    try:  # An Arrow table holds more than JSON does: dates, but also bytes and infinities.
        plain = write_data(answer, "data", DEPTH, None)
    except (TypeError, ValueError) as error:
        raise DataMismatchError(str(error), path="data") from None
    return data_as(plain, job.returns, converter=job.items.converter)


class _TypedAnswer(Delivery):
    """A reply whose ``value`` is its answer as the batch's ``returns`` type."""

    __slots__ = ("_plain", "_reply", "_typed")

    def __init__(self, reply: Delivery, plain: Any, typed: Any) -> None:
        self._reply = reply
        self._plain = plain
        self._typed = typed

    def __getattr__(self, name: str) -> Any:
        # A batch makes one of these for each item, so the base class's slots are left unset.
        return getattr(self._reply, name)

    @property
    def value(self) -> Any:
        return self._reply.value if self._typed is _UNTYPED else self._typed


class _ChunkAnswer(_TypedAnswer):
    """One item's share of the reply to a chunk, which reads like the reply to a plain task."""

    __slots__ = ()

    @property
    def text(self) -> str:
        return self._plain if isinstance(self._plain, str) else ""

    @property
    def data(self) -> Any:
        return None if isinstance(self._plain, str) else self._plain

    @property
    def message(self) -> Message:
        kind = "text" if isinstance(self._plain, str) else "data"
        return read_message(self._envelope | {"parts": [{"kind": kind, kind: self._plain}]})


def make_frame(results: list[Result], job: Job) -> Any:
    """A frame with a row for each item. Every item must be in one of the results."""
    items = job.items
    library = items.library or frames.default_library()
    results = sorted((each for each in results if each.positions), key=lambda r: r.positions[0])
    answered = [result for result in results if result.error is None]
    if not answered and (fields := _field_names(job.schema or {})):
        native = frames.from_columns({name: [None] * items.count for name in fields}, library)
    else:
        native = _answer_frame(answered, items, library)
    answers = narwhals.from_native(native, eager_only=True)
    answers = answers.rename({name: f"answer_{name}" for name in _DETAILS if name in answers})
    errors = [each.error and f"{type(each.error).__name__}: {each.error}" for each in results]
    columns = {name: [getattr(result, name) for result in results] for name in _DETAILS}
    details = narwhals.from_native(frames.from_columns(columns | {"error": errors}, library))
    details = narwhals.maybe_reset_index(details[_result_numbers(results, items.count)])
    frame = narwhals.concat([answers, details], how="horizontal").to_native()
    return frame if items.index is None else frame.set_axis(items.index)


def _are_in_order(results: list[Result], count: int) -> bool:
    """Whether results, sorted by their first items, cover ``count`` items in unbroken runs."""
    are_runs = all(isinstance(each.positions, range) for each in results)
    return are_runs and sum(len(each.positions) for each in results) == count


def _result_numbers(results: list[Result], count: int) -> Any:
    """For each item, the number of its result."""
    if results and _are_in_order(results, count) and (numpy := sys.modules.get("numpy")):
        return numpy.arange(len(results)).repeat([len(each.positions) for each in results])
    numbers = [0] * count
    for number, result in enumerate(results):
        for position in result.positions:
            numbers[position] = number
    return numbers


def _field_names(schema: Json) -> list[str]:
    """The fields of the class that a schema describes, if it describes one."""
    if "$ref" in schema:
        schema = schema["$defs"][schema["$ref"].rpartition("/")[2]]
    return list(schema.get("properties", ()))


def _answer_frame(results: list[Result], items: Items, library: str) -> Any:
    """The answers' own columns, with a row of missing values for each item that failed."""
    # For each item, the number of its answer among all the answers. None if that is its position.
    rows: list[int | None] | None = None
    if not _are_in_order(results, items.count):
        rows = [None] * items.count
        for row, position in enumerate(chain.from_iterable(each.positions for each in results)):
            rows[position] = row
    if results and all(not isinstance(each.values, list | None) for each in results):
        # Chunks whose columns or labels have different types are joined as Python values instead.
        with contextlib.suppress(frames.load("pyarrow").ArrowException, TypeError, ValueError):
            table = frames.join_tables([result.values for result in results])
            return frames.from_arrow(table if rows is None else table.take(rows), library)
    values = [value for result in results for value in _cells(result, items.converter)]
    if rows is not None:
        values = [None if row is None else values[row] for row in rows]
    return frames.from_values(values, frames.ANSWER, library)


def _cells(result: Result, converter: BaseConverter | None) -> list[Any]:
    """Each answer, as a dict of its fields or as one value.

    A typed answer has its defaults filled in, and keeps its dates, times and decimals.
    """
    if result.typed is None:
        return result.plain_values()
    kept = date, time, timedelta, Decimal
    cell: Any
    cells = []
    for value in result.typed:
        cell = value if isinstance(value, kept) else to_plain(value, "value", DEPTH, converter)
        for name in cell if isinstance(cell, dict) else ():
            if isinstance(field := getattr(value, name, None), kept):
                cell[name] = field
        cells.append(cell)
    return cells
