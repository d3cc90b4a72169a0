"""An Arrow table as text for a message: its IPC stream, in base64.

A stream that LZ4 makes smaller is sent as its length, in four bytes, and then an LZ4 frame. A plain
stream begins with 0xFFFFFFFF, which is no such length.

A peer's stream is validated before use. It is also refused if its few bytes stand for a huge table,
which would exhaust the memory of whoever made a frame or Python values of it.
"""

from __future__ import annotations

import struct
from typing import Any

from cotal_sync._batches.frames import load

#: The most bytes in a stream that is sent compressed.
_LONGEST_STREAM = 2**22
_PLAIN_STREAM = b"\xff" * 4
#: The most values in a peer's table, over all columns: one for each bit of the longest stream.
_MOST_VALUES = 8 * _LONGEST_STREAM
#: The most bytes in a peer's table, once each value has a copy of the bytes that it shares.
_MOST_BYTES = 2**28
#: The most characters of shared data, such as categories, that each chunk of 1 MiB may repeat.
_MOST_SHARED = 900_000
#: The types in which any value may refer to any part of a child array.
_SHARING_TYPES = ("dictionary", "list_view", "large_list_view", "run_end_encoded", "dense_union")


def write_table(table: Any) -> str:
    arrow = load("pyarrow")
    sink = arrow.BufferOutputStream()
    with arrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    stream = sink.getvalue()
    # Measured floats seldom compress, so try a small sample before compressing the whole stream.
    sample = stream[len(stream) // 2 :][:8192]
    if len(stream) <= _LONGEST_STREAM and len(arrow.compress(sample, "lz4")) < 0.8 * len(sample):
        stream = struct.pack("<I", len(stream)) + arrow.compress(stream, "lz4", asbytes=True)
    return str(load("pybase64").b64encode_as_string(stream))


def read_table(text: str) -> Any:
    """The table that a peer's ``write_table`` wrote. Raises ValueError or OSError."""
    arrow = load("pyarrow")
    stream = load("pybase64").b64decode(text, validate=True)
    try:
        if not stream.startswith(_PLAIN_STREAM):
            (length,) = struct.unpack_from("<I", stream)
            if length > _LONGEST_STREAM:
                raise ValueError(f"the Arrow stream has more than {_LONGEST_STREAM} bytes")
            stream = arrow.decompress(memoryview(stream)[4:], length, "lz4", asbytes=True)
        _check_headers(stream)
        table = arrow.ipc.open_stream(stream).read_all()
        # Reading has copied nothing. Full validation visits every value, so it comes last.
        table.validate()
        if _unshared_table_size(table) > _MOST_BYTES:
            raise ValueError(f"the Arrow table would take more than {_MOST_BYTES} bytes")
        table.validate(full=True)
    except (struct.error, EOFError, arrow.ArrowException) as error:
        raise ValueError(f"the Arrow stream is malformed: {error}") from None
    return table


def most_rows(table: Any) -> int:
    """How many of a table's rows can be compressed together, and stay within a peer's limits."""
    fullness = max(
        table.nbytes / _LONGEST_STREAM,
        len(table) * table.num_columns / _MOST_VALUES,
        _unshared_table_size(table) / _MOST_BYTES,
    )
    return int(0.75 * len(table) / fullness) if fullness else 1  # A margin for uneven rows.


def check_shared_bytes(table: Any) -> None:
    """Refuse a table whose rows share so many bytes that they would fill every chunk.

    However few rows a slice has, it is written with all of a column's categories, and with all the
    text that a column of views points into.
    """
    kinds = list(map(str, table.schema.types))
    sharing = [n for n, kind in enumerate(kinds) if "dictionary<" in kind or "_view" in kind]
    if sharing and len(write_table(table.select(sharing).slice(0, 1))) > _MOST_SHARED:
        name = table.column_names[max(sharing, key=lambda n: table.column(n).nbytes)]
        raise TypeError(
            f"the frame cannot travel as Arrow: all the categories or viewed text of column "
            f"{name!r} would go with every chunk, and are too large; cast it to plain strings"
        )


def _check_headers(stream: bytes) -> None:
    """Refuse compressed buffers, buffers that overlap, and too many values (a null takes no bytes).

    pyarrow shows none of those before it has decoded the stream. So this reads the headers, whose
    fields are numbered as in Arrow's Message.fbs.
    """
    ipc = load("pyarrow").ipc
    values = size = 0
    for message in ipc.MessageReader.open_stream(stream):
        if message.type not in ("record batch", "dictionary"):
            continue
        header = message.metadata.to_pybytes()
        batch = _follow_field(header, struct.unpack_from("<I", header)[0], 2)  # Message.header
        if message.type == "dictionary":
            batch = _follow_field(header, batch, 1)  # DictionaryBatch.data
        # Before V5, compression was declared elsewhere than in RecordBatch.compression.
        if message.metadata_version != ipc.MetadataVersion.V5 or _follow_field(header, batch, 3):
            raise ValueError("the Arrow stream must be of version 5, and not compressed")
        lengths = _read_pairs(header, batch, 1)[::2]  # RecordBatch.nodes: length, null count.
        if not lengths:
            raise ValueError("the Arrow stream has no columns")
        values += sum(lengths)
        size += sum(_read_pairs(header, batch, 2)[1::2])  # RecordBatch.buffers: offset, length.
        if values > _MOST_VALUES:
            raise ValueError(f"the Arrow table has more than {_MOST_VALUES} values")
        if size > len(stream):
            raise ValueError("the Arrow stream has buffers that overlap")


def _follow_field(buffer: bytes, table: int, number: int) -> int:
    """The position that a field of a FlatBuffers table points to, or 0 if the field is absent."""
    vtable = table - struct.unpack_from("<i", buffer, table)[0]
    slot = 4 + 2 * number
    if slot >= struct.unpack_from("<H", buffer, vtable)[0]:
        return 0
    (offset,) = struct.unpack_from("<H", buffer, vtable + slot)
    return int(offset and table + offset + struct.unpack_from("<I", buffer, table + offset)[0])


def _read_pairs(buffer: bytes, table: int, number: int) -> tuple[int, ...]:
    """The numbers in a field that is a vector of pairs of 64-bit integers, flattened."""
    vector = _follow_field(buffer, table, number)
    count = vector and struct.unpack_from("<I", buffer, vector)[0]
    return struct.unpack_from(f"<{2 * count}Q", buffer, vector + 4)


def _unshared_table_size(table: Any) -> int:
    is_primitive = load("pyarrow").types.is_primitive
    numbers = [number for number, kind in enumerate(table.schema.types) if not is_primitive(kind)]
    return sum(_unshared_size(array) for number in numbers for array in table.column(number).chunks)


def _unshared_size(array: Any) -> int:
    """An upper estimate of an array's bytes, if no two of its values shared any.

    A million rows of one category of a kilobyte take a megabyte in Arrow, and a gigabyte as text.
    """
    arrow = load("pyarrow")
    while isinstance(array, arrow.ExtensionArray):
        array = array.storage
    name = str(array.type).partition("<")[0]
    if name in ("string_view", "binary_view") and len(array):
        # Each view is 16 bytes, and begins with its value's length.
        views = memoryview(array.buffers()[1])[16 * array.offset :][: 16 * len(array)]
        return sum(16 + length for (length,) in struct.iter_unpack("<I12x", views))
    if name == "dictionary":
        entries = array.dictionary
        if str(entries.type).removeprefix("large_") in ("string", "binary"):
            entries.validate(full=True)
            compute = load("pyarrow.compute")
            used = compute.sum(compute.binary_length(entries).take(array.indices), min_count=0)
            return int(used.as_py() + entries.get_total_buffer_size())
        if arrow.types.is_primitive(entries.type):
            return 8 * len(array)
        children = [entries]
    elif hasattr(array, "values"):
        children = [array.values]
    else:
        children = [array.field(n) for n in range(array.type.num_fields)]
    if not children:
        return int(8 * len(array) + array.get_total_buffer_size())
    size = 8 * len(array) + sum(map(_unshared_size, children))
    return size * max(1, len(array)) if name in _SHARING_TYPES else size
