"""The sources of changes. Each package knows one kind of server or store, and nothing of tables.

A database implements `database.Database`, and a broker of messages `partitions.PartitionedInput`. Either is a
package with a function `connect`, and has its name listed in `lakehouse_assets.clients.address`.
"""
