"""What sources and the sink agree on: the order of changes, and the names of the columns that we add.

Nothing here touches a server or a table.
"""
