"""The sources of changes. Each package knows one kind of server or store, and nothing of tables."""
