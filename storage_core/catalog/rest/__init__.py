"""The client of Paimon's REST catalog protocol, and what it shares with the server.

Names and commits go through the server, and files go straight to the store. A request is repeated only when
that cannot apply it twice.
"""
