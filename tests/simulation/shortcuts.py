"""Stand-ins for Parquet and Avro. Encoding costs more than all the protocol, and has tests of its own."""

import pickle

from storage_core.datafiles import parquet
from storage_core.format import manifest
from storage_core.lsm import picker


def quick_formats():
    """Replacements, as (module, name, value), under which a file holds only the number of its content."""
    contents = []

    def encode(content):
        contents.append(list(content))
        return pickle.dumps(len(contents) - 1)

    def decode(data):
        return list(contents[pickle.loads(data)])

    class Writer:
        def __init__(self, sink, *settings):
            self._sink, self._blocks = sink, []

        def write(self, rows):
            self._blocks.append(rows)

        def close(self):
            self._sink.write(encode(self._blocks))

    def read(source, fields, wanted, options, keep):
        position = 0
        for block in decode(source.read()):
            yield position, block
            position += block.num_rows

    return [
        (picker, "_TINY_SHARE", 1 << 40),  # or every run would be tiny, and no bucket would have three levels
        (parquet, "open_writer", Writer),
        (parquet, "read", read),
        (manifest, "encode_items", lambda kind, items: encode(items)),
        (manifest, "decode_items", lambda kind, schema, count, data: decode(data)),
    ]
