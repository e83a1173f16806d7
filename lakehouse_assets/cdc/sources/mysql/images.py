"""Row images: finding where the rows of some events begin, and where each column's cells lie.

Only the search for the rows' starts is a loop, with one step for each value of variable length.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from lakehouse_assets.cdc.sources.mysql.binary_json import patched
from lakehouse_assets.cdc.sources.mysql.cells import Cells, Numbers, gather, little_endian
from lakehouse_assets.cdc.sources.mysql.cursor import Cursor
from lakehouse_assets.cdc.sources.mysql.table_map import Logged

_Steps = tuple[list[tuple[int, int]], int]  # bytes to skip before each length and its width; bytes after


def row_starts(columns: Sequence[Logged], data: bytes) -> Numbers:
    """Where each of the full images that make up the data begins."""
    size, end, at = (len(columns) + 7) // 8, len(data), 0
    plans: dict[bytes, _Steps] = {}
    starts = []
    while at < end:
        starts.append(at)
        nulls = data[at : at + size]
        steps, rest = plans.get(nulls) or plans.setdefault(nulls, _steps(columns, nulls))
        for skip, prefix in steps:
            at += skip
            if prefix == 1:
                at += 1 + data[at]
            elif prefix == 2:
                at += 2 + data[at] + (data[at + 1] << 8)
            else:
                at += prefix + int.from_bytes(data[at : at + prefix], "little")
        at += rest
    if at != end:
        raise ValueError("the rows do not fit the table's columns")
    return np.array(starts, np.int64)


def _steps(columns: Sequence[Logged], nulls: bytes) -> _Steps:
    steps, skip, bits = [], (len(columns) + 7) // 8, int.from_bytes(nulls, "little")
    for at, logged in enumerate(columns):
        if not bits >> at & 1:
            if logged.prefix:
                steps.append((skip, logged.prefix))
            skip = 0 if logged.prefix else skip + logged.width
    return steps, skip


def column_cells(columns: Sequence[Logged], data: bytes, starts: Numbers) -> Iterator[Cells]:
    """Each column's cells in the rows that begin at `starts`."""
    buffer = np.frombuffer(data, np.uint8)
    nulls = gather(buffer, starts, (len(columns) + 7) // 8)
    at = starts + nulls.shape[1]
    for index, logged in enumerate(columns):
        present = nulls[:, index >> 3] & (1 << (index & 7)) == 0
        if logged.prefix:
            sizes = little_endian(gather(buffer, at, logged.prefix)) * present
            at = at + logged.prefix * present
        else:
            sizes = logged.width * present
        yield Cells(buffer, at, at + sizes, ~present)
        at = at + sizes


def completed(columns: Sequence[Logged], data: bytes) -> bytes:
    """The images of an ordinary update, from those of one that logs edits of JSON documents."""
    documents = [at for at, logged in enumerate(columns) if logged.column.kind == "json"]
    cursor, images = Cursor(data), []
    while cursor:
        before = _image(columns, cursor)
        edited = cursor.number((len(documents) + 7) // 8) if cursor.packed() & 1 else 0
        after = _image(columns, cursor)
        for bit, at in enumerate(documents):
            if edited >> bit & 1:
                prefix = columns[at].prefix
                document = patched(before[at + 1][prefix:], after[at + 1][prefix:])
                after[at + 1] = len(document).to_bytes(prefix, "little") + document
        images += before + after
    return b"".join(images)


def differ(columns: Sequence[Logged], data: bytes, chosen: Sequence[int]) -> bool:
    """Whether any of some updates changes a chosen column. Few rows are too few for Arrow to be of use."""
    count, starts = max(chosen) + 1, row_starts(columns, data).tolist()
    pairs = list(zip(starts[::2], starts[1::2], strict=True))
    if not any(logged.prefix for logged in columns[:count]):  # as with a numeric key that comes first
        size = (len(columns) + 7) // 8 + sum(logged.width for logged in columns[:count])
        pairs = [(old, new) for old, new in pairs if data[old : old + size] != data[new : new + size]]
    images = ([_image(columns, Cursor(data, start), count) for start in pair] for pair in pairs)
    return any(before[at + 1] != after[at + 1] for before, after in images for at in chosen)


def _image(columns: Sequence[Logged], cursor: Cursor, count: int | None = None) -> list[bytes]:
    """The bits that mark nulls, and then the bytes of each of the first `count` columns."""
    pieces = [cursor.take((len(columns) + 7) // 8)]
    nulls = int.from_bytes(pieces[0], "little")
    for at, logged in enumerate(columns[:count]):
        if nulls >> at & 1:
            pieces.append(b"")
        else:
            length = cursor.take(logged.prefix)
            pieces.append(length + cursor.take(logged.width or int.from_bytes(length, "little")))
    return pieces
