"""Comparing tables with the database that they mirror, and repairing the rows that differ.

The source may go on changing meanwhile, so a key that differs is compared again after a sync.
"""
