"""Small parts that several packages above the core share. They import nothing of ours but `storage_core`.

This file imports nothing at all, since an executor loads `build` before it knows that it has our libraries.
"""
