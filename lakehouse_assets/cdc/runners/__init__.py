"""The loops that move changes from a source to the sink: sync once, follow for ever, or only poll.

A runner decides what is read and when. An error in one table stops that table and no other.
"""
