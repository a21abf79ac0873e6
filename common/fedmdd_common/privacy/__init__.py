"""Subject-level differential privacy."""
