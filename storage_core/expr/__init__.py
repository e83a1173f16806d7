"""Filters and computed columns, as one tree that Arrow evaluates.

`predicate` is the tree, and `functions` holds the SQL functions that it can call. Users' text is parsed once,
by `where` or `computed`. Code that needs a filter builds one with `filters`, and never writes SQL for it.
A filter may skip a file by its statistics only if no row in that file could pass.
"""
