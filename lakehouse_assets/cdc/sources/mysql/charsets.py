"""Text from the log, which holds each column's bytes in the column's own character set.

Python's codecs differ from MySQL's character sets in details, even for latin1. So the server converts
whatever is neither UTF-8 nor ASCII, as it does for the full load, and the two cannot disagree.
"""

from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_assets.cdc.changes import unfit
from lakehouse_assets.cdc.mysql_dialect.tokens import quoted
from lakehouse_assets.cdc.sources.mysql.connection import Control
from storage_core.errors import Unsupported

_UTF8 = ("utf8", "utf8mb3", "utf8mb4", "binary")
_NOT_ASCII = ("swe7", "ucs2", "utf16", "utf16le", "utf32")
_REQUEST_BYTES = 256 << 10


def utf8(values: pa.Array, column: str) -> dict[str, pa.Array]:
    """A column of UTF-8 bytes as text. MySQL lets in some that are not, such as halves of surrogate pairs."""
    try:
        return {column: values.cast(pa.string())}
    except pa.ArrowInvalid:
        escaped = pa.array(_escaped(values), pa.string())
        return unfit.with_text(
            column, pc.if_else(pc.equal(escaped.view(pa.binary()), values), escaped, None), escaped
        )


def _escaped(values: pa.Array) -> list[Any]:
    return [it if it is None else it.decode(errors="backslashreplace") for it in values.to_pylist()]


class Charsets:
    """The character sets of one server."""

    def __init__(self, control: Control) -> None:
        self._control = control

    @cached_property
    def _names(self) -> dict[int, str]:
        return dict(self._control.query("SELECT id, character_set_name FROM information_schema.collations"))

    def recoded(self, values: pa.Array, collation: int) -> pa.Array:
        """Bytes in a collation's character set, as UTF-8 bytes."""
        if collation not in self._names:
            raise Unsupported(f"the log uses collation {collation}, which this server does not know.")
        charset = self._names[collation]
        if charset in _UTF8:
            return values
        foreign = values
        if charset not in _NOT_ASCII:
            foreign = values.filter(pc.invert(pc.string_is_ascii(values.view(pa.string()))))
        distinct = foreign.unique().drop_null()
        if not len(distinct):
            return values
        converted = pa.array(self._converted(distinct.to_pylist(), charset), pa.binary())
        return pc.coalesce(converted.take(pc.index_in(values, distinct)), values)

    def texts(self, values: tuple[bytes, ...], collation: int) -> tuple[str, ...]:
        """The same for a few values."""
        return tuple(_escaped(self.recoded(pa.array(values, pa.binary()), collation)))

    def _converted(self, values: list[bytes], charset: str) -> list[bytes]:
        requests: list[list[str]] = []
        size = _REQUEST_BYTES
        for value in values:
            if size + len(value) >= _REQUEST_BYTES:
                requests.append([])
                size = 0
            requests[-1].append(f'"{value.hex()}"')
            size += len(value) + 2
        # The conversion that we want is the one on the way out. CONVERT cuts off what it finds malformed.
        text = f"CONVERT(UNHEX(h) USING {quoted(charset)})"
        sql = f"""SELECT n, IF(2 * LENGTH({text}) = LENGTH(h), {text}, NULL)
            FROM JSON_TABLE(%s, '$[*]' COLUMNS (n FOR ORDINALITY, h LONGTEXT PATH '$')) AS given"""
        answers = (self._control.query(sql, f"[{','.join(it)}]", raw=True) for it in requests)
        rows = [row for answer in answers for row in sorted(answer)]
        if any(text is None for _, text in rows):
            raise Unsupported(f"a value is not valid {charset}. Mend it and reload, or exclude its column.")
        return [text for _, text in rows]
