"""One bucket as an LSM tree: its sorted runs, reading and writing them, and choosing which to compact.

The files of a sorted run share no key. Memory follows the buffer's size and the number of runs, not the size
of the bucket.
"""
