"""Text that a spreadsheet would run as a formula, and the apostrophe that keeps it text in a CSV file.

Text that has apostrophes before such a start gets one more, so that taking one away restores any text.
"""

import pyarrow as pa
import pyarrow.compute as pc

_FORMULA = r"^'*([\t\r\n]|[\s\pZ]*[-=+@\x{ff0b}\x{ff0d}\x{ff1d}\x{ff20}])"
_NUMBER = r"[-+]?\p{Sc}?[\d.,' ]*(\d[eE][-+]?\d+|%)?"
_PHONE = r"\+[\d ().\-/]+((x|ext\.?) ?\d+)?"
_HARMLESS = rf"^'* *({_NUMBER}|{_PHONE})$"


def is_formula(texts: pa.Array) -> pa.Array:
    """Which texts need the apostrophe. Numbers and phone numbers do not."""
    found = pc.match_substring_regex(texts, _FORMULA)
    if pc.any(found).as_py():
        return pc.and_not(found, pc.match_substring_regex(texts, _HARMLESS))
    return found


def restored(cells: pa.Array, quoted: pa.Array) -> pa.Array:
    """The cells without that apostrophe. We put it only within quotes, so elsewhere it is the text's own."""
    escaped = pc.and_(pc.and_(quoted, pc.starts_with(cells, "'")), is_formula(cells))
    return pc.if_else(escaped, pc.utf8_slice_codeunits(cells, 1), cells)
