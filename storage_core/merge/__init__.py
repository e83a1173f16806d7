"""Orders records by key and merges each key's records into a row, in Arrow and with no I/O.

A key's row does not depend on where writes end or when compactions come. A new aggregate function is named in
`functions`.
"""
