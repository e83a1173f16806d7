"""A table's versions: schemas, snapshots, tags, branches and consumers, and the commit protocol.

A commit is one create-if-absent of the next snapshot file, and snapshot ids never go back. Progress is
committed in the same snapshot as its rows.
"""
