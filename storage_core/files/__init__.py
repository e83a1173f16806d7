"""Stores, which are local disks and object stores behind one interface, and the caches in front of them.

A store that can be written has an atomic create-if-absent, on which every commit rests. A new store
implements `store.Store` and is chosen in `locations`.
"""
