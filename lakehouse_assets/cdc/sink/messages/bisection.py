"""Finding the messages that cannot be decoded, among many that are decoded together."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lakehouse_assets.cdc.decode.events import Events, MessageLayout
from lakehouse_assets.text.tokens import BadRow, BadTable, Ints

Decode = Callable[[Ints, MessageLayout], Events]


def sift(rows: Ints, layout: MessageLayout, decode: Decode) -> tuple[Events | None, Ints, dict[int, str]]:
    """The events of the good messages, their changes' indexes, and the reason for each bad message.

    `rows` has the message of each change, in order; a message stands or falls with all its changes. A value
    is bad if the types that the good messages before it give cannot take it. `decode` takes some changes.
    """
    try:
        return decode(np.arange(len(rows)), layout), np.arange(len(rows)), {}
    except BadTable:
        raise
    except BadRow as error:
        first = error
    starts = np.append(np.flatnonzero(np.diff(rows, prepend=-1)), len(rows))
    bad: dict[int, str] = {}
    known, at, size = layout, 0, max(int(starts.searchsorted(first.row, "right")) - 1, 1)
    # Stretches grow while they pass and shrink to one message around a fault, so many faults stay linear.
    while at < len(starts) - 1:
        low, high = starts[at], starts[min(at + size, len(starts) - 1)]
        try:
            found = decode(np.arange(low, high), known).layout
            known = replace(known, key=found.key, columns=known.columns | found.columns)
            at, size = at + size, size * 16
        except BadRow as error:
            if rows[low] == rows[high - 1]:
                bad[int(rows[low])] = error.reason
                at, size = at + 1, 1
            else:
                size = max(int(starts.searchsorted(low + error.row, "right")) - 1 - at, 1)
    while len(kept := np.flatnonzero(~np.isin(rows, list(bad)))):
        try:
            return decode(kept, layout), kept, bad
        except BadTable as error:
            raise BadTable(kept[error.row], error.reason) from None
        except BadRow as error:  # together, values may need a type that they did not need apart
            bad[int(rows[kept[error.row]])] = error.reason
    return None, kept, bad
