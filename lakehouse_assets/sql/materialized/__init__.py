"""Tables that hold a query's result, and recompute only what their inputs' changes can affect.

A refresh commits its rows together with the inputs' snapshots that they reflect. An incremental refresh gives
the same rows as running the whole query on those snapshots.
"""
