"""Message formats: each turns the messages of a file or a topic into changes in Debezium's terms.

A format is a `parser.Parser` that `choice` lists. It finds each change's table and kind, and leaves the row
undecoded. A message that it cannot read is reported as bad, and never passed over in silence.
"""
