"""Finding the changes of an append-only table that were delivered before.

A change is known by its place in the log. Its content only tells apart changes that share one place, as the
rows of one record of PostgreSQL's COPY do.
"""

from collections import Counter

import numpy as np

from lakehouse_assets.cdc.decode.stamps import CHANGE, NAMELESS, SHARED, WAL, Stamps
from lakehouse_assets.cdc.sink.messages.epochs import Places, is_of, numbered
from lakehouse_assets.text.tokens import Ints, Mask


def identifiable(stamps: Stamps) -> Mask:
    """Which changes have a place that can identify them."""
    return np.asarray((stamps.position > 0) & (stamps.kind == CHANGE) & (stamps.row != NAMELESS))


def repeated(stamps: Stamps, places: Places, contents: Ints, files: Ints) -> Mask:
    """Which changes repeat one that arrived before them. `files` numbers their files or partitions."""
    found, rows = np.zeros(len(files), bool), np.flatnonzero(identifiable(stamps))
    own = stamps.take(rows)
    if not len(rows):
        return found
    # A connector that starts again may not know the commit before, but a record's own place stays.
    position = np.where(is_of(own, WAL), own.step, own.position)
    alike = numbered(places.epoch[rows], position, own.row, contents[rows])
    # Steps differ between servers, so a change counts as the n-th of its kind in its transaction.
    steps, delivery = numbered(alike, own.scope, own.step), numbered(alike, own.scope)
    lowest = np.full(len(rows), len(rows))
    np.minimum.at(lowest, delivery, steps)
    change = numbered(alike, steps - lowest[delivery], _twins(own, contents[rows], files[rows]))
    found[rows] = True
    found[rows[np.unique(change, return_index=True)[1]]] = False
    return found


def _twins(stamps: Stamps, contents: Ints, files: Ints) -> Ints:
    """For each row of a record of several different rows, how many equal ones come before it there."""
    found, rows = np.zeros(len(files), np.int64), files.argsort(kind="stable")
    rows = rows[stamps.row[rows] == SHARED]
    place = numbered(files[rows], stamps.position[rows], stamps.step[rows])
    record = (np.diff(place, prepend=-1) != 0).cumsum()
    alike = numbered(record, contents[rows])
    for number in np.unique(record[np.bincount(alike)[alike] > 1]).tolist():
        own = rows[record.searchsorted(number) : record.searchsorted(number, "right")]
        values, seen = contents[own].tolist(), Counter[int]()
        opening = next((values[: at + 1] for at, it in enumerate(values) if it != values[0]), None)
        for at, row in enumerate(own.tolist() if opening else ()):
            if opening and values[at : at + len(opening)] == opening:  # the record begins again
                seen.clear()
            found[row] = seen[values[at]]
            seen[values[at]] += 1
    return found
