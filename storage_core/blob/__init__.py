"""BLOB columns. Below the table's facade a value is a descriptor of where its bytes lie, never the bytes.

With a primary key, data files hold the descriptors and a reference file names the blob files that they need.
Without one, data files lack the column, and each has blob files beside it that hold a value for every row.
"""
