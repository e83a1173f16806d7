"""Publishing a table's changes to a Kafka topic, as Debezium's JSON.

The position is stored in the transaction that holds the messages, so each change is published exactly once.
"""
