"""A batch's items: reading them, and making each one's question and its key in the store."""

from __future__ import annotations

import contextlib
import re
import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from datetime import datetime
from hashlib import sha256
from itertools import islice
from numbers import Real
from typing import Any

import msgspec
from cattrs import BaseConverter
from msgspec import Struct

from cotal_sync._arguments import check_function
from cotal_sync._batches import frames, ipc
from cotal_sync._runtime.fork_gate import lazy_property
from cotal_sync._session.manager import SessionManager
from cotal_sync._wire import jsontext, tables
from cotal_sync._wire.envelopes import Route
from cotal_sync._wire.jsontext import Json, type_name
from cotal_sync._wire.unstructure import copy_data, json_rows, to_plain
from cotal_sync.errors import UsageError

Prompt = str | Callable[[Any], str]
#: The levels of JSON around an item or an answer in a chunk, a durable copy's frame included.
DEPTH = 5
#: The bytes in an item's key.
KEY_SIZE = 16


class Job(Struct, frozen=True):
    """One batch's endpoint, items and checked options."""

    sessions: SessionManager
    route: Route
    id: str | None
    returns: Any
    schema: Json | None
    timeout: float
    retries: int
    concurrency: int | None
    items: Items

    def keys(self, positions: Sequence[int]) -> list[bytes]:
        """The keys of some items in the store. Without an ``id`` they are just positions."""
        if self.id is None:
            return [position.to_bytes(KEY_SIZE, "big") for position in positions]
        return self.items.keys(positions, jsontext.dump(self.schema))


class Items:
    """The items of one batch, each known by its position.

    An item's *question* is what is sent for it: its prompt, or else its JSON. An item that has no
    valid question has the error in its place.
    """

    def __init__(self, source: Any, prompt: Prompt | None, converter: BaseConverter | None) -> None:
        self.converter = converter
        self._pack = msgspec.msgpack.Encoder(enc_hook=self._to_plain).encode
        if isinstance(prompt, str):
            prompt = _Template(prompt).fill
        self._prompt = None if prompt is None else check_function(prompt, "prompt")
        #: The library of a frame or a column.
        self.library = frames.library_of(source) if tables.is_table(source) else None
        #: The frame or the column. None for other items, and if prompts are sent for its rows.
        self._table: Any = None
        #: The index of a pandas frame or column.
        self.index = getattr(source, "index", None) if self.library == "pandas" else None
        if tables.is_table(source):
            if not (tables.is_frame(type(source)) or tables.is_column(type(source))):
                raise TypeError(
                    f"items cannot be a {type_name(source)}; make it a pandas, polars or pyarrow "
                    "frame in memory, as with compute() or collect()"
                )
            if self._prompt:
                source = list(map(_with_whole_numbers, tables.rows_of(source)))
            else:
                self._table = frames.snapshot(source)
        elif isinstance(source, str | bytes | Mapping) or not isinstance(source, Iterable):
            raise TypeError(
                f"items must be a list, another iterable or a frame, not {type_name(source)}; "
                "ask_role() sends one item"
            )
        #: How many items there are. For an iterator, None until it has ended.
        self.total = len(source) if isinstance(source, Sized) else None
        #: How many items have been read.
        self.count = 0
        self._questions: dict[int, Any] = {}
        self._iterator: Iterator[Any] | None = None
        self._keys: list[bytes] = []
        #: By a question's digest: its last position so far, and how often it had come before.
        self._repeats: dict[bytes, tuple[int, int]] = {}
        if self.total is None:
            self._iterator = iter(source)
        elif self._table is None:
            # All at once, so that a prompt which does not fit is refused before anything is sent.
            self._questions = dict(enumerate(map(self._question, source)))

    @property
    def is_table(self) -> bool:
        """Whether the items are a frame or a column, and so can travel as Arrow."""
        return self._table is not None

    @lazy_property
    def arrow(self) -> Any:
        """The frame or the column as an Arrow table."""
        table = frames.to_arrow(self._table, frames.ITEM)
        ipc.check_shared_bytes(table)
        return table

    @lazy_property
    def has_arrow(self) -> bool:
        """Whether ``arrow`` can be had: pyarrow is installed, and can hold every column."""
        try:
            return self.is_table and self.arrow is not None
        except (TypeError, UsageError):
            return False

    def read(self, count: int) -> range:
        """Move on by up to ``count`` items, and return their positions."""
        first = self.count
        if self.total is not None:
            self.count = min(self.total, first + count)
            return range(first, self.count)
        # A generator that has raised looks exhausted, so keep the iterator only after a clean read.
        iterator, self._iterator = self._iterator, None
        if iterator is None:
            raise UsageError("the batch cannot go on, since its iterator failed or was interrupted")
        for item in islice(iterator, count):
            self._questions[self.count] = self._question(item)
            self.count += 1
        self._iterator = iterator
        if self.count < first + count:
            self.total = self.count
        return range(first, self.count)

    def questions(self, positions: Sequence[int]) -> list[Any]:
        """The questions of items that have been read, and have not been forgotten."""
        questions = self._questions if self._table is None else self._rows
        return [questions[position] for position in positions]

    def forget(self, positions: Sequence[int]) -> None:
        """Free the questions of items that have been answered."""
        for position in positions if self._questions else ():
            self._questions.pop(position, None)

    def keys(self, positions: Sequence[int], salt: bytes) -> list[bytes]:
        """The keys that identify some items in any run: digests of the salt and each question.

        So a stored answer is found even if its item has moved. Equal questions are numbered, and
        each gets an answer of its own.
        """
        unkeyed = range(len(self._keys), self.count)
        rows: Iterable[Any]
        if self.is_table and len(self._keys) < len(self._table):
            # Hashing a row's cells is far quicker than making its JSON first.
            names, rows = self._cells()
            rows = islice(rows, len(self._keys), None)  # Ctrl-C may have left some with keys.
            salt += _digest(self._encode(names))
        else:
            rows = self.questions(unkeyed) if unkeyed else ()
        digests = [sha256(salt + body).digest()[:KEY_SIZE] for body in map(self._encode, rows)]
        for position, digest in enumerate(digests, len(self._keys)):
            last, repeats = self._repeats.get(digest, (-1, -1))
            if last != position:  # Otherwise Ctrl-C struck after this item had been counted.
                repeats += 1
            self._repeats[digest] = position, repeats
            self._keys.append(_digest(b"%b %d" % (digest, repeats)) if repeats else digest)
        return [self._keys[position] for position in positions]

    def _encode(self, question: Any) -> bytes:
        """Bytes that differ between any two questions or rows that differ."""
        if isinstance(question, Exception):
            return b""
        try:
            return self._pack(question)
        except (TypeError, ValueError, OverflowError):  # A lone surrogate, say, or a huge integer.
            with contextlib.suppress(TypeError, ValueError):
                question = self._to_plain(question)
            return ascii(question).encode()

    def _to_plain(self, cell: Any) -> Any:
        """A plain value for msgpack to encode, in place of a cell whose type it does not know."""
        for base in (str, int, float):
            if isinstance(cell, base):  # Of a subclass, such as numpy's float64.
                return base(cell)
        # An array may hold what JSON cannot, and its repr leaves out the middle of a long array.
        if getattr(cell, "ndim", 0):
            return _with_utc_offsets(cell.tolist())
        return to_plain(cell, "item", DEPTH, self.converter)

    def _cells(self) -> tuple[list[str], Iterable[Any]]:
        """The table's column names, and all of its rows."""
        try:
            table = self._table
            columns = (
                tables.columns_of(table)
                if tables.is_frame(type(table))
                else {"": tables.cells_of(table)}
            )
        except ValueError:  # Python's own times cannot hold a column's nanoseconds.
            columns = self.arrow.to_pydict()
        return list(columns), zip(*map(_key_cells, columns.values()), strict=True)

    @lazy_property
    def _rows(self) -> list[Any]:
        """The table as JSON. A value that JSON cannot carry refuses the whole table."""
        return json_rows(self._table, self.converter)

    def _question(self, item: Any) -> Any:
        if self._prompt:
            return _render(self._prompt, item)
        try:
            # A copy, since a generator may change one dict and yield it again.
            return copy_data(item, "data", DEPTH, self.converter)
        except (TypeError, ValueError) as error:
            return error


def _key_cells(column: list[Any]) -> list[Any]:
    """A column's cells as they count in a key, where 2 is the same as 2.0.

    pandas makes floats of a whole column of integers when one row with a gap is added. The other
    rows must still be the same questions, or each would be paid for again.
    """
    column = list(_with_utc_offsets(column))
    if int not in set(map(type, column)):
        return column
    return [float(cell) if type(cell) is int and abs(cell) < 2**53 else cell for cell in column]


def _with_utc_offsets(value: Any) -> Any:
    """A value with each datetime in it as text, since msgpack would drop its UTC offset."""
    if isinstance(value, dict):
        return {name: _with_utc_offsets(each) for name, each in value.items()}
    if isinstance(value, list | tuple) and {datetime, dict, list, tuple} & set(map(type, value)):
        return list(map(_with_utc_offsets, value))
    return value.isoformat() if type(value) is datetime else value


class _WholeNumber(int):
    """A float's value as an integer, which still takes a float's formats, such as ``.3``."""

    def __format__(self, spec: str) -> str:
        try:
            return format(int(self), spec)
        except ValueError:
            return format(float(self), spec)


def _with_whole_numbers(row: Any) -> Any:
    """A row or a cell as a prompt gets it: 2.0 is 2, for the reason in ``_key_cells``."""
    if isinstance(row, dict):
        return {name: _with_whole_numbers(cell) for name, cell in row.items()}
    is_whole = isinstance(row, float) and row.is_integer() and abs(row) < 2**53
    return _WholeNumber(row) if is_whole else row


def as_text(question: Any) -> str:
    """A question as text for a model to read. A row has a line for each field with a value."""
    if isinstance(question, dict):
        fields = [(name, value) for name, value in question.items() if value is not None]
        return "\n".join(f"{name}: {_value_as_text(value)}" for name, value in fields)
    return "" if question is None else _value_as_text(question)


def _value_as_text(value: Any) -> str:
    return value if isinstance(value, str) else jsontext.to_text(value)


def _digest(data: bytes) -> bytes:
    return sha256(data).digest()[:KEY_SIZE]


def _render(prompt: Callable[[Any], Any], item: Any) -> str | Exception:
    """An item's prompt, or the error of an item that has none."""
    try:
        text = prompt(item)
    except _MissingValue as missing:
        return ValueError(f"the item has no value for {str(missing)!r}, so it was not sent")
    if text is not None and not isinstance(text, str):
        raise TypeError(f"prompt must return text, not {type_name(text)}")
    return text if text and text.strip() else ValueError("the item's prompt is empty")


class _MissingValue(Exception):
    """An item has None, NaN or NA in the field that this names."""


class _Template(string.Formatter):
    """A format string over an item's keys or public attributes. ``{item}`` is the whole item."""

    def __init__(self, text: str) -> None:
        self._text = text
        if all(field is None for _, field, _, _ in self.parse(text)):
            raise ValueError("the prompt has no {field}, so every item would get the same question")

    def fill(self, item: Any) -> str:
        return self.format(self._text, item)

    def get_field(self, field_name: str, args: Sequence[Any], kwargs: Any) -> Any:
        """A whole field, such as ``author.name`` or ``tags[0]``."""
        if "._" not in field_name:
            value, key = super().get_field(field_name, args, kwargs)
            if not callable(value):
                return _require_value(value, field_name), key
        raise ValueError(f"the prompt names {{{field_name}}}, which is private or is a method")

    def get_value(self, key: int | str, args: Sequence[Any], kwargs: Any) -> Any:
        """The first name in a field. For ``{}``, that is 0."""
        item, name = args[0], str(key)
        if isinstance(item, Mapping):
            if name in item:
                return _require_value(item[name], name)
        # itertuples() gives names such as _1 to columns, so those are not private.
        elif not re.match(r"_\D", name) and not callable(value := getattr(item, name, object)):
            return _require_value(value, name)
        if name in ("", "0", "item") or item is None:
            return _require_value(item, "item")
        has = f"the fields {list(item)}" if isinstance(item, Mapping) else "no such attribute"
        raise ValueError(
            f"the prompt names {{{name}}}, but an item of type {type_name(item)} has {has}; "
            "{item} stands for a whole item, and {{ for a brace"
        )


def _require_value(value: Any, field: str) -> Any:
    is_nan = isinstance(value, Real) and value != value
    if value is None or is_nan or tables.is_missing_type(type(value)):
        raise _MissingValue(field)
    return value
