"""The one reader of users' text: CSV and JSON, and the typed values that they spell.

`lakehouse import` and the CDC envelopes both read through this package, so a file gets the same columns and
types either way. A value is read exactly or refused with its row; what has two meanings is never guessed.
Nothing here knows of tables' storage.
"""
