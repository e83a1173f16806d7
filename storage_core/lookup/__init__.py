"""Finds rows by key, in the table's files or in copies of buckets that are mapped from the local disk.

The copies are only a cache: the answer is the same with and without them.
"""
