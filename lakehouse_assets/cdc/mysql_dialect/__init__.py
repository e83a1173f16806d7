"""MySQL's column types and DDL, as the binary log, Canal and Maxwell all pass them on.

A type or a statement is read here and nowhere else, so it means the same whichever way it arrives.
Nothing here needs a server or a driver.
"""
