"""Applying changes to tables: schema evolution, bad rows, reloads and the commit.

A table's position in its source is committed together with its rows, so each change is applied exactly once.
`databases` and `messages` hold what is particular to changes from a log and to changes from messages.
"""
