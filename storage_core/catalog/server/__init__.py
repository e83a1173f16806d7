"""The REST catalog server.

It keeps nothing but what is in the warehouse, and commits by the same protocol as direct writers, so both may
write to one table.
"""
