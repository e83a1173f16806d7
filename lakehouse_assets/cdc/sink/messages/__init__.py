"""The part of the sink for messages, which may lack types, come twice or come out of order."""
