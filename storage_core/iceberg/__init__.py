"""A table's Iceberg view: Iceberg metadata over its data files, with position deletes for what is no row."""
