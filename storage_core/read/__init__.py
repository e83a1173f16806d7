"""Plans and runs reads: scans, changes between versions, and system tables.

A plan comes from one version's metadata alone, and its tasks are picklable. Statistics only skip files that
cannot affect the result.
"""
