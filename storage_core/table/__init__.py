"""The `Table` class, which is what users hold.

It has no logic of its own: each method calls a layer below, and its errors begin with the table's name.
"""
