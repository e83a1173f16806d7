"""Kafka as a source of messages."""
