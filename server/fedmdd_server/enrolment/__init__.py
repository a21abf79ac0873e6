"""The federation's certificate authority, and the registry of its sites."""
