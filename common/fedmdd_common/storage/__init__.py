"""Atomic files, SQLite, checksums and the feature cache."""
