"""Kafka as a source of messages."""

from lakehouse_assets.cdc.envelopes.choice import Formats
from lakehouse_assets.cdc.sources.kafka.source import Topics
from lakehouse_assets.clients.address import Address


def connect(address: Address, formats: Formats) -> Topics:
    """The topics at a kafka:// address. Nothing is opened yet."""
    return Topics(address, formats)
