"""Lines, which end in LF, CRLF or CR, and the decoding of a stream into text."""

import codecs
import re
from collections.abc import Iterable, Iterator

from storage_core.errors import InvalidInput

BOM = codecs.BOM_UTF8
MAX_ROW_BYTES = 64 << 20

_LAST_BYTE = re.compile(rb"\n|\r(?!\n)")
# A CR that is the last byte so far may be half of a CRLF.
_SURE_END = re.compile(rb"\n|\r(?=[^\n])")


def split(data: bytes) -> list[bytes]:
    """The lines, and last what follows them. Each loses one byte, so the CR of a CRLF stays on its line."""
    has_lone_returns = b"\r" in data and data.count(b"\r") > data.count(b"\r\n")
    return _LAST_BYTE.split(data) if has_lone_returns else data.split(b"\n")


def next_end(data: bytes, start: int = 0) -> int:
    """The offset after the first line end from `start` on, or 0 if there is none yet."""
    return found.end() if (found := _SURE_END.search(data, start)) else 0


def last_end(data: bytes) -> int:
    """The offset after the last line end, or 0 if there is none yet."""
    return max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1


def ended(data: bytes) -> bytes:
    """The data, with an end for a last line that has none."""
    return data if not data or data.endswith((b"\n", b"\r")) else data + b"\n"


def count(data: bytes) -> int:
    """How many lines end in the data."""
    returns = data.count(b"\r")
    return data.count(b"\n") + (returns and returns - data.count(b"\r\n"))


def in_utf8(name: str, chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """A file's chunks in UTF-8, without a byte order mark. None ends within a character or a CRLF."""
    line, held, mark = 1, b"", BOM
    try:
        for text in codecs.iterdecode(chunks, encoding):
            data = held + text.encode().removeprefix(mark)
            data, held = (data[:-1], b"\r") if data.endswith(b"\r") else (data, b"")
            line, mark = line + count(data), b""
            yield data
    except UnicodeError as error:
        before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
        raise InvalidInput(
            f"{name}, line {line + count(held + before)}: this is not {encoding.upper()}. Save the file as "
            "UTF-8, or give its --encoding, such as cp1252 or utf-16."
        ) from None
    if held:
        yield held
