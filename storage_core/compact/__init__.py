"""Plans and runs compactions, with the changelog and deletion vectors that they produce.

A compaction leaves the table's rows as they are. It is committed only if the files that it replaces are still
live.
"""
