"""The buffered writer and its write-ahead log: many small writes, each durable at once, committed together.

A batch that was acknowledged reaches the table exactly once, also after a crash or when another writer takes
over the log.
"""
