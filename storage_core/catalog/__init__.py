"""Finds tables by name, in a warehouse folder or through a REST server.

The warehouse is the only state: a table exists when its first schema file does, and a server stores nothing
else.
"""
