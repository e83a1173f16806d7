"""The type system: Paimon's data types, their SQL spelling, their Arrow types and their values.

Each type is read as one Arrow type. Nothing here knows of tables or files.
"""
