"""Expiry, tag policy, orphan removal and verification."""
