"""What happens inside a step: pin the inputs, compute, check, commit, report.

A result is committed together with the record of what it was computed from, the `ledger`. Sensors read the
same record, through `staleness` and `repair`, to tell which partitions are out of date.
"""
