"""Looking after a table: compaction, automatic tags, expiry, orphan removal and verification.

`policy` turns what a user asks for into table options, and `steps` runs the steps under those options, in
order. Dagster's jobs, the command and SQL's procedures only call these.

Maintenance never changes the rows, unless row or partition expiry is set, and never fails a writer. It
deletes a file only when it has read, without error, everything that could refer to it.
"""
