"""Filters, as trees that are evaluated on rows and on statistics."""
