"""The part of the sink for a database, whose changes are typed and arrive in the order of its log."""
