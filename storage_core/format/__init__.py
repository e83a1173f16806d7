"""Paimon's metadata as bytes and as values: options, schemas, snapshots, manifests and index files.

Java Paimon can read whatever is written here. Our additions go where it ignores them.
"""
