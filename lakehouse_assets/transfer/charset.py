"""A file's text, a stretch at a time."""

import codecs
from collections.abc import Iterator

import pyarrow as pa

from lakehouse_assets.transfer.files import Source, translated
from storage_core.errors import InvalidInput

CHUNK_BYTES = 4 << 20
MAX_ROW_BYTES = 64 << 20


def chunks(file: Source, encoding: str | None, *, ending: str = "") -> Iterator[tuple[str, int]]:
    """Stretches of text, none of which ends within a CRLF, each with the stored bytes read so far.

    `ending` is given to a last line that has none, so that it is not read apart from those before it.
    """
    with translated("read", file.name), file.open() as stored:
        stream = pa.CompressedInputStream(stored, file.kind.codec) if file.kind.codec else stored
        data = stream.read(CHUNK_BYTES)
        wide = data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        name = encoding or ("utf-16" if wide else "utf-8")
        decoder, line, held, first = codecs.getincrementaldecoder(name)(), 1, "", True
        while data:
            later = stream.read(CHUNK_BYTES)
            try:
                text = held + decoder.decode(data, final=not later)
            except UnicodeError as error:
                before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
                raise InvalidInput(
                    f"{file.name}, line {line + line_ends(before.decode('latin-1'))}: this is not "
                    f"{name.upper()}. Save the file as UTF-8, or give its --encoding, such as cp1252."
                ) from None
            text = text.removeprefix("\ufeff") if first else text
            text += "" if later or text.endswith(("\r", "\n")) else ending
            text, held = (text[:-1], "\r") if later and text.endswith("\r") else (text, "")
            line, data, first = line + line_ends(text), later, False
            yield text, stored.tell()


def line_ends(text: str, start: int = 0, end: int | None = None) -> int:
    """How many lines end in some text: with LF, CRLF or CR."""
    returns = text.count("\r", start, end)
    return text.count("\n", start, end) + (returns and returns - text.count("\r\n", start, end))
