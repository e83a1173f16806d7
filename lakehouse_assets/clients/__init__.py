"""Reaching other people's servers, for both ingestion and publishing: addresses, and the Kafka client.

No secret of an address appears in a message or a log.
"""
